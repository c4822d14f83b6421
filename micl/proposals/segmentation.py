"""Graph segmentation (Felzenszwalb and Huttenlocher, 2004) on the 4-connected pixel grid."""

from typing import NamedTuple

import numpy as np

from micl.ops.jit import compile_kernel

STEPS_PER_LEVEL = 8
"""Weights are rounded to this many steps per gray level, so that a counting sort can order them."""
MAX_WEIGHT = 442 * STEPS_PER_LEVEL
"""Exceeds every weight: black and white are 255 * sqrt(3) apart."""


class Segments(NamedTuple):
    labels: np.ndarray
    """(H, W) uint32, numbered from 0 in row-major order."""
    segment_count: int
    pairs: np.ndarray
    """(P, 2): the adjacent segments, each pair once, in ascending order."""


def segment_image(planes: np.ndarray, scale: int, min_size: int) -> Segments:
    """Segments a (C, H, W) uint8 image with at most three channels.

    `scale` is the paper's k. Segments under `min_size` pixels join a neighbor.
    """
    height, width = planes.shape[1:]
    labels, segment_count, borders = _merge_segments(
        *_sort_edges(_compute_edge_weights(planes)), height, width, scale, min_size
    )
    borders.sort()
    keys = borders[np.diff(borders, prepend=-1) > 0]
    return Segments(labels.reshape(height, width), segment_count, np.stack(np.divmod(keys, segment_count), 1))


@compile_kernel
def _compute_edge_weights(planes: np.ndarray) -> np.ndarray:
    """Returns (H, W, 2) uint16 weights. Edges that would leave the image get MAX_WEIGHT."""
    channels, height, width = planes.shape
    weights = np.empty((height, width, 2), np.uint16)
    horizontal, vertical = np.empty(width, np.float32), np.empty(width, np.float32)
    for y in range(height):
        horizontal[:], vertical[:] = 0, 0
        for c in range(channels):
            row, below = planes[c, y], planes[c, min(y + 1, height - 1)]
            for x in range(width - 1):
                horizontal[x] += (np.float32(row[x]) - np.float32(row[x + 1])) ** 2
            for x in range(width):
                vertical[x] += (np.float32(row[x]) - np.float32(below[x])) ** 2
        for x in range(width):
            weights[y, x, 0] = np.int32(
                np.sqrt(horizontal[x]) * np.float32(STEPS_PER_LEVEL) + np.float32(0.5)
            )
            weights[y, x, 1] = np.int32(np.sqrt(vertical[x]) * np.float32(STEPS_PER_LEVEL) + np.float32(0.5))
    weights[:, -1, 0] = MAX_WEIGHT
    weights[-1, :, 1] = MAX_WEIGHT
    return weights


@compile_kernel
def _sort_edges(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges by ascending weight, and the end offset of each weight.

    Edge 2p joins pixel p to its right neighbor, and edge 2p + 1 to the pixel below.
    """
    flat = weights.ravel()
    counts = np.zeros(MAX_WEIGHT + 1, np.uint32)
    for edge in range(len(flat)):
        counts[flat[edge]] += 1
    cursors = (np.cumsum(counts) - counts).astype(np.uint32)
    edges = np.empty(len(flat), np.uint32)
    for edge in range(len(flat)):
        edges[cursors[flat[edge]]] = edge
        cursors[flat[edge]] += 1
    return edges[: cursors[MAX_WEIGHT - 1]], cursors[:MAX_WEIGHT]


@compile_kernel
def _find_root(parents: np.ndarray, node: np.uint32) -> np.uint32:
    # Two steps reach most roots, and taking both unconditionally avoids branch mispredictions.
    root = parents[parents[node]]
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    parents[node] = root
    return root


@compile_kernel
def _find_edge_roots(parents: np.ndarray, edge: np.uint32, width: int) -> tuple[np.uint32, np.uint32]:
    pixel = np.uint32(edge >> 1)
    return _find_root(parents, pixel), _find_root(parents, np.uint32(pixel + 1 + (edge & 1) * (width - 1)))


@compile_kernel
def _union_sets(parents: np.ndarray, sizes: np.ndarray, a: np.uint32, b: np.uint32) -> np.uint32:
    large, small = (a, b) if sizes[a] >= sizes[b] else (b, a)
    parents[small] = large
    sizes[large] += sizes[small]
    return large


@compile_kernel
def _merge_segments(
    edges: np.ndarray, ends: np.ndarray, height: int, width: int, scale: int, min_size: int
) -> tuple[np.ndarray, int, np.ndarray]:
    """Returns the labels, their count, and `low * count + high` for each edge between two segments."""
    pixels = height * width
    parents = np.arange(pixels, dtype=np.uint32)
    sizes = np.ones(pixels, np.uint32)
    scaled_k = np.float32(scale * STEPS_PER_LEVEL)
    thresholds = np.full(pixels, scaled_k, np.float32)

    # Each pass needs only the edges that still join two segments, so it compacts them in place.
    remaining = edges
    edge_count = start = 0
    for level in range(len(ends)):
        weight = np.float32(level)
        for index in range(start, ends[level]):
            edge = edges[np.uint32(index)]
            a, b = _find_edge_roots(parents, edge, width)
            if a != b:
                if weight <= min(thresholds[a], thresholds[b]):
                    root = _union_sets(parents, sizes, a, b)
                    thresholds[root] = weight + scaled_k / np.float32(sizes[root])
                else:
                    remaining[edge_count] = edge
                    edge_count += 1
        start = ends[level]

    border_count = 0
    for edge in remaining[:edge_count]:
        a, b = _find_edge_roots(parents, edge, width)
        if a != b:
            if min(sizes[a], sizes[b]) < min_size:
                _union_sets(parents, sizes, a, b)
            else:
                remaining[border_count] = edge
                border_count += 1

    labels = np.full(pixels, pixels, np.uint32)
    segment_count = 0
    for pixel in range(pixels):
        root = _find_root(parents, np.uint32(pixel))
        if labels[root] == pixels:
            labels[root] = segment_count
            segment_count += 1
        labels[pixel] = labels[root]

    borders = np.empty(border_count, np.int64)
    for index in range(border_count):
        a, b = _find_edge_roots(parents, remaining[index], width)
        borders[index] = min(labels[a], labels[b]) * segment_count + max(labels[a], labels[b])
    return labels, segment_count, borders
