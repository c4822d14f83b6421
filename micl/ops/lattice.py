"""Gaussian filtering in linear time, on the permutohedral lattice of Adams, Baek and Davis (2010).

In the lattice basis the vertices are the integer points, and the sort order of a point's fractional parts
identifies its enclosing simplex. A vertex's neighbors are one step away along each axis and along the
diagonal.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

RADIX = 1_000_003
"""The base in which a vertex key encodes the coordinates.

A key that overflows 64 bits is still a good hash.
"""
_MAX_PREALLOCATED_VERTICES = 2**20
"""Up to this many simplex corners, one vertex is allocated per corner to avoid a device synchronization."""


def compute_lattice_coordinates(features: list[Tensor]) -> Tensor:
    """Returns points (B, D, H * W) in the lattice basis.

    The D `features` are in units of the Gaussian's sigma, and broadcast to (B, H, W).
    """
    scaled = [feature * (2 / 3 / (n * n + n)) ** 0.5 for n, feature in enumerate(features, 1)]
    suffix_sum = scaled[-1] * len(scaled)
    axes = []
    for n in reversed(range(len(scaled))):
        suffix_sum = suffix_sum + scaled[n]
        axes.append(suffix_sum - n * scaled[n - 1])
    return torch.stack(torch.broadcast_tensors(*axes[::-1]), 1).flatten(2)


class PermutohedralLattice:
    """A Gaussian filter over each image's `points` (B, D, N), symmetrically normalized, times `weight`."""

    def __init__(self, points: Tensor, weight: float) -> None:
        batch_size, dimensions, point_count = points.shape
        device = points.device
        strides = torch.full((dimensions + 1,), RADIX, device=device).cumprod(0)
        strides, image_stride = strides[:-1], strides[-1]
        base = points.mT.floor()
        fractions, axes = (points.mT - base).sort(descending=True, stable=True)
        weights = pad(fractions, (1, 0), value=1) - pad(fractions, (0, 1))
        image_offsets = torch.arange(batch_size, device=device)[:, None] * image_stride
        base_keys = (base.long() * strides).sum(-1) + image_offsets
        corner_keys = torch.cat([base_keys[..., None], strides[axes]], -1).cumsum(-1)
        keys, order = corner_keys.flatten().sort(stable=True)

        vertex_ids = pad((keys.diff() != 0).cumsum(0), (1, 0))
        vertex_count = len(keys) if len(keys) <= _MAX_PREALLOCATED_VERTICES else int(vertex_ids[-1]) + 1
        # Index vertex_count is a sentinel for missing neighbors. No point maps to it, so it stays zero.
        vertex_range = torch.arange(vertex_count + 1, device=device)
        self.bag_offsets = torch.searchsorted(vertex_ids, vertex_range)
        vertex_keys = keys[self.bag_offsets[:-1].clamp(max=len(keys) - 1)]
        key_offsets = torch.cat([strides, strides.sum(0, keepdim=True)])
        neighbor_keys = vertex_keys[:, None] + torch.stack([key_offsets, -key_offsets], 1)[:, None]
        neighbor_ids = torch.searchsorted(vertex_keys, neighbor_keys).clamp_(max=vertex_count - 1)
        neighbor_ids = neighbor_ids.where(vertex_keys[neighbor_ids] == neighbor_keys, vertex_count)
        neighbor_ids = pad(neighbor_ids, (0, 0, 0, 1), value=vertex_count)
        self.neighbors = torch.cat([vertex_range[:, None].expand_as(neighbor_ids), neighbor_ids], -1)
        self.point_indices = order // (dimensions + 1)
        self.vertices = vertex_ids[order.argsort()].view(-1, dimensions + 1)

        self._set_weights(weights, order)
        normalizer = self(points.new_ones(batch_size, point_count, 1))
        self._set_weights(weights * (weight / normalizer).sqrt(), order)

    def _set_weights(self, weights: Tensor, order: Tensor) -> None:
        self.splat_weights, self.slice_weights = weights.flatten()[order], weights.flatten(0, 1).contiguous()

    def __call__(self, values: Tensor) -> Tensor:
        """Filters `values` (B, N, K).

        Every step is a gather, so a GPU needs no atomics and is deterministic.
        """
        rows = values.flatten(0, 1)
        grid = embedding_bag(
            self.point_indices, rows, self.bag_offsets, mode="sum", per_sample_weights=self.splat_weights
        )
        for neighbors in self.neighbors:
            grid = embedding_bag(neighbors, grid, mode="sum")
        filtered = embedding_bag(self.vertices, grid, mode="sum", per_sample_weights=self.slice_weights)
        return filtered.view(values.shape)
