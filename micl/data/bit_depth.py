"""Decodes images of more than 8 bits per sample, and scales them to uint8 by their value range."""

from typing import IO

import cv2
import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

OUTLIER_FRACTION = 0.001
MAX_OUTLIER_RANGE_RATIO = 8
"""Outliers are clipped if they widen the value range by more than this factor, as dead sensor pixels do."""
FLOAT_OVERSHOOT = 0.25
"""Bicubic resizing leaves float values this far outside the range from 0 to 1, at most."""


def scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scales (H, W), (H, W, 3) or (H, W, 4) samples of any real dtype. Color channels share one scale."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.shape[2:] == (4,):
        alpha = np.nan_to_num(pixels[..., 3])
        opaque = _get_nominal_maximum(float(alpha.max()))
        return np.dstack([scale_to_uint8(pixels[..., :3]), _scale_linearly(alpha, 0, opaque)])
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    black, white = _get_display_range(values) if values.size else (0, 1)
    return _scale_linearly(pixels, black, white)


def has_deep_samples(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F" or _has_deep_channels(image)


def decode_deep_samples(image: Image.Image) -> np.ndarray:
    """Returns the samples for `scale_to_uint8`, of an image for which `has_deep_samples` holds."""
    if not (_has_deep_channels(image) and isinstance(image, ImageFile.ImageFile) and image.fp):
        return np.asarray(image)
    # Pillow would keep only the high byte of each sample.
    pixels = decode_tiff(image.fp) if image.format == "TIFF" else _decode_with_opencv(image.fp)
    return pixels[..., : len(image.mode)]


def decode_tiff(file: IO[bytes]) -> np.ndarray:
    """Returns the first page's samples at full depth, upright."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        # OpenCV misreads separate planes, and tifffile needs another package for LZW compression.
        if page.axes != "SYX":
            pixels = np.atleast_3d(_decode_with_opencv(file))
        elif page.tags.valueof("Orientation", 1) == 1:
            pixels = np.moveaxis(page.asarray(), 0, -1)
        else:
            raise ValueError("it has separate planes and an orientation tag; save it interleaved")
        # A fourth band that is not marked as alpha is usually near-infrared.
        has_alpha = page.photometric == tifffile.PHOTOMETRIC.RGB and any(page.extrasamples[:1])
    return pixels[..., : 4 if has_alpha else 3] if pixels.shape[2] >= 3 else pixels[..., 0]


def _decode_with_opencv(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is truncated, or has an unsupported sample format")
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _has_deep_channels(image: Image.Image) -> bool:
    """Returns whether `image` is the undecoded first frame of a color file with over 8 bits per sample."""
    if image.mode not in ("RGB", "RGBA") or not (tiles := getattr(image, "tile", None)) or image.tell():
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) > 8
    if image.format == "PPM":
        return tiles[0].codec_name != "raw" and tiles[0].args[-1] > 255
    return image.format == "PNG" and ";16" in tiles[0].args


def _get_display_range(values: np.ndarray) -> tuple[float, float]:
    """Returns the values that map to 0 and 255, given all finite samples (N,)."""
    minimum, maximum = float(values.min()), float(values.max())
    # An 8-bit image in a wider dtype decodes to exactly its original values.
    for step in (1 / 255, 1, 256, 257):
        fits_range = minimum >= 0 and maximum <= 255.001 * step and not 0 < maximum - minimum < step / 2
        if fits_range and _is_quantized(values, step):
            return 0, 255 * step
    low, high = map(float, np.quantile(values, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], method="nearest"))
    if 0 < MAX_OUTLIER_RANGE_RATIO * (high - low) < maximum - minimum:
        minimum, maximum = low, high
    nominal_maximum = _get_nominal_maximum(maximum)
    # Floats from 0 to 1 are usually photographs, whose contrast must be kept unless it is extremely low.
    min_range = 1 / 16 if nominal_maximum == 1 else nominal_maximum / 2
    if minimum == maximum:
        return 0, 1 if nominal_maximum == 1 else max(nominal_maximum, 255)
    if minimum >= -FLOAT_OVERSHOOT and maximum - max(minimum, 0) >= max(min_range, -4 * minimum):
        return 0, nominal_maximum
    return minimum, maximum


def _get_nominal_maximum(maximum: float) -> int:
    """Returns the largest value of the smallest bit depth that holds `maximum`: 1, 3, ... 255, 511, ..."""
    return 1 if maximum <= 1 + FLOAT_OVERSHOOT else 2 ** max(int(maximum), 2).bit_length() - 1


def _is_quantized(values: np.ndarray, step: float) -> bool:
    levels = values.astype(np.float32) / np.float32(step)
    return bool((np.abs(levels - levels.round()) < 1e-3).all())


def _scale_linearly(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    # float32 cannot resolve a narrow range of large 32-bit values.
    levels = pixels.astype(np.float32 if black == 0 else np.float64).clip(black, white)
    levels -= black
    levels *= 255 / (white - black)
    return np.nan_to_num(levels, copy=False).round().astype(np.uint8)
