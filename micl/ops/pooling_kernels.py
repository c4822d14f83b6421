"""CPU kernels for `micl.ops.pooling`. Inner loops run over channels, so that they vectorize.

A task is one block of channels of one image: its feature map stays in cache, and only one thread writes to
it.
"""

import math
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from micl.ops.jit import compile_kernel, parallel_for
from micl.ops.simd import LANES, broadcast, load, maximum, select_greater, store

BLOCK_SIZE = 64
FLOAT32_MIN = np.finfo(np.float32).min
_MIN_POOLED_BYTES = 2**25
"""malloc returns freed allocations of at least this size to the operating system."""
_free_buffers: dict[type, NDArray] = {}
"""The most recently released large buffer of each dtype."""


class MaxPool(torch.autograd.Function):
    """Max-pools `features` (B, C, H, W) to (R, C, s, s), given `image_indices` (R,), `bins` (R, 2, s, 2)."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, image_indices: Tensor, bins: Tensor) -> Tensor:
        batch_size, channels, height, width = ctx.shape = features.shape
        roi_count, _, output_size, _ = bins.shape
        block_count = -(-channels // BLOCK_SIZE)
        pooled = _allocate_array((roi_count, channels, output_size, output_size), np.float32)
        argmax_rows = roi_count if ctx.needs_input_grad[0] else 0
        index_dtype = np.uint16 if height * width < 2**16 else np.uint32
        argmax = _allocate_array(
            (block_count, argmax_rows, output_size * output_size, BLOCK_SIZE), index_dtype
        )
        arrays = (
            _to_numpy(features),
            _to_numpy(image_indices),
            _to_numpy(bins),
            pooled.reshape(roi_count, channels, output_size * output_size),
        )
        parallel_for(_max_forward, batch_size * block_count, *arrays, argmax)
        ctx.save_for_backward(image_indices, torch.from_numpy(argmax))
        return torch.from_numpy(pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        image_indices, argmax = map(_to_numpy, ctx.saved_tensors)
        grad_input = torch.empty(ctx.shape, dtype=torch.float32)
        arrays = _to_numpy(grad_output.flatten(2)), image_indices, argmax, grad_input.flatten(2).numpy()
        parallel_for(_max_backward, len(grad_input) * len(argmax), *arrays)
        return grad_input, None, None


class AveragePool(torch.autograd.Function):
    """Average-pools `features` (B, H, W, C) to (B, R, s, s, C).

    The bins are given by `edges` (B, R, 2, s + 1) and `inverse_widths` (B, R, 2, s).
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, edges: Tensor, inverse_widths: Tensor) -> Tensor:
        batch_size, height, width, channels = ctx.shape = features.shape
        _, box_count, _, output_size = inverse_widths.shape
        limits = torch.tensor([[width], [height]])
        edges = edges.nan_to_num().clamp(min=0).minimum(limits)
        cells = edges.long().minimum(limits - 1)
        ctx.bin_geometry = (
            _to_numpy(cells),
            _to_numpy((edges - cells).double()),
            _to_numpy(inverse_widths.double()),
        )
        ctx.task_count = batch_size * -(-channels // BLOCK_SIZE)
        pooled = _allocate_array((batch_size, box_count, output_size, output_size, channels), np.float32)
        parallel_for(_average_forward, ctx.task_count, _to_numpy(features), *ctx.bin_geometry, pooled)
        return torch.from_numpy(pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        grad_input = np.empty(ctx.shape, np.float32)
        parallel_for(_average_backward, ctx.task_count, _to_numpy(grad_output), *ctx.bin_geometry, grad_input)
        return torch.from_numpy(grad_input), None, None


def _allocate_array(shape: tuple[int, ...], dtype: type) -> NDArray:
    """Returns an uninitialized array for `torch.from_numpy`. Its buffer is reused after garbage collection.

    The page faults of a new allocation can cost more than the pooling that fills it.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    buffer = _free_buffers.pop(dtype, None)
    if buffer is None or not byte_count <= len(buffer) < 2 * byte_count:
        buffer = np.empty(byte_count, np.uint8)
    array: NDArray = np.ndarray(shape, dtype, buffer)
    weakref.finalize(array, _free_buffers.__setitem__, dtype, buffer)
    return array


def _to_numpy(tensor: Tensor) -> NDArray:
    return tensor.detach().contiguous().numpy()


@compile_kernel
def _decode_task(task_index: int, channels: int) -> tuple[int, int, int]:
    """Returns the image index, first channel and channel count of a task."""
    image_index, block = divmod(task_index, -(-channels // BLOCK_SIZE))
    return image_index, block * BLOCK_SIZE, min(BLOCK_SIZE, channels - block * BLOCK_SIZE)


@compile_kernel
def _max_forward(
    start: int,
    stop: int,
    features: NDArray,
    image_indices: NDArray,
    bins: NDArray,
    pooled: NDArray,
    argmax: NDArray,
) -> None:
    _, channels, height, width = features.shape
    output_size, cell_count = bins.shape[2], height * width
    values = np.zeros((cell_count, BLOCK_SIZE), np.float32)
    cells = np.empty(cell_count, np.uint32)
    # Cell indices are bit-cast to float lanes. They are only selected, never used in arithmetic.
    cell_bits, sentinel_bits = cells.view(np.float32), np.full(1, cell_count, np.uint32).view(np.float32)[0]
    max_values = np.empty((output_size * output_size, BLOCK_SIZE), np.float32)
    argmax_bits = np.empty_like(max_values)
    argmax_cells = argmax_bits.view(np.uint32)
    for task_index in range(start, stop):
        image_index, first_channel, channel_count = _decode_task(task_index, channels)
        for y in range(height):
            for c in range(channel_count):
                for x in range(width):
                    values[y * width + x, c] = features[image_index, first_channel + c, y, x]
        for roi in np.flatnonzero(image_indices == image_index):
            for i in range(output_size):
                for j in range(output_size):
                    bin_index, bin_area = i * output_size + j, 0
                    for y in range(bins[roi, 1, i, 0], bins[roi, 1, i, 1]):
                        for x in range(bins[roi, 0, j, 0], bins[roi, 0, j, 1]):
                            cells[bin_area] = y * width + x
                            bin_area += 1
                    # Four accumulators hide the latency of `maximum`, and still fit in the registers.
                    for c in range(0, channel_count, 4 * LANES):
                        p = q = r = s = broadcast(FLOAT32_MIN if bin_area else 0), broadcast(sentinel_bits)
                        for n in range(bin_area):
                            offset, bits = cells[n] * BLOCK_SIZE + c, cell_bits[n]
                            p = _update_argmax(p, load(values, offset), bits)
                            q = _update_argmax(q, load(values, offset + LANES), bits)
                            r = _update_argmax(r, load(values, offset + 2 * LANES), bits)
                            s = _update_argmax(s, load(values, offset + 3 * LANES), bits)
                        for n, (max_value, max_bits) in enumerate((p, q, r, s)):
                            store(max_values, bin_index * BLOCK_SIZE + c + n * LANES, max_value)
                            store(argmax_bits, bin_index * BLOCK_SIZE + c + n * LANES, max_bits)
            target = pooled[roi, first_channel:]
            for c in range(channel_count):
                for bin_index in range(output_size * output_size):
                    target[c, bin_index] = max_values[bin_index, c]
            if argmax.size:
                roi_argmax = argmax[first_channel // BLOCK_SIZE, roi]
                for bin_index in range(output_size * output_size):
                    for c in range(channel_count):
                        roi_argmax[bin_index, c] = argmax_cells[bin_index, c]


@compile_kernel
def _update_argmax(current: tuple[Any, Any], value: Any, bits: float) -> tuple[Any, Any]:
    """Returns the running (maximum, index bits). A tie keeps the earlier cell, as in torchvision."""
    max_value, max_bits = current
    return maximum(value, max_value), select_greater(value, max_value, bits, max_bits)


@compile_kernel
def _max_backward(
    start: int, stop: int, grad_output: NDArray, image_indices: NDArray, argmax: NDArray, grad_input: NDArray
) -> None:
    _, channels, cell_count = grad_input.shape
    # Empty bins index the extra sentinel cell.
    sums = np.empty((BLOCK_SIZE, cell_count + 1), np.float32)
    for task_index in range(start, stop):
        image_index, first_channel, channel_count = _decode_task(task_index, channels)
        sums[:] = 0
        for roi in np.flatnonzero(image_indices == image_index):
            source, roi_argmax = grad_output[roi, first_channel:], argmax[first_channel // BLOCK_SIZE, roi]
            for c in range(channel_count):
                for bin_index in range(grad_output.shape[2]):
                    sums[c, roi_argmax[bin_index, c]] += source[c, bin_index]
        for c in range(channel_count):
            for cell in range(cell_count):
                grad_input[image_index, first_channel + c, cell] = sums[c, cell]


@compile_kernel
def _average_forward(
    start: int,
    stop: int,
    features: NDArray,
    cells: NDArray,
    fractions: NDArray,
    inverse_widths: NDArray,
    pooled: NDArray,
) -> None:
    """Each bin edge is at `cells + fractions`. Sums are float64 to avoid catastrophic cancellation."""
    _, height, width, channels = features.shape
    output_size = pooled.shape[2]
    integral = np.zeros((height + 1, width + 1, min(BLOCK_SIZE, channels)))
    corners = np.empty((output_size + 1, output_size + 1, BLOCK_SIZE))
    row_sums = np.empty(BLOCK_SIZE)
    for task_index in range(start, stop):
        image_index, first_channel, channel_count = _decode_task(task_index, channels)
        # An unsigned index skips numba's wraparound check, which would prevent vectorization.
        offset = np.uint64(first_channel)
        for y in range(height):
            row_sums[:] = 0
            above, below = integral[y, 1:], integral[y + 1, 1:]
            for x in range(width):
                for c in range(channel_count):
                    row_sums[c] += features[image_index, y, x, offset + np.uint64(c)]
                    below[x, c] = above[x, c] + row_sums[c]
        for box in range(pooled.shape[1]):
            for i in range(output_size + 1):
                y, v = cells[image_index, box, 1, i], fractions[image_index, box, 1, i]
                for j in range(output_size + 1):
                    x, u = cells[image_index, box, 0, j], fractions[image_index, box, 0, j]
                    for c in range(channel_count):
                        upper = (1 - u) * integral[y, x, c] + u * integral[y, x + 1, c]
                        lower = (1 - u) * integral[y + 1, x, c] + u * integral[y + 1, x + 1, c]
                        corners[i, j, c] = (1 - v) * upper + v * lower
            for i in range(output_size):
                for j in range(output_size):
                    scale = inverse_widths[image_index, box, 1, i] * inverse_widths[image_index, box, 0, j]
                    for c in range(channel_count):
                        upper = corners[i, j + 1, c] - corners[i, j, c]
                        lower = corners[i + 1, j + 1, c] - corners[i + 1, j, c]
                        pooled[image_index, box, i, j, offset + np.uint64(c)] = (lower - upper) * scale


@compile_kernel
def _average_backward(
    start: int,
    stop: int,
    grad_output: NDArray,
    cells: NDArray,
    fractions: NDArray,
    inverse_widths: NDArray,
    grad_input: NDArray,
) -> None:
    """Applies the transposed steps of `_average_forward` in reverse order."""
    _, height, width, channels = grad_input.shape
    output_size = grad_output.shape[2]
    integral = np.empty((height + 1, width + 1, min(BLOCK_SIZE, channels)))
    scaled = np.zeros((output_size + 2, output_size + 2, BLOCK_SIZE))  # The border stays zero.
    corner, row_sums = np.empty(BLOCK_SIZE), np.empty(BLOCK_SIZE)
    column_sums = np.empty((width, BLOCK_SIZE))
    for task_index in range(start, stop):
        image_index, first_channel, channel_count = _decode_task(task_index, channels)
        offset = np.uint64(first_channel)
        integral[:] = 0
        for box in range(grad_output.shape[1]):
            for i in range(output_size):
                for j in range(output_size):
                    scale = inverse_widths[image_index, box, 1, i] * inverse_widths[image_index, box, 0, j]
                    for c in range(channel_count):
                        scaled[i + 1, j + 1, c] = (
                            grad_output[image_index, box, i, j, offset + np.uint64(c)] * scale
                        )
            for i in range(output_size + 1):
                y, v = cells[image_index, box, 1, i], fractions[image_index, box, 1, i]
                for j in range(output_size + 1):
                    x, u = cells[image_index, box, 0, j], fractions[image_index, box, 0, j]
                    for c in range(channel_count):
                        upper = scaled[i, j + 1, c] - scaled[i, j, c]
                        corner[c] = scaled[i + 1, j + 1, c] - scaled[i + 1, j, c] - upper
                    for row, row_weight in ((y, 1 - v), (y + 1, v)):
                        for c in range(channel_count):
                            integral[row, x, c] += row_weight * (1 - u) * corner[c]
                            integral[row, x + 1, c] += row_weight * u * corner[c]
        column_sums[:] = 0
        for y in range(height - 1, -1, -1):
            row_sums[:] = 0
            for x in range(width - 1, -1, -1):
                for c in range(channel_count):
                    row_sums[c] += integral[y + 1, x + 1, c]
                    column_sums[x, c] += row_sums[c]
                    grad_input[image_index, y, x, offset + np.uint64(c)] = column_sums[x, c]
