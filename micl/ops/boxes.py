"""Geometry of float32 `xyxy` boxes, zero-based, whose right and bottom edges are exclusive."""

import torch
from torch import Tensor


def box_area(boxes: Tensor) -> Tensor:
    """Returns the areas (...) of `boxes` (..., 4)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def box_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the intersection areas (...) of two broadcastable sets of boxes, each (..., 4)."""
    top_left = torch.maximum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = torch.minimum(boxes1[..., 2:], boxes2[..., 2:])
    extents = (bottom_right - top_left).clamp(min=0)
    return extents[..., 0] * extents[..., 1]


def iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the IoU (...) of two broadcastable sets of boxes, each (..., 4).

    `iou(a, b)` is elementwise, and `iou(a[:, None], b)` is the pairwise matrix.
    """
    intersection = box_intersection(boxes1, boxes2)
    return intersection / (box_area(boxes1) + box_area(boxes2) - intersection).clamp(min=1e-12)


def rescale_boxes(
    boxes: Tensor, source_size: tuple[float, float], target_size: tuple[float, float]
) -> Tensor:
    """Maps `boxes` (..., 4) from an image of `source_size` to one of `target_size`, each (width, height)."""
    return boxes * boxes.new_tensor([target_size[0] / source_size[0], target_size[1] / source_size[1]] * 2)


def flip_boxes(boxes: Tensor, width: float) -> Tensor:
    """Flips `boxes` (..., 4) horizontally in an image that is `width` wide."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], -1)


def compute_cell_centers(grid_size: int) -> Tensor:
    """Returns the (x, y) centers (grid_size², 2) of the cells of a square grid, in row-major order."""
    offsets = torch.arange(grid_size) + 0.5
    return torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), -1).flatten(0, 1)


def expand_boxes(boxes: Tensor, fraction: float) -> Tensor:
    """Moves each edge of `boxes` (..., 4) outward by `fraction` of the box's width or height."""
    margin = fraction * (boxes[..., 2:] - boxes[..., :2])
    return boxes + torch.cat([-margin, margin], -1)


def generalized_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the GIoU (Rezatofighi et al., 2019) of two broadcastable sets of boxes, each (..., 4).

    Unlike torchvision's, it does not synchronize with the GPU.
    """
    top_left = torch.minimum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = torch.maximum(boxes1[..., 2:], boxes2[..., 2:])
    enclosing_area = box_area(torch.cat([top_left, bottom_right], -1))
    intersection = box_intersection(boxes1, boxes2)
    union = box_area(boxes1) + box_area(boxes2) - intersection
    return intersection / union.clamp(min=1e-6) + union / enclosing_area.clamp(min=1e-6) - 1
