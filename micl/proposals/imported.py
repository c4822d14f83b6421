"""Precomputed proposals, read from files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from threading import Lock

import numpy as np

from micl.errors import InputError
from micl.proposals.formats import READERS, read_proposals
from micl.proposals.proposer import remove_duplicates
from micl.proposals.search import SelectiveSearch
from micl.structures import Photo

CLIP_TOLERANCE = 1
"""Boxes that exceed the image by at most this many pixels are clipped: converters differ by one pixel."""
_READ_LOCK = Lock()


@dataclass(frozen=True)
class ProposalFile:
    path: Path
    """A `.mat`, `.pkl` or `.npz` file, or a directory with a file per split or a `.mat` file per image."""

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Runs Selective Search: files are keyed by image name, which `pixels` does not have."""
        return SelectiveSearch()(pixels)

    def load_boxes(self, image: Photo) -> np.ndarray:
        """Returns (N, 4) xyxy boxes in file order, or the full-image box if the file lists none."""
        boxes = self._find_boxes(image.name)
        full_image = np.array([[0, 0, *image.size]], np.float32)
        clipped = boxes.clip(0, np.tile(full_image[:, 2:], 2))
        is_invalid = (abs(boxes - clipped) > CLIP_TOLERANCE).any(1) | (boxes[:, 2:] < boxes[:, :2]).any(1)
        if is_invalid.any():
            raise InputError(
                f"{self.path}: the box {boxes[is_invalid][0].tolist()} does not fit {image.name}, which is "
                f"{image.width} x {image.height}. Boxes are y1, x1, y2, x2 in a .mat file and "
                "x1, y1, x2, y2 in the other formats, in the pixels of the upright image."
            )
        clipped = clipped[(clipped[:, 2:] > clipped[:, :2]).all(1)]
        return remove_duplicates(clipped) if len(clipped) else full_image

    def list_files(self) -> list[Path]:
        if not self.path.exists():
            raise InputError(f"proposer.path={self.path} does not exist. Specify a file or a directory.")
        if not self.path.is_dir():
            return [self.path]
        return [file for file in sorted(self.path.glob("[!.]*")) if file.suffix.lower() in READERS]

    def _find_boxes(self, name: str) -> np.ndarray:
        keys = list(_generate_keys(name))
        # Per-image files are read on demand, because those of a large dataset total gigabytes.
        for key in keys:
            file = self.path / f"{key}.mat"
            if file.is_file() and (boxes := dict(read_proposals(file)).get(file.stem)) is not None:
                return boxes
        with _READ_LOCK:  # `cached_property` does not lock, so each thread would read the files.
            entries = self._entries
        if (boxes := next((entries[key] for key in keys if key in entries), None)) is None:
            raise InputError(
                f"{self.path} has no proposals for {name}; it lists {len(entries)} images, such as "
                f"'{next(iter(entries))}'. Set proposer.path to the proposals of these images."
            )
        return boxes

    @cached_property
    def _entries(self) -> dict[str, np.ndarray]:
        entries: dict[str, np.ndarray] = {}
        for file in self.list_files():
            for name, boxes in read_proposals(file):
                if not np.array_equal(entries.setdefault(name, boxes), boxes):
                    raise InputError(f"{file} has a second, different set of boxes for '{name}'. Keep one.")
        if not entries:
            raise InputError(f"{self.path} contains no proposals in {', '.join(READERS)} files.")
        return entries


def _generate_keys(name: str) -> Iterator[str]:
    """Yields the keys that a file may use for an image: its name, its stem, and its VOC or COCO id."""
    path = PurePosixPath(name)
    yield from (name, str(path.with_suffix("")))
    if match := re.fullmatch(r"(\d{4})_(\d{6})", path.stem):
        # COCO-format copies of VOC 2012 convert 2008_000001 to an integer id in both ways.
        yield from (path.stem, match[1] + match[2], f"{match[1]}0{match[2]}")
    elif match := re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?(\d{6}|\d{12})", path.stem):
        yield from (path.stem, str(int(match[1])))
