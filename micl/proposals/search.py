"""Selective Search (Uijlings et al., 2013): many groupings of an image's segments, ranked together.

Recall comes from the diversity of the groupings far more than from their resolution, so the search runs
many of them on downscaled copies of the image. All values here were tuned on VOC07 train.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import cv2
import numpy as np

from micl.errors import make_unknown_name_error
from micl.proposals.grouping import Strategy, build_hierarchy
from micl.proposals.proposer import downscale_image, upscale_boxes
from micl.proposals.ranking import SuppressionConfig, rank_boxes
from micl.proposals.regions import describe_regions
from micl.proposals.segmentation import segment_image

STRATEGIES = (
    Strategy(color=0.5, texture=1, size=9, fill=9),
    Strategy(color=0, texture=1, size=2.25, fill=2.25),
    Strategy(color=1, texture=0, size=4, fill=4),
    Strategy(color=0, texture=0, size=0, fill=1),
)


class Level(NamedTuple):
    """The settings of one segmentation per color space."""

    image_size: int
    """The image is downscaled to at most this size squared."""
    scale: int
    min_size: int


class Mode(NamedTuple):
    levels: tuple[Level, ...]
    suppression: SuppressionConfig


MODES = {
    "fast": Mode(
        (Level(300, 150, 60), Level(150, 400, 20)),
        SuppressionConfig(max_boxes=1400, first_iou=0.9, last_iou=0.5, min_size_ratio=0.03),
    ),
    "quality": Mode(
        (
            Level(450, 150, 80),
            Level(300, 400, 60),
            Level(220, 150, 35),
            Level(150, 150, 20),
            Level(150, 400, 20),
        ),
        SuppressionConfig(max_boxes=8000, first_iou=0.92, last_iou=0.7, min_size_ratio=0.02),
    ),
}


@dataclass(frozen=True)
class SelectiveSearch:
    mode: Literal["fast", "quality"] = "fast"
    revision: ClassVar[int] = 2
    """Part of the cache key. Increment it with any change to the output."""

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise make_unknown_name_error("mode", str(self.mode), MODES)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Maps (H, W, 3) uint8 RGB to (N, 4) float32 xyxy boxes. The first is the full image."""
        levels, suppression = MODES[self.mode]
        return rank_boxes(
            [boxes for level in levels for boxes in _generate_hierarchies(pixels, level)], suppression
        )


def _generate_hierarchies(pixels: np.ndarray, level: Level) -> Iterator[np.ndarray]:
    downscaled = downscale_image(pixels, level.image_size)
    # Downscaling already smooths the image. Adding the paper's Gaussian filter lowers recall.
    for planes in _convert_color_spaces(downscaled):
        segments = segment_image(planes, level.scale, level.min_size)
        regions = describe_regions(segments, planes)
        boxes = np.array([build_hierarchy(regions, segments.pairs, strategy) for strategy in STRATEGIES])
        yield from upscale_boxes(boxes, downscaled, pixels)


def _convert_color_spaces(pixels: np.ndarray) -> list[np.ndarray]:
    """Returns the paper's HSV, Lab, rgI, H and I, each (C, H, W) uint8."""
    hsv = np.array(cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)))
    lab = np.array(cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab)))
    intensity = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    red, green, blue = cv2.split(pixels)
    gain = np.float32(255) / np.maximum(red.astype(np.uint16) + green + blue, 1)
    rgi = np.array([red * gain, green * gain, intensity], np.uint8)
    return [hsv, lab, rgi, hsv[:1], rgi[2:]]
