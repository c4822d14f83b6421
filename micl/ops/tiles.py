"""Splits a long image into overlapping near-square tiles, and merges the tiles' boxes.

A tile has the image's full short side. With T tiles, the long side is divided into T + 1 strides, and tile i
spans strides i and i + 1, so adjacent tiles overlap by half.
"""

import torch
from torch import Tensor
from torchvision.ops import nms

from micl.ops.boxes import box_area, box_intersection, iou

MAX_UNTILED_RATIO = 2
"""An image up to this aspect ratio is a single tile."""
STRIDE = 0.5
"""The nominal stride, as a fraction of the short side. Square tiles distort objects the least."""
MAX_TILES = 63
"""Bounds time and memory. Past an aspect ratio of 32, tiles get longer instead of more numerous."""

SEAM_MARGIN = 0.2
"""A box that ends within this many strides of a tile's inner edge counts as truncated by that edge."""
MATCH_IOU = 0.4
"""Boxes of adjacent tiles show one object if they exceed this IoU within the overlap of the two tiles."""
MATCH_SCORE_RATIO = 0.15
"""A truncated box is extended only by a match whose score times IoU exceeds this fraction of its own."""
CENTER_RANGE = 0.6
"""A tile is responsible for the boxes whose center is within this many strides of its own center."""
OFF_CENTER_WEIGHT = 0.05
"""The factor on the score of any other box, of which the adjacent tile sees more."""
FRAGMENT_COVERAGE = 0.8
"""A box is a fragment if this fraction of it lies in a better box of its class that is longer than a tile."""
DUPLICATE_IOU = 0.45
"""The NMS threshold for the boxes of all tiles."""


def count_tiles(size: tuple[int, int]) -> int:
    """Returns the number of tiles of an image of `size` (width, height)."""
    ratio = max(size) / min(size)
    return min(round(ratio / STRIDE) - 1, MAX_TILES) if ratio > MAX_UNTILED_RATIO else 1


def compute_tile_window(size: tuple[int, int], index: int, tile_count: int) -> tuple[int, int, int, int]:
    """Returns the xyxy window, in pixels, of tile `index` of an image of `size` (width, height)."""
    (width, height), length = size, max(size)
    start, end = index * length // (tile_count + 1), (index + 2) * length // (tile_count + 1)
    return (start, 0, end, height) if width > height else (0, start, width, end)


def merge_tile_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor, size: Tensor, min_score: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Merges the detections of an image's T tiles. It has no branches, so it exports to ONNX for any T.

    Args:
        boxes: (T, D, 4), as fractions of each tile, on the CPU.
        scores: (T, D), with 0 for padding.
        labels: (T, D).
        size: The image's width and height.
        min_score: Only boxes with a higher score are returned.

    Returns:
        The boxes (N, 4) in pixels, their scores and their labels, by descending score.
    """
    (tile_count, box_count), is_tall = scores.shape, size[1] > size[0]
    tiles, x_mask = torch.arange(tile_count), torch.tensor([1.0, 0, 1, 0])
    # From here on, x is the long axis, in strides, and y is a fraction of the short side.
    boxes = _transpose_if(is_tall, boxes.clamp(0, 1)) * (1 + x_mask) + tiles[:, None, None] * x_mask
    # The clamp makes the first and the last tile responsible for the ends of the image.
    centers = ((boxes[..., 0] + boxes[..., 2]) / 2).clamp(min=1).minimum(tiles.amax(0) + 1.0)
    weights = torch.where((centers - tiles[:, None] - 1).abs() <= CENTER_RANGE, 1.0, OFF_CENTER_WEIGHT)
    boxes = _enclose_boxes(*(_extend_across_seams(boxes, scores, labels, step) for step in (-1, 1)))
    scores, labels = (scores * weights).flatten(), labels.flatten()
    # Shifting y by the group gives class-wise NMS. A single tile has no duplicates, so each box is a group.
    groups = torch.where(tiles.amax(0) > 0, labels, torch.arange(labels.shape[0]))
    kept = nms(boxes + 2 * groups[:, None] * (1 - x_mask), scores, DUPLICATE_IOU)
    is_fragment = _find_fragments(boxes, scores, labels, box_count)
    kept = kept[((scores > min_score) & (box_area(boxes) > 0) & ~is_fragment)[kept]]
    unit_boxes = _transpose_if(is_tall, boxes[kept] / (1 + (tiles.amax(0) + 1) * x_mask))
    return unit_boxes * size.repeat(2), scores[kept], labels[kept]


def _extend_across_seams(boxes: Tensor, scores: Tensor, labels: Tensor, step: int) -> Tensor:
    """Returns the boxes (T * D, 4), with each truncated box extended by its matches in the following tiles.

    `step` is the direction, 1 or -1. `boxes` (T, D, 4) are in the coordinates of `merge_tile_boxes`.
    """
    tiles, box_count = torch.arange(boxes.shape[0]), boxes.shape[1]
    neighbors = (tiles + step).clamp(min=0).minimum(tiles.amax(0))
    overlap_start = torch.maximum(tiles, neighbors)[:, None, None] * torch.tensor([1.0, 0, 1, 0])
    clipped, neighbor_clipped = ((entry - overlap_start).clamp(0, 1) for entry in (boxes, boxes[neighbors]))
    overlaps = iou(clipped[:, :, None], neighbor_clipped[:, None])
    is_match = (overlaps > MATCH_IOU) & (labels[:, :, None] == labels[neighbors][:, None])
    match_scores, matches = (is_match * overlaps * scores[neighbors][:, None]).max(2)
    # Column 0 or 2 of a box is its edge in the direction of `step`, and the seam is the tile's edge there.
    is_truncated = (boxes[..., 1 + step] - (tiles[:, None] + 1 + step)).abs() < SEAM_MARGIN
    is_linked = is_truncated & (match_scores > MATCH_SCORE_RATIO * scores) & (neighbors != tiles)[:, None]
    indices = tiles[:, None] * box_count + torch.arange(box_count)
    links = torch.where(is_linked, neighbors[:, None] * box_count + matches, indices).flatten()
    extended = boxes.flatten(0, 1)
    for _ in range(MAX_TILES.bit_length()):  # Pointer jumping: each pass doubles the length of the chains.
        extended, links = _enclose_boxes(extended, extended[links]), links[links]
    return extended


def _find_fragments(boxes: Tensor, scores: Tensor, labels: Tensor, limit: int) -> Tensor:
    """Returns which of `boxes` (N, 4) are fragments of the `limit` best boxes that exceed a tile's length."""
    long_scores, indices = (scores * (boxes[:, 2] - boxes[:, 0] > 2)).topk(limit)
    is_inside = (
        box_intersection(boxes[:, None], boxes[indices]) > FRAGMENT_COVERAGE * box_area(boxes)[:, None]
    )
    return (long_scores * (is_inside & (labels[:, None] == labels[indices]))).amax(1) > scores


def _enclose_boxes(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([torch.minimum(first, second)[..., :2], torch.maximum(first, second)[..., 2:]], -1)


def _transpose_if(condition: Tensor, boxes: Tensor) -> Tensor:
    """Swaps x and y of `boxes` (..., 4) if the scalar `condition` is true."""
    return torch.where(condition, boxes[..., [1, 0, 3, 2]], boxes)
