"""Gradient histogram features (CR-MILBoost Eq. 12): one orientation's fraction of a rectangle's gradient.

A feature is a row (orientation, x1, y1, x2, y2), in cells. Its level is ceil(value * 255).
"""

import numpy as np

from micl.boosting.integrals import CELL_SIZE, ORIENTATION_COUNT, IntegralImages
from micl.boosting.stumps import LEVEL_COUNT, Stumps
from micl.ops.jit import compile_kernel, parallel_for

MAX_LEVEL = LEVEL_COUNT - 1
MAX_WINDOW_PIXELS = 2**31 // (361 * MAX_LEVEL)
"""A gradient magnitude is at most 361, and the scan multiplies a window's sum by MAX_LEVEL in int32."""
BATCH_SIZE = 64
"""The number of windows per vectorized feature computation."""
CHUNK_SIZE = 1024
"""The number of positions per vectorized scan loop."""


def sample_features(count: int, window: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Returns int64 features (count, 5), uniform over orientations and over rectangles in `window`."""
    edges = []
    for cells in np.array(window) // CELL_SIZE:
        first_edge = rng.integers(cells + 1, size=count)
        second_edge = (first_edge + rng.integers(1, cells + 1, size=count)) % (cells + 1)
        edges.append(np.sort([first_edge, second_edge], 0))
    (x1, x2), (y1, y2) = edges
    return np.column_stack([rng.integers(ORIENTATION_COUNT, size=count), x1, y1, x2, y2])


def compute_features(
    integrals: IntegralImages, positions: np.ndarray, features: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """Returns the uint8 levels (N, D) of `features` (D, 5) for the windows at `positions` (N,)."""
    levels = np.empty((len(positions), len(features)), np.uint8) if out is None else out
    strides = integrals.grids[integrals.get_grid_indices(positions), 2]
    batch_count = -(-len(positions) // BATCH_SIZE)
    parallel_for(_compute_levels, batch_count, integrals.planes, positions, strides, features, levels)
    return levels


@compile_kernel
def _compute_levels(
    start: int,
    stop: int,
    planes: np.ndarray,
    positions: np.ndarray,
    strides: np.ndarray,
    features: np.ndarray,
    levels: np.ndarray,
) -> None:
    rows, columns = features[:, 4].max() + 1, features[:, 3].max() + 1
    corners = np.zeros((ORIENTATION_COUNT + 1, rows, columns, BATCH_SIZE), np.int32)
    tile = np.empty((len(features), BATCH_SIZE), np.uint8)
    for batch in range(start, stop):
        first = batch * BATCH_SIZE
        count = min(BATCH_SIZE, len(positions) - first)
        for plane in range(ORIENTATION_COUNT + 1):
            for y in range(rows):
                for window in range(count):
                    plane_row = planes[plane, positions[first + window] + y * strides[first + window] :]
                    for x in range(columns):
                        corners[plane, y, x, window] = plane_row[x]
        for index in range(len(features)):
            orientation = np.uint64(features[index, 0])
            x1 = np.uint64(features[index, 1])
            y1 = np.uint64(features[index, 2])
            x2 = np.uint64(features[index, 3])
            y2 = np.uint64(features[index, 4])
            total_plane = ORIENTATION_COUNT
            for n in range(BATCH_SIZE):
                oriented = corners[orientation, y2, x2, n] - corners[orientation, y1, x2, n]
                oriented += corners[orientation, y1, x1, n] - corners[orientation, y2, x1, n]
                total = corners[total_plane, y2, x2, n] - corners[total_plane, y1, x2, n]
                total += corners[total_plane, y1, x1, n] - corners[total_plane, y2, x1, n]
                denominator = max(np.float32(np.int32(total)), np.float32(1))
                level = np.float32(np.int32(oriented * MAX_LEVEL)) / denominator
                tile[index, n] = min(np.int32(np.ceil(level)), np.int32(MAX_LEVEL))
        for begin in range(0, len(features), 256):
            tile_chunk = tile[begin : begin + 256]
            for window in range(count):
                target = levels[first + window, begin:]
                for index in range(len(tile_chunk)):
                    target[index] = tile_chunk[index, window]


def initialize_scores(integrals: IntegralImages, window: tuple[int, int], intercept: float) -> np.ndarray:
    """Returns float32 scores (T,): `intercept` at positions where `window` fits, and -inf elsewhere."""
    scores = np.full(integrals.planes.shape[1], -np.inf, np.float32)
    for start, rows, columns in integrals.grids.tolist():
        grid = scores[start : start + rows * columns].reshape(rows, columns)
        grid[: -(window[1] // CELL_SIZE), : -(window[0] // CELL_SIZE)] = intercept
    return scores


def accumulate_scores(
    integrals: IntegralImages,
    window: tuple[int, int],
    features: np.ndarray,
    stumps: Stumps,
    scores: np.ndarray,
) -> None:
    """Adds the output of `stumps` for every window to `scores`, which come from `initialize_scores`."""
    # Stumps of one orientation read the same two planes, so sorting improves cache locality.
    order = np.argsort(features[stumps.features, 0], kind="stable")
    sorted_stumps = features[stumps.features[order]], stumps.thresholds[order], stumps.steps[order]
    cells = window[0] // CELL_SIZE, window[1] // CELL_SIZE
    parallel_for(
        _scan_grids, len(integrals.grids), integrals.planes, integrals.grids, cells, *sorted_stumps, scores
    )


@compile_kernel
def _scan_grids(
    start: int,
    stop: int,
    planes: np.ndarray,
    grids: np.ndarray,
    cells: tuple[int, int],
    features: np.ndarray,
    thresholds: np.ndarray,
    steps: np.ndarray,
    scores: np.ndarray,
) -> None:
    for grid in range(start, stop):
        first, rows, columns = grids[grid]
        # A grid is scanned as a flat array. Windows that wrap around a row's end stay at -inf.
        end = first + (rows - cells[1]) * columns - cells[0]
        for begin in range(first, end, CHUNK_SIZE):
            chunk = scores[begin : min(begin + CHUNK_SIZE, end)]
            for stump in range(len(steps)):
                orientation, x1, y1 = np.uint64(features[stump, 0]), features[stump, 1], features[stump, 2]
                x2, y2, total_plane = features[stump, 3], features[stump, 4], ORIENTATION_COUNT
                a, b = np.uint64(begin + y1 * columns + x1), np.uint64(begin + y1 * columns + x2)
                c, d = np.uint64(begin + y2 * columns + x1), np.uint64(begin + y2 * columns + x2)
                threshold, step = thresholds[stump], steps[stump]
                for n in range(np.uint64(len(chunk))):
                    oriented = planes[orientation, a + n] - planes[orientation, b + n]
                    oriented += planes[orientation, d + n] - planes[orientation, c + n]
                    total = planes[total_plane, a + n] - planes[total_plane, b + n]
                    total += planes[total_plane, d + n] - planes[total_plane, c + n]
                    is_above = np.int32(oriented * MAX_LEVEL) > np.int32(total * threshold)
                    chunk[n] += step if is_above else -step
