"""Pooling of feature maps over boxes. Results have the features' dtype, and boxes get no gradient."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import grid_sample
from torchvision.ops import roi_pool

_MAX_CPU_MULTIPLICATIONS = 2**25
"""Up to this count, a matrix product takes under a millisecond, and importing numba is avoided."""
_MAX_GPU_WEIGHTS = 2**25
"""Up to this many pooling weights, one matrix product replaces the integral image's many small kernels."""
_MIN_BIN_WIDTH = 1e-4
"""A narrower bin, in cells, is empty."""


def roi_max_pool(features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
    """Returns Fast R-CNN's RoI pooling (R, C, size, size), equal to torchvision's `roi_pool`.

    `features` is (B, C, H, W). A row of `rois` (R, 5) is an image index and an xyxy box, which `scale`
    converts to cells.
    """
    if features.ndim != 4 or rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"Expected (B, C, H, W) features and (R, 5) rois: {features.shape}, {rois.shape}.")
    if features.is_cuda and features.dtype != torch.float64 and _can_run_triton(features.device):
        from micl.ops.pooling_triton import TritonRoIMaxPool

        rois = rois.detach().float()
        cells = rois if scale == 1 else torch.cat([rois[:, :1], rois[:, 1:] * scale], 1)
        return TritonRoIMaxPool.apply(features, cells, size)
    promoted = _promote_to_float32(features)
    rois = rois.detach().to(promoted.dtype)
    if not _can_run_numba(promoted):
        return roi_pool(promoted, rois, size, scale).to(features.dtype)
    if not ((rois[:, 0] >= 0) & (rois[:, 0] < len(features))).all():
        raise ValueError(f"The first column of rois must be an image index below {len(features)}.")
    from micl.ops.pooling_kernels import MaxPool

    bins = _compute_bin_ranges(rois[:, 1:] * scale, size, features.shape[2:])
    return MaxPool.apply(promoted, rois[:, 0].long(), bins).to(features.dtype)


def box_average(features: Tensor, boxes: Tensor, size: int = 1) -> Tensor:
    """Returns the exact mean (B, R, size, size, C) of a piecewise-constant map over each bin of each box.

    `features` is (B, H, W, C), and is zero outside its border. `boxes` (B, R, 4) are fractional xyxy cells.
    The mean over an empty box is zero.
    """
    if features.ndim != 4 or boxes.ndim != 3 or boxes.shape[::2] != (features.shape[0], 4):
        raise ValueError(f"Expected (B, H, W, C) features, (B, R, 4) boxes: {features.shape}, {boxes.shape}.")
    promoted = _promote_to_float32(features)
    start, end = boxes.detach().to(promoted.dtype)[..., None].split(2, dim=2)
    edges = start + (end - start) * (torch.arange(size + 1, device=boxes.device, dtype=promoted.dtype) / size)
    widths = edges.diff()
    inverse_widths = widths.reciprocal().where(widths >= _MIN_BIN_WIDTH, 0)

    multiplication_count = boxes.shape[1] * size**2 * features.numel()
    if multiplication_count <= (
        _MAX_CPU_MULTIPLICATIONS if features.is_cpu else _MAX_GPU_WEIGHTS * features.shape[3]
    ):
        average = _average_by_matmul
    elif _can_run_numba(promoted):
        from micl.ops.pooling_kernels import AveragePool

        average = AveragePool.apply
    else:
        average = _average_by_integral
    with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
        return average(promoted, edges, inverse_widths).to(features.dtype)


def _promote_to_float32(features: Tensor) -> Tensor:
    return features.to(torch.promote_types(features.dtype, torch.float32))


@cache
def _can_run_triton(device: torch.device) -> bool:
    """Triton supports compute capability 8.0 or later, and builds its launcher with a C compiler."""
    return (
        find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        and Path(sysconfig.get_path("include"), "Python.h").is_file()
    )


def _can_run_numba(features: Tensor) -> bool:
    """The numba kernels need float32 on the CPU, and are opaque to tracing and export."""
    is_tracing = torch.jit.is_tracing() or torch.compiler.is_compiling()
    return features.is_cpu and features.dtype == torch.float32 and not is_tracing


def _compute_bin_ranges(boxes: Tensor, size: int, shape: torch.Size) -> Tensor:
    """Maps boxes (R, 4) to cells (R, x or y, size, start or stop), with torchvision's rounding."""
    start, last = (boxes.double() + 0.5 * boxes.sign()).trunc().float()[..., None].split(2, dim=1)
    edges = torch.arange(size + 1) * ((last - start + 1).clamp(min=1) / size)
    bins = torch.stack([start + edges[..., :-1].floor(), start + edges[..., 1:].ceil()], -1)
    return bins.nan_to_num().clamp(min=0).minimum(torch.tensor(shape[::-1])[:, None, None]).long()


def _average_by_matmul(features: Tensor, edges: Tensor, inverse_widths: Tensor) -> Tensor:
    """`edges` is (B, R, x or y, size + 1), and `inverse_widths` is (B, R, x or y, size)."""

    def compute_axis_weights(axis: int, cell_count: int) -> Tensor:
        coverage = (edges[:, :, axis, :, None] - torch.arange(cell_count, device=edges.device)).clamp(0, 1)
        return coverage.diff(dim=2) * inverse_widths[:, :, axis, :, None]

    rows, columns = compute_axis_weights(1, features.shape[1]), compute_axis_weights(0, features.shape[2])
    weights = rows[:, :, :, None, :, None] * columns[:, :, None, :, None, :]
    return (weights.flatten(4).flatten(1, 3) @ features.flatten(1, 2)).unflatten(1, weights.shape[1:4])


def _average_by_integral(features: Tensor, edges: Tensor, inverse_widths: Tensor) -> Tensor:
    """Samples the integral image, which is bilinear between grid points for a piecewise-constant map."""
    _, height, width, _ = features.shape
    # In float32, the sum over a small bin would be lost in the rounding error of the large prefix sums.
    integral = features.permute(0, 3, 1, 2).double().cumsum(2).cumsum(3)
    x, y = edges.double().unbind(2)
    # Sampling pads with the zeros that the integral has along its top and left.
    x, y = (2 * x.clamp(0, width) - 1) / width - 1, (2 * y.clamp(0, height) - 1) / height - 1
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None, :], y[:, :, :, None]), -1)
    corners = grid_sample(integral, grid.flatten(1, 2), align_corners=False).unflatten(2, grid.shape[1:3])
    sums = corners.diff(dim=3).diff(dim=4).to(features.dtype).permute(0, 2, 3, 4, 1)
    return sums * (inverse_widths[:, :, 1, :, None] * inverse_widths[:, :, 0, None, :])[..., None]
