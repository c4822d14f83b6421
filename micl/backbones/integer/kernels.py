"""The three kernels of a transformer block. Tokens are (panels, channels, PANEL_WIDTH), one per lane.

Results do not depend on how panels or heads are partitioned among threads.

numba's cache is not invalidated by edits to `matmul` or `int16_simd`: delete `__pycache__`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from micl.backbones.integer.int16_simd import LANES, broadcast, load, load_broadcast
from micl.backbones.integer.matmul import (
    PANEL_WIDTH,
    Panels,
    allocate_aligned,
    allocate_panels,
    multiply_panels,
    quantize_panel,
)
from micl.ops.jit import compile_kernel
from micl.ops.simd import Vector, exp, maximum, minimum, sqrt, store

PANELS_PER_GROUP = 2
"""The number of token panels that are multiplied in one pass over a layer's weights."""


class Norm(NamedTuple):
    weight: NDArray
    bias: NDArray
    epsilon: float


class Linear(NamedTuple):
    weight: Panels
    bias: NDArray


@compile_kernel
def project_qkv(
    start_panel: int, stop_panel: int, x: NDArray, norm: Norm, linear: Linear, qkv: NDArray
) -> None:
    """Writes the queries, keys and values of a range of panels of `x` to `qkv`."""
    for start in range(start_panel, stop_panel, PANELS_PER_GROUP):
        stop = min(start + PANELS_PER_GROUP, stop_panel)
        _apply_linear(linear, _apply_layer_norm(x[start:stop], norm), qkv[start:stop])


@compile_kernel
def compute_attention(
    start_head: int, stop_head: int, qkv: NDArray, head_dim: int, mask: NDArray, out: NDArray
) -> None:
    """Writes the attention output of a range of heads to `out`. `mask` is added to each key's scores."""
    panel_count, channels, _ = out.shape
    keys, values = allocate_panels(panel_count, head_dim), allocate_panels(head_dim // PANEL_WIDTH, len(mask))
    queries, weights = allocate_panels(np.int64(1), head_dim), allocate_panels(np.int64(1), len(mask))
    scores, zero_bias = allocate_aligned(np.int64(1), len(mask)), np.zeros(head_dim, np.float32)
    for start in range(start_head * head_dim, stop_head * head_dim, head_dim):
        for panel in range(panel_count):
            quantize_panel(qkv[panel, channels + start :], keys, panel)
        # The product with the values reduces over tokens, so they are transposed to one channel per lane.
        for value_panel in range(head_dim // PANEL_WIDTH):
            for panel in range(panel_count):
                tile = qkv[panel, 2 * channels + start + value_panel * PANEL_WIDTH :]
                for token in range(PANEL_WIDTH):
                    for channel in range(PANEL_WIDTH):
                        scores[0, panel * PANEL_WIDTH + token, channel] = tile[channel, token]
            quantize_panel(scores[0], values, value_panel)
        for panel in range(panel_count):
            quantize_panel(qkv[panel, start:], queries, np.int64(0))
            multiply_panels(keys, mask, queries, scores)
            denominators = _exponentiate(scores)
            quantize_panel(scores[0], weights, np.int64(0))
            for half in range(2):
                store(weights.scales, half * LANES, load(weights.scales, half * LANES) / denominators[half])
            head_output = out[panel, start : start + head_dim].reshape(1, head_dim, PANEL_WIDTH)
            multiply_panels(values, zero_bias, weights, head_output)


@compile_kernel
def add_residual_branches(
    start_panel: int,
    stop_panel: int,
    x: NDArray,
    attended: NDArray,
    proj: Linear,
    norm: Norm,
    fc1: Linear,
    fc2: Linear,
) -> None:
    """Adds the attention branch and then the MLP branch to a range of panels of `x`, in place."""
    hidden = allocate_aligned(np.int64(PANELS_PER_GROUP), len(fc1.bias))
    branch = allocate_aligned(np.int64(PANELS_PER_GROUP), x.shape[1])
    for start in range(start_panel, stop_panel, PANELS_PER_GROUP):
        stop = min(start + PANELS_PER_GROUP, stop_panel)
        tokens, group_hidden, group_branch = x[start:stop], hidden[: stop - start], branch[: stop - start]
        _apply_linear(proj, attended[start:stop], group_branch)
        _add_in_place(tokens, group_branch)
        _apply_linear(fc1, _apply_layer_norm(tokens, norm), group_hidden)
        apply_gelu(group_hidden)
        _apply_linear(fc2, group_hidden, group_branch)
        _add_in_place(tokens, group_branch)


@compile_kernel
def apply_gelu(values: NDArray) -> None:
    """Applies GELU in place, within 3e-5, using a polynomial fit to the log odds of the normal CDF."""
    for offset in range(0, values.size, LANES):
        x = load(values, offset)
        clamped = minimum(maximum(x, -6), 6)
        square = clamped * clamped
        negative_log_odds = clamped * ((square * 0.00070304663 - 0.074011378) * square - 1.5950157)
        store(values, offset, x / (1 + exp(negative_log_odds)))


@compile_kernel
def _apply_linear(linear: Linear, tokens: NDArray, out: NDArray) -> None:
    quantized = allocate_panels(len(tokens), tokens.shape[1])
    for panel in range(len(tokens)):
        quantize_panel(tokens[panel], quantized, panel)
    multiply_panels(linear.weight, linear.bias, quantized, out)


@compile_kernel
def _add_in_place(tokens: NDArray, branch: NDArray) -> None:
    for offset in range(0, tokens.size, LANES):
        store(tokens, offset, load(tokens, offset) + load(branch, offset))


@compile_kernel
def _apply_layer_norm(tokens: NDArray, norm: Norm) -> NDArray:
    panel_count, channels, _ = tokens.shape
    normalized = allocate_aligned(panel_count, channels)
    for panel in range(panel_count):
        for lane in range(0, PANEL_WIDTH, LANES):
            base, total, squared_sum = panel * channels * PANEL_WIDTH + lane, broadcast(0), broadcast(0)
            for channel in range(channels):
                total = total + load(tokens, base + channel * PANEL_WIDTH)
            mean = total / channels
            for channel in range(channels):
                centered = load(tokens, base + channel * PANEL_WIDTH) - mean
                squared_sum = squared_sum + centered * centered
            inverse_std = 1 / sqrt(squared_sum / channels + norm.epsilon)
            for channel in range(channels):
                offset = base + channel * PANEL_WIDTH
                standardized = (load(tokens, offset) - mean) * inverse_std
                scaled = standardized * load_broadcast(norm.weight, channel)
                store(normalized, offset, scaled + load_broadcast(norm.bias, channel))
    return normalized


@compile_kernel
def _exponentiate(scores: NDArray) -> tuple[Vector, Vector]:
    """Replaces `scores` with the numerators of each lane's softmax, and returns the denominators."""
    max0, max1 = load(scores, 0), load(scores, LANES)
    for offset in range(0, scores.size, PANEL_WIDTH):
        max0, max1 = maximum(max0, load(scores, offset)), maximum(max1, load(scores, offset + LANES))
    total0 = total1 = broadcast(0)
    for offset in range(0, scores.size, PANEL_WIDTH):
        exp0 = exp(maximum(load(scores, offset) - max0, -30))
        exp1 = exp(maximum(load(scores, offset + LANES) - max1, -30))
        store(scores, offset, exp0)
        store(scores, offset + LANES, exp1)
        total0, total1 = total0 + exp0, total1 + exp1
    return total0, total1
