"""Merges region hierarchies into one ranked list of boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from micl.ops.jit import compile_kernel


class SuppressionConfig(NamedTuple):
    """Non-maximum suppression whose IoU threshold changes linearly as the output fills up to `max_boxes`.

    It replaces the random factor with which the paper prevents large boxes from dominating the top ranks.
    """

    max_boxes: int
    first_iou: float
    last_iou: float
    min_size_ratio: float
    """The minimum box width and height, as a fraction of the square root of the image area."""


def rank_boxes(hierarchies: Sequence[np.ndarray], suppression: SuppressionConfig) -> np.ndarray:
    """Ranks later merges first. Each hierarchy is (N, 4) float32 and ends with the full-image box."""
    depths = np.concatenate([np.arange(len(boxes), dtype=np.uint16)[::-1] for boxes in hierarchies])
    order = np.argsort(depths, kind="stable")
    return _suppress_boxes(np.concatenate(hierarchies).take(order, 0), *suppression)


@compile_kernel
def _suppress_boxes(
    boxes: np.ndarray, max_boxes: int, first_iou: float, last_iou: float, min_size_ratio: float
) -> np.ndarray:
    kept = np.empty((5, max_boxes), np.float32)
    lefts, tops, rights, bottoms, areas = kept[0], kept[1], kept[2], kept[3], kept[4]
    min_size = min_size_ratio * np.sqrt(boxes[0, 2] * boxes[0, 3])
    min_width, min_height = min(min_size, boxes[0, 2]), min(min_size, boxes[0, 3])
    kept_count = 0
    for index in range(len(boxes)):
        left, top, right, bottom = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        if right - left < min_width or bottom - top < min_height:
            continue
        area, overlap_count = (right - left) * (bottom - top), np.int32(0)
        iou_threshold = np.float32(first_iou + (last_iou - first_iou) * kept_count / max_boxes)
        # A loop without an early exit can be vectorized.
        for other in range(kept_count):
            width = max(min(right, rights[other]) - max(left, lefts[other]), np.float32(0))
            intersection = width * (min(bottom, bottoms[other]) - max(top, tops[other]))
            overlap_count = np.int32(
                overlap_count + (intersection > iou_threshold * (area + areas[other] - intersection))
            )
        if overlap_count == 0:
            lefts[kept_count], tops[kept_count] = left, top
            rights[kept_count], bottoms[kept_count] = right, bottom
            areas[kept_count] = area
            kept_count += 1
            if kept_count == max_boxes:
                break
    return kept[:4, :kept_count].T.copy()
