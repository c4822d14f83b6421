"""Small image files for the readers' tests."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from micl.structures import PRESENT, UNKNOWN, TaggedPhotos


def write_images(directory: Path, names, size=(60, 40)) -> Path:
    """Writes noise images, seeded by name."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        Image.fromarray(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(directory / name)
    return directory


def truncate_file(path: Path) -> None:
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def format_tags(data: TaggedPhotos) -> dict[str, str]:
    """Returns each image's classes, joined by spaces, with `?` after an unknown one."""
    suffixes = {PRESENT: "", UNKNOWN: "?"}
    return {
        image.name: " ".join(
            name + suffixes[value] for name, value in zip(data.classes, row, strict=True) if value in suffixes
        )
        for image, row in zip(data.photos, data.tags.tolist(), strict=True)
    }
