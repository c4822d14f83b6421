"""Decodes image files, PIL images, arrays and tensors to upright 8-bit sRGB."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from micl.data.bit_depth import (
    FLOAT_OVERSHOOT,
    decode_deep_samples,
    decode_tiff,
    has_deep_samples,
    scale_to_uint8,
)
from micl.data.color_profiles import convert_to_srgb, get_srgb_transform
from micl.errors import InputError

register_heif_opener()

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = range(5, 9)


def open_image(path: Path, min_size: int | None = None) -> Image.Image:
    """Returns the upright sRGB image.

    A JPEG whose sides are at least `4 * min_size` is decoded at a reduced scale, which is faster. No side
    then falls below `2 * min_size`. `Photo.size` has the full size.
    """
    with _open_file(path) as image:
        if min_size is not None and min(image.size) >= 4 * min_size:
            image.draft(None, (2 * min_size, 2 * min_size))
        return _convert_to_upright_srgb(image)


def to_pil_image(source: str | os.PathLike | Image.Image | np.ndarray | Tensor) -> Image.Image:
    """Returns the upright sRGB image of a path, a PIL image, an (H, W, C) array or a (C, H, W) tensor.

    C is 1, 3 (RGB) or 4 (RGBA), or that axis is omitted. Dtypes other than uint8 are scaled by their range.
    """
    if isinstance(source, str | os.PathLike):
        return open_image(Path(source))
    if isinstance(source, Image.Image):
        with _translate_errors(getattr(source, "filename", "") or "The image"):
            _check_size("The image", *source.size)
            return _convert_to_upright_srgb(source)
    if isinstance(source, Tensor):
        pixels = source.detach().cpu()
        pixels = pixels.float() if pixels.dtype == torch.bfloat16 else pixels
        array = (pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).numpy()
        return _convert_array(array, f"A tensor of shape {tuple(source.shape)}", "(channels, height, width)")
    if isinstance(source, np.ndarray):
        return _convert_array(source, f"An array of shape {source.shape}", "(height, width, channels)")
    raise InputError(f"An image is a path, a PIL image, an array or a tensor, not {type(source).__name__}.")


def read_upright_size(path: Path) -> tuple[int, int]:
    """Returns the width and height after EXIF rotation, from the header."""
    with _open_file(path) as image:
        return image.size[::-1] if _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS else image.size


def check_decodable(path: Path) -> None:
    """Refuses a truncated image, by decoding it as cheaply as its format allows."""
    with _open_file(path) as image:
        image.draft("L", (1, 1))
        if has_deep_samples(image):
            decode_deep_samples(image)
        else:
            image.load()


def is_exif_rotated(path: Path) -> bool:
    """Returns whether the EXIF orientation swaps the stored width and height."""
    with _open_file(path) as image:
        return _get_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS


def is_plain_jpeg(path: Path) -> bool:
    """Returns whether the file is a JPEG that needs no rotation and no color conversion after decoding."""
    with _open_file(path) as image:
        return (
            (image.format, image.mode) == ("JPEG", "RGB")
            and _get_orientation(image) == 1
            and get_srgb_transform(image.mode, _get_profile(image)) is None
        )


@contextmanager
def _translate_errors(name: Path | str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is corrupt, or is not a JPEG, PNG, WebP, TIFF or HEIC image.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels. Downscale it.") from error
    # The decoders report corrupt data with any of these.
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read: {str(error).strip()}.") from error


@contextmanager
def _open_file(path: Path) -> Iterator[Image.Image]:
    with _translate_errors(path), path.open("rb") as file:
        try:
            image: Image.Image = Image.open(file, formats=FORMATS)
        except UnidentifiedImageError:
            if path.suffix.lower() not in (".tif", ".tiff"):
                raise
            image = _open_modeless_tiff(path, file)
        with image:
            _check_size(path, *image.size)
            yield image


def _open_modeless_tiff(path: Path, file: IO[bytes]) -> Image.Image:
    """Decodes a TIFF for which Pillow has no mode, such as float RGB or float64."""
    import tifffile

    file.seek(0)
    try:
        with tifffile.TiffFile(file) as tiff:
            _check_size(path, tiff.pages.first.imagewidth, tiff.pages.first.imagelength)
        return Image.fromarray(scale_to_uint8(decode_tiff(file)))
    except (InputError, ValueError):
        raise
    except Exception as error:  # tifffile and OpenCV report corrupt headers with unrelated classes.
        raise UnidentifiedImageError from error


def _check_size(name: Path | str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{name} is {width} x {height}, which exceeds the limit of {MAX_PIXELS:,} pixels. Downscale it."
        )
    if width * height == 0:
        raise InputError(f"{name} has no pixels.")


def _get_orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # Their decoders apply the orientation.
        return 1
    try:
        # The PNG subclass's override would decode all pixels first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except SyntaxError:  # Viewers display an image with corrupt EXIF data unrotated.
        return 1
    return int(orientation) if orientation in _ORIENTATION_TRANSPOSES else 1


def _get_profile(image: Image.Image) -> bytes | None:
    profile = image.info.get("icc_profile")
    return profile if isinstance(profile, bytes) else None


def _convert_to_upright_srgb(image: Image.Image) -> Image.Image:
    transpose, profile = _ORIENTATION_TRANSPOSES.get(_get_orientation(image)), _get_profile(image)
    if has_deep_samples(image):
        image = Image.fromarray(scale_to_uint8(decode_deep_samples(image)))
    if image.has_transparency_data:
        image = image.convert("LA" if Image.getmodebase(image.mode) == "L" else "RGBA")
        foreground = convert_to_srgb(image, profile)
        foreground.putalpha(image.getchannel("A"))
        image, profile = Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground), None
    image = convert_to_srgb(image, profile)
    # `to_pil_image` would apply a remaining orientation tag or profile a second time.
    image.info = {}
    return image if transpose is None else image.transpose(transpose)


def _convert_array(pixels: np.ndarray, name: str, layout: str) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise InputError(f"{name} is not an image. Pass {layout} with 1, 3 or 4 channels, or a list of them.")
    _check_size(name, pixels.shape[1], pixels.shape[0])
    if pixels.dtype.kind not in "uif":
        raise InputError(f"{name} has dtype {pixels.dtype}. Pass integers or floats.")
    # Per-channel normalization cannot be undone. Larger values are on an integer scale, and may overshoot.
    if pixels.ndim == 3 and pixels.min() < -FLOAT_OVERSHOOT and pixels.max() < 16:
        raise InputError(
            f"{name} has values from {pixels.min():g} to {pixels.max():g}. "
            "Pass uint8, or floats from 0 to 1, without mean and std normalization."
        )
    return _convert_to_upright_srgb(Image.fromarray(scale_to_uint8(pixels)))
