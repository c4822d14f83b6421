"""Hierarchical grouping: Algorithm 1 of Uijlings et al. (2013)."""

from typing import NamedTuple

import numpy as np

from micl.ops.jit import compile_kernel
from micl.proposals.regions import Regions

FIXED_POINT_ONE = 2**15 - 1
"""Histograms are compared as int16: twice as many bins fit a SIMD register, and sums are exact."""


class Strategy(NamedTuple):
    """The weights of Eq. 6. Those of color and texture are at most 1.

    The size and fill terms enter through the square root of their sum. As published, they vanish for small
    regions, which then merge by appearance alone.
    """

    color: float
    texture: float
    size: float
    fill: float


def build_hierarchy(regions: Regions, pairs: np.ndarray, strategy: Strategy) -> np.ndarray:
    """Returns the (2R - 1, 4) int32 boxes of the R regions and then of each merge. The last is the image."""
    weighted = [(strategy.color, regions.color), (strategy.texture, regions.texture)]
    scaled = [np.float32(weight * FIXED_POINT_ONE) * histograms for weight, histograms in weighted if weight]
    histograms = np.hstack([np.empty((len(regions.sizes), 0), np.float32), *scaled])
    sizes, boxes = regions.sizes.copy(), regions.boxes.copy()
    return _merge_regions(sizes, boxes, histograms, pairs, float(strategy.size), float(strategy.fill))


@compile_kernel
def _merge_regions(
    sizes: np.ndarray,
    boxes: np.ndarray,
    histograms: np.ndarray,
    pairs: np.ndarray,
    size_weight: float,
    fill_weight: float,
) -> np.ndarray:
    region_count, bin_count = histograms.shape
    image_area = sizes.sum()
    quantized = np.empty((region_count, bin_count), np.int16)

    def quantize_histogram(a: np.uint32) -> None:
        for i in range(bin_count):
            quantized[a, i] = np.int32(histograms[a, i] + np.float32(0.5))

    def compute_similarity(a: np.uint32, b: np.uint32) -> float:
        """Eq. 6, without the constant terms of Eq. 4 and 5."""
        intersection = np.int32(0)
        for i in range(bin_count):
            intersection = np.int32(intersection + min(quantized[a, i], quantized[b, i]))
        width = max(boxes[a, 2], boxes[b, 2]) - min(boxes[a, 0], boxes[b, 0])
        height = max(boxes[a, 3], boxes[b, 3]) - min(boxes[a, 1], boxes[b, 1])
        merged_size = sizes[a] + sizes[b]
        return intersection / FIXED_POINT_ONE - np.sqrt(
            (size_weight * merged_size + fill_weight * (width * height - merged_size)) / image_area
        )

    for region in range(region_count):
        quantize_histogram(np.uint32(region))
    pair_count = len(pairs)
    firsts, seconds = pairs[:, 0].astype(np.uint32), pairs[:, 1].astype(np.uint32)
    scores = np.empty(pair_count, np.float32)
    for index in range(pair_count):
        scores[index] = compute_similarity(firsts[index], seconds[index])

    node_boxes = np.empty((2 * region_count - 1, 4), np.int32)
    node_boxes[:region_count] = boxes
    visited_step = np.zeros(region_count, np.int64)
    # A region has few neighbors on average, so a linear scan is as fast as a heap, in constant memory.
    best = np.uint32(np.argmax(scores) if pair_count else 0)
    for step in range(region_count, 2 * region_count - 1):
        a, b = firsts[best], seconds[best]
        fraction = sizes[b] / (sizes[a] + sizes[b])
        for i in range(bin_count):
            histograms[a, i] += fraction * (histograms[b, i] - histograms[a, i])
        quantize_histogram(a)
        sizes[a] += sizes[b]
        for i in range(2):
            node_boxes[step, i] = boxes[a, i] = min(boxes[a, i], boxes[b, i])
            node_boxes[step, i + 2] = boxes[a, i + 2] = max(boxes[a, i + 2], boxes[b, i + 2])

        visited_step[a] = visited_step[b] = step
        best_score = np.float32(-np.inf)
        pair = np.uint32(0)
        while pair < pair_count:
            first, second = firsts[pair], seconds[pair]
            if (first == a) | (first == b) | (second == a) | (second == b):
                other = second if (first == a) | (first == b) else first
                if visited_step[other] == step:
                    pair_count -= 1
                    firsts[pair], seconds[pair], scores[pair] = (
                        firsts[pair_count],
                        seconds[pair_count],
                        scores[pair_count],
                    )
                    continue
                visited_step[other] = step
                firsts[pair], seconds[pair], scores[pair] = a, other, compute_similarity(a, other)
            if scores[pair] > best_score:
                best, best_score = pair, scores[pair]
            pair = np.uint32(pair + 1)
    return node_boxes
