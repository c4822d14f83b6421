"""Encodes thumbnails and overlays as data URLs, so that the report is a single file."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from micl.data.images import open_image
from micl.errors import InputError
from micl.structures import BACKGROUND, Photo

THUMBNAIL_SIZE, SALIENCY_SIZE, MASK_SIZE = 320, 48, 128
HEATMAP_LEVELS = 32
_HEATMAP_STOPS = np.array([[8, 8, 40, 170], [110, 30, 130, 160], [235, 90, 50, 170], [255, 240, 130, 170]])
_HEATMAP_PALETTE = np.stack(
    [np.interp(np.linspace(0, 3, HEATMAP_LEVELS), range(4), stops) for stops in _HEATMAP_STOPS.T], 1
)
_MASK_PALETTE = np.array([[8, 8, 24, 170], [255, 255, 255, 130], [255, 150, 30, 130]])
"""RGBA of the background, of other classes, and of the displayed class."""


def encode_thumbnail(image: Photo) -> str | None:
    """Returns None if the image became unreadable during training, which must not prevent the report."""
    try:
        thumbnail = open_image(image.path, min_size=THUMBNAIL_SIZE // 2)
    except InputError:
        return None
    thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.HAMMING)
    return _to_data_url(thumbnail, "webp", quality=60, method=1)


def encode_saliency(saliency: Tensor) -> str:
    """Returns a heatmap of the (h, w) uint8 `saliency`."""
    image = Image.fromarray(saliency.cpu().numpy())
    image.thumbnail((SALIENCY_SIZE, SALIENCY_SIZE), Image.Resampling.BOX)
    return _encode_with_palette(image.point(lambda level: level * HEATMAP_LEVELS // 256), _HEATMAP_PALETTE)


def encode_mask(labels: Tensor, label: int) -> str:
    """Returns an overlay that highlights class `label` in the (h, w) label map `labels`."""
    image = Image.fromarray(((labels > BACKGROUND).byte() + (labels == label + 1)).cpu().numpy())
    image.thumbnail((MASK_SIZE, MASK_SIZE), Image.Resampling.NEAREST, reducing_gap=None)
    return _encode_with_palette(image, _MASK_PALETTE)


def _encode_with_palette(image: Image.Image, palette: np.ndarray) -> str:
    image.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    return _to_data_url(image, "png")


def _to_data_url(image: Image.Image, image_format: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
