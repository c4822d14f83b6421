"""Region descriptors for Selective Search: size, box, and color and texture histograms."""

from typing import NamedTuple

import numpy as np

from micl.ops.jit import compile_kernel
from micl.proposals.segmentation import Segments

COLOR_BINS = 25
TEXTURE_BINS = 20
"""A signed derivative covers two of the paper's eight directions, which have ten bins each."""
DIRECTIONS = 4
_GRADIENTS = np.arange(-255, 256)
GRADIENT_BINS = (TEXTURE_BINS / 2 * (1 + _GRADIENTS / (abs(_GRADIENTS) + 8))).astype(np.uint8)
"""Bins widen with the gradient magnitude, because most gradients are small."""
SAMPLE_STRIDE = 4
"""Histograms sample every fourth pixel of a region."""


class Regions(NamedTuple):
    sizes: np.ndarray
    """(R,) float32, in pixels."""
    boxes: np.ndarray
    """(R, 4) int32 xyxy."""
    color: np.ndarray
    """(R, bins) float32, each row summing to 1."""
    texture: np.ndarray


def describe_regions(segments: Segments, planes: np.ndarray) -> Regions:
    """Computes the descriptors of `segments` from the (C, H, W) uint8 image `planes`."""
    sizes, boxes, samples = _measure_regions(segments.labels, segments.segment_count)
    color = np.zeros((segments.segment_count, len(planes), COLOR_BINS), np.int32)
    texture = np.zeros((segments.segment_count, len(planes), DIRECTIONS, TEXTURE_BINS), np.int32)
    _accumulate_histograms(samples, segments.labels, planes, GRADIENT_BINS, color, texture)
    return Regions(sizes, boxes, _normalize_histograms(color), _normalize_histograms(texture))


def _normalize_histograms(counts: np.ndarray) -> np.ndarray:
    rows = counts.reshape(len(counts), -1).astype(np.float32)
    return rows / rows.sum(1, keepdims=True)


@compile_kernel
def _measure_regions(labels: np.ndarray, segment_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns sizes, boxes and the (y, x) of the sampled pixels, in one pass over runs of equal labels."""
    height, width = labels.shape
    sizes = np.zeros(segment_count, np.int32)
    boxes = np.zeros((segment_count, 4), np.int32)
    for label in range(segment_count):
        boxes[label, 0], boxes[label, 1] = width, height
    samples = np.empty((labels.size // SAMPLE_STRIDE + segment_count, 2), np.uint32)
    sample_count = 0
    for y in range(height):
        start = 0
        for end in range(1, width + 1):
            label = labels[y, end - 1]
            if end == width or labels[y, end] != label:
                for x in range(start + -sizes[label] % SAMPLE_STRIDE, end, SAMPLE_STRIDE):
                    samples[sample_count, 0], samples[sample_count, 1] = y, x
                    sample_count += 1
                sizes[label] += end - start
                boxes[label, 0], boxes[label, 1] = min(boxes[label, 0], start), min(boxes[label, 1], y)
                boxes[label, 2], boxes[label, 3] = max(boxes[label, 2], end), y + 1
                start = end
    return sizes.astype(np.float32), boxes, samples[:sample_count]


@compile_kernel
def _accumulate_histograms(
    samples: np.ndarray,
    labels: np.ndarray,
    planes: np.ndarray,
    gradient_bins: np.ndarray,
    color: np.ndarray,
    texture: np.ndarray,
) -> None:
    height, width = labels.shape
    for sample in range(len(samples)):
        y, x = samples[sample, 0], samples[sample, 1]
        # Unsigned indices avoid numba's negative-index check.
        up, down = np.uint32(max(y - 1, 0)), np.uint32(min(y + 1, height - 1))
        left, right = np.uint32(max(x - 1, 0)), np.uint32(min(x + 1, width - 1))
        label = labels[y, x]
        for c in range(len(planes)):
            color[label, c, np.uint32(planes[c, y, x] * COLOR_BINS // 256)] += 1
            horizontal = np.uint32(255 + planes[c, y, right] - planes[c, y, left])
            diagonal = np.uint32(255 + planes[c, down, right] - planes[c, up, left])
            vertical = np.uint32(255 + planes[c, down, x] - planes[c, up, x])
            antidiagonal = np.uint32(255 + planes[c, down, left] - planes[c, up, right])
            texture[label, c, 0, gradient_bins[horizontal]] += 1
            texture[label, c, 1, gradient_bins[diagonal]] += 1
            texture[label, c, 2, gradient_bins[vertical]] += 1
            texture[label, c, 3, gradient_bins[antidiagonal]] += 1
