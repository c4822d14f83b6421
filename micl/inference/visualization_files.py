"""The files that `micl predict pictures=DIRECTORY` writes."""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image, JpegImagePlugin

from micl.data.listing import SUFFIXES
from micl.utils.files import write_bytes

SUFFIX = ".boxes.jpg"
MAX_NAME_BYTES = 255
"""The limit of common file systems."""


def make_visualization_names(image_names: Sequence[str]) -> list[str]:
    """Returns a unique relative path for each image's POSIX path: `a/b.jpg` gives `a/b.boxes.jpg`.

    A name that is too long, or that differs from another only in case, gets a hash of the image's name.
    """
    paths = [PurePosixPath(_remove_jpg_suffix(name) + SUFFIX) for name in image_names]
    directories = {directory for path in paths for directory in path.parents}
    counts = Counter(str(path).casefold() for path in (*paths, *directories))
    names = []
    for image_name, path in zip(image_names, paths, strict=True):
        if counts[str(path).casefold()] > 1 or len(os.fsencode(path.name)) > MAX_NAME_BYTES:
            ending = f"-{hashlib.sha256(os.fsencode(image_name)).hexdigest()[:16]}{SUFFIX}"
            stem = os.fsencode(path.name.removesuffix(SUFFIX))[: MAX_NAME_BYTES - len(ending)]
            path = path.with_name(stem.decode(errors="ignore") + ending)
        names.append(str(path))
    return names


def write_visualization(path: Path, visualization: Image.Image) -> None:
    write_bytes(path, _encode_jpeg(visualization).getbuffer())


def is_visualization_file(path: Path) -> bool:
    """Returns whether the file has the encoder settings of `write_visualization`, and no camera metadata."""
    try:
        with JpegImagePlugin.JpegImageFile(path) as image:
            return "exif" not in image.info and image.quantization == _get_quantization_tables()
    except (OSError, SyntaxError):  # Pillow raises SyntaxError for another format.
        return False


def _remove_jpg_suffix(name: str) -> str:
    # `a.png.jpg` keeps its suffix, as it would otherwise collide with `a.png`.
    stem = name.removesuffix(".jpg")
    return name if PurePosixPath(stem).suffix.lower() in SUFFIXES else stem


def _encode_jpeg(image: Image.Image) -> io.BytesIO:
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer


@cache
def _get_quantization_tables() -> Any:
    buffer = _encode_jpeg(Image.new("RGB", (1, 1)))
    buffer.seek(0)
    return JpegImagePlugin.JpegImageFile(buffer).quantization
