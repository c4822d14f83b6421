"""The proposer interface, and the helpers that its implementations share."""

import math
from typing import Protocol, runtime_checkable

import cv2
import numpy as np

from micl.errors import InputError


@runtime_checkable
class Proposer(Protocol):
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Maps (H, W, 3) uint8 RGB to (N, 4) float32 xyxy boxes: at least one, unique, best first."""


def downscale_image(pixels: np.ndarray, size: int) -> np.ndarray:
    """Returns a copy with the same aspect ratio and at most `size`² pixels, which bounds the search cost."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise InputError(
            f"A proposer takes H x W x 3 uint8 RGB pixels, not {pixels.dtype} of shape {pixels.shape}. "
            "micl.propose converts other image types."
        )
    height, width = pixels.shape[:2]
    factor = min(1, size / math.sqrt(height * width))
    output_size = [min(max(1, int(length * factor)), size**2) for length in (width, height)]
    return cv2.resize(np.ascontiguousarray(pixels), output_size, interpolation=cv2.INTER_AREA)


def upscale_boxes(boxes: np.ndarray, downscaled: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Converts (..., 4) boxes from the pixels of the `downscaled` image to those of the `original`."""
    scaled = boxes * np.tile(original.shape[1::-1], 2) / np.tile(downscaled.shape[1::-1], 2)
    return scaled.astype(np.float32)


def remove_duplicates(boxes: np.ndarray) -> np.ndarray:
    """Keeps the first occurrence of each box, in order."""
    return boxes[np.sort(np.unique(boxes, axis=0, return_index=True)[1])]
