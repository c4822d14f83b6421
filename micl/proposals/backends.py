"""Adapters for third-party Selective Search implementations."""

import warnings
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from micl.errors import InputError
from micl.proposals.proposer import downscale_image, remove_duplicates, upscale_boxes

MAX_SIZE = 500
"""Images are downscaled to at most this size squared. Both libraries are tuned for VOC images, which fit."""


@dataclass(frozen=True)
class OpenCVSearch:
    mode: Literal["fast", "quality"] = "fast"

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if not hasattr(cv2, "ximgproc"):
            raise InputError(
                "proposer=opencv needs OpenCV's contrib wheel instead of the default one. Run `pip uninstall "
                "opencv-python-headless`, then `pip install opencv-contrib-python-headless`."
            )
        downscaled = downscale_image(pixels, MAX_SIZE)
        search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
        search.setBaseImage(cv2.cvtColor(downscaled, cv2.COLOR_RGB2BGR))
        if self.mode == "fast":
            search.switchToSelectiveSearchFast()
        else:
            search.switchToSelectiveSearchQuality()
        return upscale_boxes(_sort_by_area(np.asarray(search.process()), downscaled), downscaled, pixels)


@dataclass(frozen=True)
class PackageSearch:
    """The `selectivesearch` package, by default with the settings of its own example."""

    scale: PositiveFloat = 500
    sigma: NonNegativeFloat = 0.9
    min_size: PositiveInt = 10

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        try:
            from selectivesearch import selective_search
        except ImportError as error:
            raise InputError("proposer=selectivesearch needs `pip install selectivesearch`.") from error
        # The warning concerns the package's use of scikit-image, which the user cannot change.
        warnings.filterwarnings("ignore", "Applying `local_binary_pattern` to floating-point images")
        downscaled = downscale_image(pixels, MAX_SIZE)
        regions = selective_search(downscaled, self.scale, self.sigma, self.min_size)[1]
        # Its widths and heights exclude the last pixel.
        rectangles = np.array([region["rect"] for region in regions]) + np.array([0, 0, 1, 1])
        return upscale_boxes(_sort_by_area(rectangles, downscaled), downscaled, pixels)


def _sort_by_area(rectangles: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Converts xywh to xyxy, adds the full image and sorts by area. Neither library's order is stable."""
    rectangles = np.vstack([[0, 0, *pixels.shape[1::-1]], rectangles.reshape(-1, 4)])
    x, y, width, height = rectangles.T
    order = np.lexsort((width, x, y, -width * height))
    return remove_duplicates(np.stack([x, y, x + width, y + height], 1)[order])
