"""RoI max pooling for CUDA, on channels-last features of any floating-point dtype.

torchvision's kernel needs float32 NCHW features, where adjacent threads read distant addresses. Here one
program pools one bin, and reads each cell's channels as a contiguous vector.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_CHANNEL_BLOCK = 512


@triton.jit
def _round_half_away(value):  # type: ignore[no-untyped-def]
    # float64 keeps the addition exact, and the cast truncates toward zero.
    return (value.to(tl.float64) + tl.where(value < 0, -0.5, 0.5)).to(tl.int32)


@triton.jit
def _compute_bin_range(first, last, bin_index, bin_count: tl.constexpr, limit):  # type: ignore[no-untyped-def]
    """Returns the start and stop cell of a bin on one axis, with torchvision's rounding."""
    start = _round_half_away(first)
    length = tl.maximum(_round_half_away(last) - start + 1, 1)
    bin_size = tl.math.div_rn(length.to(tl.float32), tl.full((), bin_count, tl.float32))
    low = start + tl.floor(bin_index.to(tl.float32) * bin_size).to(tl.int32)
    high = start + tl.ceil((bin_index + 1).to(tl.float32) * bin_size).to(tl.int32)
    return tl.minimum(tl.maximum(low, 0), limit), tl.minimum(tl.maximum(high, 0), limit)


# Specializing on the map's size would compile the kernel again for other input sizes.
@triton.jit(do_not_specialize=["height", "width"])
def _forward_kernel(  # type: ignore[no-untyped-def]
    features, rois, output, argmax, height, width, channels, size: tl.constexpr, block: tl.constexpr
):
    program = tl.program_id(0)
    roi = rois + program // (size * size) * 5
    left, right = _compute_bin_range(tl.load(roi + 1), tl.load(roi + 3), program % size, size, width)
    top, bottom = _compute_bin_range(tl.load(roi + 2), tl.load(roi + 4), program // size % size, size, height)
    first_row = tl.load(roi).to(tl.int32) * height
    channel = tl.program_id(1) * block + tl.arange(0, block)
    in_range = channel < channels
    maximum = tl.full((block,), float("-inf"), tl.float32)
    maximum_cell = tl.full((block,), -1, tl.int32)
    for y in range(top, bottom):
        for x in range(left, right):
            cell = (first_row + y) * width + x
            value = tl.load(features + cell.to(tl.int64) * channels + channel, in_range).to(tl.float32)
            is_greater = value > maximum
            maximum = tl.where(is_greater, value, maximum)
            maximum_cell = tl.where(is_greater, cell, maximum_cell)
    offset = program.to(tl.int64) * channels + channel
    tl.store(output + offset, tl.where(maximum_cell < 0, 0.0, maximum), in_range)
    if argmax is not None:
        tl.store(argmax + offset, maximum_cell, in_range)


@triton.jit
def _backward_kernel(grad_output, argmax, grad_features, channels, block: tl.constexpr):  # type: ignore[no-untyped-def]
    channel = tl.program_id(1) * block + tl.arange(0, block)
    offset = tl.program_id(0).to(tl.int64) * channels + channel
    cell = tl.load(argmax + offset, channel < channels, other=-1)
    gradient = tl.load(grad_output + offset, cell >= 0).to(tl.float32)
    tl.atomic_add(grad_features + cell.to(tl.int64) * channels + channel, gradient, cell >= 0, sem="relaxed")


class TritonRoIMaxPool(torch.autograd.Function):
    """Maps features (B, C, H, W) and float32 RoIs (R, 5), in cells, to (R, C, size, size)."""

    @staticmethod
    def forward(context: Any, features: Tensor, rois: Tensor, size: int) -> Tensor:
        channels, height, width = features.shape[1:]
        output = features.new_empty(len(rois), size, size, channels)
        needs_argmax = context.needs_input_grad[0]
        argmax = torch.empty_like(output, dtype=torch.int32) if needs_argmax else None
        arguments = features.permute(0, 2, 3, 1).contiguous(), rois.contiguous(), output, argmax
        _launch_per_bin(_forward_kernel, output, *arguments, height, width, channels, size)
        context.save_for_backward(argmax)
        context.feature_shape = len(features), height, width, channels
        return output.permute(0, 3, 1, 2).contiguous()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (argmax,) = context.saved_tensors
        # Thousands of RoIs add to one cell, which needs float32.
        grad_features = grad_output.new_zeros(context.feature_shape, dtype=torch.float32)
        grad_output = grad_output.permute(0, 2, 3, 1).contiguous()
        _launch_per_bin(_backward_kernel, argmax, grad_output, argmax, grad_features, argmax.shape[3])
        return grad_features.to(grad_output.dtype).permute(0, 3, 1, 2), None, None


def _launch_per_bin(kernel: Any, output: Tensor, *arguments: Any) -> None:
    """Launches one program for each bin and channel block of `output` (R, size, size, C)."""
    if not output.numel():
        return
    channels = output.shape[3]
    block = min(MAX_CHANNEL_BLOCK, triton.next_power_of_2(channels))
    # Triton launches on the thread's current device, whichever device holds the tensors.
    with torch.cuda.device_of(output):
        kernel[output.shape[:3].numel(), triton.cdiv(channels, block)](*arguments, block, num_warps=2)
