"""Matrix multiplication in int16, with about the accuracy of float16.

One instruction multiplies twice as many int16 as float32 values, but only two of a core's four vector units
can multiply. Winograd's inner product (1968) replaces half of the multiplications with additions, which run
on all four:

    a·u + b·v = (a + v)·(b + u) - a·b - u·v

Here a and b are elements of one vector, and u and v of the other. The last two terms, the *correction*, are
precomputed once per vector. Intermediate sums may wrap around, and the result is still exact.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from micl.backbones.integer.int16_simd import (
    LANES,
    add_int16,
    add_int32,
    broadcast,
    load,
    load_broadcast,
    multiply_add_pairs,
    pack_int16,
    subtract_int32_to_float,
)
from micl.ops.jit import compile_kernel
from micl.ops.simd import Vector, maximum, prefetch, sqrt, store

PANEL_WIDTH = 2 * LANES
"""The number of vectors in a panel. They are interleaved, one per lane."""
TILE_ROWS = LANES // 2
"""The number of left vectors per register tile. Their accumulators occupy half of the vector registers."""
MAX_ELEMENT = 2**14 - 1
"""The maximum magnitude of a quantized element, so that the sum of two fits int16."""
MAX_NORM = 46_000
"""The maximum L2 norm of a quantized vector, so that the dot product of two fits int32."""
_STEP_WORDS = 2 * PANEL_WIDTH
"""The number of 32-bit words that hold four elements of every vector in a panel."""
Vectors = tuple[Vector, ...]


class Panels(NamedTuple):
    """Vectors of equal depth, a multiple of 8, each quantized with its own scale."""

    words: NDArray
    """(panels, depth / 2, PANEL_WIDTH) pairs of int16."""
    scales: NDArray
    """(panels, PANEL_WIDTH) float32."""
    correction: NDArray
    """(panels, PANEL_WIDTH) int32."""


@compile_kernel
def allocate_aligned(panel_count: int, depth: int) -> NDArray:
    """Returns an uninitialized float32 array (panel_count, depth, PANEL_WIDTH), aligned to the vector size.

    With numba's default alignment, a vector could span two cache lines.
    """
    buffer = np.empty(panel_count * depth * PANEL_WIDTH + LANES, np.float32)
    start = -np.int64(buffer.ctypes.data) // buffer.itemsize % LANES
    return buffer[start : start + buffer.size - LANES].reshape(panel_count, depth, PANEL_WIDTH)


@compile_kernel
def allocate_panels(panel_count: int, depth: int) -> Panels:
    words, metadata = allocate_aligned(panel_count, depth // 2), allocate_aligned(np.int64(2), panel_count)
    return Panels(words, metadata[0], metadata[1])


@compile_kernel
def quantize_panel(values: NDArray, panels: Panels, index: int) -> None:
    """Quantizes the first `depth` rows of `values` (at least depth, PANEL_WIDTH) into panel `index`."""
    words, scales, corrections = panels
    step_count = words.shape[1] // 2
    for lane in range(0, PANEL_WIDTH, LANES):
        max_square = squared_norm = broadcast(1e-30)
        for step in range(step_count):
            a, b, c, d = _load_four(values, 4 * step * PANEL_WIDTH + lane, PANEL_WIDTH)
            first, second = a * a + b * b, c * c + d * d
            max_square = maximum(max_square, maximum(first, second))
            squared_norm = squared_norm + (first + second)
        scale = maximum(sqrt(max_square) / MAX_ELEMENT, sqrt(squared_norm) / MAX_NORM)
        inverse_scale, correction = 1 / scale, broadcast(0)
        for step in range(step_count):
            a, b, c, d = _load_four(values, 4 * step * PANEL_WIDTH + lane, PANEL_WIDTH)
            first = pack_int16(a * inverse_scale, b * inverse_scale)
            second = pack_int16(c * inverse_scale, d * inverse_scale)
            offset = (index * step_count + step) * _STEP_WORDS + lane
            store(words, offset, first)
            store(words, offset + PANEL_WIDTH, second)
            correction = add_int32(correction, multiply_add_pairs(first, second))
        store(scales, index * PANEL_WIDTH + lane, scale)
        store(corrections, index * PANEL_WIDTH + lane, correction)


@compile_kernel
def multiply_panels(left: Panels, bias: NDArray, right: Panels, out: NDArray) -> None:
    """Writes the dot product of every `left` and `right` vector, plus the left vector's `bias`, to `out`.

    `out` is (right panels, left vectors, PANEL_WIDTH).
    """
    rows, columns, panel_size = left.words, right.words, left.words.shape[1] * PANEL_WIDTH
    prefetch_stride = 4 * TILE_ROWS // len(out)
    for left_panel in range(len(rows)):
        prefetch_offset = (left_panel + 1) * panel_size
        for right_panel in range(len(out)):
            for row in range(0, PANEL_WIDTH, TILE_ROWS):
                zeros = broadcast(0), broadcast(0)
                upper = lower = zeros, zeros, zeros, zeros
                for iteration in range(panel_size // (2 * _STEP_WORDS)):
                    # The weights exceed the cache, so the next panel is prefetched during this one.
                    prefetch(rows, prefetch_offset)
                    prefetch_offset += prefetch_stride
                    for half in range(2):
                        step = (2 * iteration + half) * _STEP_WORDS
                        offset = left_panel * panel_size + step + row
                        right_vectors = _load_four(columns, right_panel * panel_size + step, LANES)
                        upper = _accumulate_four_rows(upper, rows, offset, right_vectors)
                        if TILE_ROWS == 8:
                            lower = _accumulate_four_rows(lower, rows, offset + 4, right_vectors)
                sums = upper + lower
                for half in range(2):
                    lane = right_panel * PANEL_WIDTH + half * LANES
                    correction, scales = load(right.correction, lane), load(right.scales, lane)
                    for tile_row in range(TILE_ROWS):
                        output_row = left_panel * PANEL_WIDTH + row + tile_row
                        total_correction = add_int32(load_broadcast(left.correction, output_row), correction)
                        dot_product = subtract_int32_to_float(sums[tile_row][half], total_correction)
                        left_scale = load_broadcast(left.scales, output_row)
                        value = dot_product * left_scale * scales + load_broadcast(bias, output_row)
                        row_offset = (right_panel * out.shape[1] + output_row) * PANEL_WIDTH
                        store(out, row_offset + half * LANES, value)


@compile_kernel
def _load_four(array: NDArray, offset: int, stride: int) -> Vectors:
    return (
        load(array, offset),
        load(array, offset + stride),
        load(array, offset + 2 * stride),
        load(array, offset + 3 * stride),
    )


@compile_kernel
def _accumulate_four_rows(
    sums: tuple[Vectors, ...], rows: NDArray, offset: int, right_vectors: Vectors
) -> tuple[Vectors, ...]:
    return (
        _accumulate_row(sums[0], rows, offset, right_vectors),
        _accumulate_row(sums[1], rows, offset + 1, right_vectors),
        _accumulate_row(sums[2], rows, offset + 2, right_vectors),
        _accumulate_row(sums[3], rows, offset + 3, right_vectors),
    )


@compile_kernel
def _accumulate_row(sums: Vectors, rows: NDArray, offset: int, right_vectors: Vectors) -> Vectors:
    a, b = load_broadcast(rows, offset), load_broadcast(rows, offset + PANEL_WIDTH)
    u0, u1, v0, v1 = right_vectors
    return (
        add_int32(sums[0], multiply_add_pairs(add_int16(a, v0), add_int16(b, u0))),
        add_int32(sums[1], multiply_add_pairs(add_int16(a, v1), add_int16(b, u1))),
    )
