"""The INRIA Person and INRIA Horses datasets: images in `pos/` and `neg/`, with boxes in text files."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from micl.data.annotations import AnnotatedObject, Annotation
from micl.data.classes import build_tagged_images
from micl.data.ground_truth import build_ground_truth
from micl.data.listing import photo_names, read_listed_images
from micl.errors import InputError
from micl.structures import PRESENT, TaggedPhotos
from micl.truth import Truth

_NUMBER = r"([-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"
_POINT = rf"\(\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\)"
_ORIGIN = re.compile(rf"Top left pixel co-ordinates\s*:\s*{_POINT}")
_COUNT = re.compile(r"Objects with ground truth\s*:\s*(\d+)")
_SIZE = re.compile(r"Image size[^:]*:\s*(\d+)\s*x\s*(\d+)")
_PASCAL_BOX = re.compile(rf"Bounding box for object[^:]*:\s*{_POINT}\s*-\s*{_POINT}")
_PLAIN_BOX = re.compile(r"\s+".join([_NUMBER] * 4))


@dataclass(frozen=True)
class Inria:
    root: Path
    name: str = "person"
    """The name of the only class, which the files do not state reliably."""
    train_split: str = "Train"
    """A directory under `root` that contains `pos/`. `.` is the root itself, as in INRIA Horses."""
    eval_split: str | None = "Test"

    def training(self) -> TaggedPhotos:
        return self._read_split(self.train_split)

    def evaluation(self) -> TaggedPhotos | None:
        return None if self.eval_split is None else self._read_split(self.eval_split)

    def truth(self, images: TaggedPhotos) -> list[Truth | None] | None:
        annotations = [
            self._find_annotation(image.path) if tag == PRESENT else None
            for image, tag in zip(images.photos, images.tags[:, 0], strict=True)
        ]
        return build_ground_truth(images, annotations)

    def _read_split(self, split: str) -> TaggedPhotos:
        directory = self.root / split
        if not (directory / "pos").is_dir():
            raise InputError(
                f"{directory} has no pos/ directory. data.train_split and data.eval_split are directories "
                "under data.root that contain pos/ and neg/, or `.` for data.root itself."
            )
        entries = [
            (subdirectory, name)
            for subdirectory in ("pos", "neg")
            if (directory / subdirectory).is_dir()
            for name in photo_names(directory / subdirectory)
            if "/" not in name  # Deeper directories contain edge maps.
        ]
        images = read_listed_images(self.root, [str(PurePosixPath(split, *entry)) for entry in entries])
        tags = [{self.name: PRESENT} if subdirectory == "pos" else {} for subdirectory, _ in entries]
        return build_tagged_images(images, tags, (self.name,))

    def _find_annotation(self, image_path: Path) -> Annotation | None:
        paths = (
            image_path.parent.parent / "annotations" / f"{image_path.stem}.txt",
            image_path.with_name(f"{image_path.stem}_entires.groundtruth"),
        )
        return next((read_boxes(path, self.name) for path in paths if path.is_file()), None)


def read_boxes(path: Path, class_name: str) -> Annotation:
    """Reads a "PASCAL Annotation Version 1.00" file, or a `.groundtruth` file of lines `x1 y1 x2 y2`."""
    # INRIA's files are Latin-1, but only their ASCII content is needed.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    is_plain = path.suffix.lower() == ".groundtruth"
    origin = [float(value) for value in match.groups()] if (match := _ORIGIN.search(text)) else [0, 0]
    objects = []
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#") or not (line if is_plain else line.startswith("Bounding box")):
            continue
        match = (_PLAIN_BOX if is_plain else _PASCAL_BOX).fullmatch(line)
        x1, y1, x2, y2 = map(float, match.groups()) if match else [math.nan] * 4
        # Both corners are inclusive.
        box = x1 - origin[0], y1 - origin[1], x2 + 1 - origin[0], y2 + 1 - origin[1]
        objects.append(AnnotatedObject(class_name, False, box, f"{path}, line {line_number}"))
    if not objects:
        return Annotation((), error=f"{path} has no box, or is not UTF-8 text.")
    if (count := _COUNT.search(text)) and int(count[1]) != len(objects):
        return Annotation((), error=f"{path} declares {count[1]} objects, but has {len(objects)} boxes.")
    size = _SIZE.search(text)
    return Annotation(objects, (int(size[1]), int(size[2])) if size else None)
