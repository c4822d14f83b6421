"""Detector saliency: one map per RoI, and their aggregation over the image."""

import torch
from torch import Tensor

_CHUNK_SIZE = 2048
"""The number of RoIs per matrix product. It bounds memory and keeps the operands in the CPU cache."""


def compute_roi_saliency(scores: Tensor, pooled: Tensor) -> Tensor:
    """Returns gradient times input (R, s, s) for one class's `scores` (R,). MICL Eq. 5.

    Each score must be computed from its own row of `pooled` (R, K, s, s) alone. The autograd graph is
    retained for the next class.
    """
    (gradient,) = torch.autograd.grad(scores, pooled, torch.ones_like(scores), retain_graph=True)
    return (gradient.float() * pooled.detach()).sum(1)


def aggregate_roi_maps(maps: Tensor, boxes: Tensor, scores: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resizes `maps` (R, s, s) to their `boxes` (R, 4), and sums them weighted by `scores` (R,). MICL Eq. 6.

    The result has `shape` (H, W), and `boxes` are in its cells. A partially covered cell is weighted by the
    covered fraction.
    """
    chunks = zip(*(tensor.float().split(_CHUNK_SIZE) for tensor in (maps, boxes, scores)), strict=True)
    with torch.autocast("cuda" if maps.is_cuda else "cpu", enabled=False):
        return torch.stack([_aggregate_chunk(shape, *chunk) for chunk in chunks]).sum(0)


def _aggregate_chunk(shape: tuple[int, int], maps: Tensor, boxes: Tensor, scores: Tensor) -> Tensor:
    rows = _compute_resize_weights(boxes[:, 1], boxes[:, 3], maps.shape[1], shape[0])
    columns = _compute_resize_weights(boxes[:, 0], boxes[:, 2], maps.shape[2], shape[1])
    # Bilinear resizing is separable, so the sum over RoIs is one product with no (R, H, W) intermediate.
    return rows.flatten(0, 1).T @ ((maps * scores[:, None, None]) @ columns).flatten(0, 1)


def _compute_resize_weights(start: Tensor, end: Tensor, sample_count: int, cell_count: int) -> Tensor:
    """Returns bilinear weights (R, sample_count, cell_count) for samples that span `start` to `end` (R,)."""
    start, end = start[:, None], end[:, None]
    edges = torch.arange(cell_count + 1, device=start.device).clamp(start, end)
    centers = (edges[:, 1:] + edges[:, :-1]) / 2
    source = (centers - start) * sample_count / (end - start).clamp(min=1e-6) - 0.5
    source = source.clamp(0, sample_count - 1)
    distance = (source[:, None] - torch.arange(sample_count, device=start.device)[:, None]).abs_()
    return distance.neg_().add_(1).clamp_(min=0).mul_(edges.diff()[:, None])
