"""The input of every data set exporter."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from micl.data.formats.coco_json import read_coco
from micl.data.formats.detections import parse_detections
from micl.structures import Detections, Photo

MAX_STEM_BYTES = 200
"""File systems allow 255 bytes, of which a counter and a suffix need some."""
ILLEGAL_CHARACTERS = re.compile(r'[^\S ]|[/\\<>:"|?*\x00-\x1f\ud800-\udfff]')


@dataclass(frozen=True)
class AnnotatedImages:
    directory: Path
    images: Sequence[Photo]
    classes: Sequence[str]
    category_ids: Sequence[int | str]
    detections: Sequence[Detections]
    """An entry for each of `images`."""

    @classmethod
    def read(cls, path: Path, directory: Path) -> Self:
        """Reads a file in the format of `detections.json`. Its images, under `directory`, are not opened."""
        content = read_coco(path)
        images = [
            Photo(
                directory / entry["file_name"],
                entry["file_name"],
                int(entry.get("width") or 0),
                int(entry.get("height") or 0),
                entry["id"],
            )
            for entry in content["images"]
        ]
        classes = [category["name"] for category in content["categories"]]
        ids = [category["id"] for category in content["categories"]]
        return cls(directory, images, classes, ids, parse_detections(path, content, images, classes))


def make_file_stems(names: Sequence[str], allow_spaces: bool = True) -> list[str]:
    """Returns a stem for each name that is one path component, legal and unique on any file system."""
    stems: dict[str, str] = {}
    counts = Counter[str]()
    for name in names:
        sanitized = ILLEGAL_CHARACTERS.sub("_", name if allow_spaces else name.replace(" ", "_"))
        stem = base = sanitized.encode()[:MAX_STEM_BYTES].decode(errors="ignore").strip(". ") or "_"
        while stem.casefold() in stems:
            counts[base.casefold()] += 1
            stem = f"{base}-{counts[base.casefold()] + 1}"
        stems[stem.casefold()] = stem
    return list(stems.values())
