"""Decision stumps on features quantized to 256 levels, and the histogram search for the best stump."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from micl.ops.jit import compile_kernel, parallel_for

LEVEL_COUNT = 256
STRIP_WIDTH = 16
"""The number of features whose histograms are accumulated together, chosen to fit the L1 cache."""
CHUNK_ROWS = 1024
"""The number of rows that are gathered into a contiguous buffer, which every strip then reads from cache."""


@dataclass(frozen=True)
class Stumps:
    """An ensemble with score `intercept + sum(step * h)`, where h is 1 if level > threshold, else -1."""

    features: np.ndarray
    thresholds: np.ndarray
    steps: np.ndarray
    intercept: float

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: slice) -> "Stumps":
        return Stumps(self.features[index], self.thresholds[index], self.steps[index], self.intercept)

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        """Returns the float32 scores (N,) of uint8 `levels` (N, D)."""
        scores = _compute_scores(levels, self.features, self.thresholds, self.steps)
        return scores + np.float32(self.intercept)

    @staticmethod
    def zeros(count: int, intercept: float) -> "Stumps":
        return Stumps(
            np.zeros(count, np.int64), np.zeros(count, np.uint8), np.zeros(count, np.float32), intercept
        )


@compile_kernel
def _compute_scores(
    levels: np.ndarray, features: np.ndarray, thresholds: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    scores = np.zeros(len(levels), np.float32)
    for row in range(len(levels)):
        total = np.float32(0)
        for stump in range(len(steps)):
            total += steps[stump] * np.float32(2 * (levels[row, features[stump]] > thresholds[stump]) - 1)
        scores[row] = total
    return scores


@compile_kernel
def sample_by_weight(weights: np.ndarray, unit: float, phase: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of a systematic sample, and their inclusion probabilities min(|weight| / unit, 1).

    If `phase` is uniform in [0, 1), dividing by the probabilities gives unbiased weighted sums.
    """
    indices = np.empty(len(weights), np.int64)
    count, scale = 0, 1 / unit
    for index in range(len(weights)):
        phase += min(abs(weights[index]) * scale, 1.0)
        if phase >= 1:
            phase -= 1
            indices[count] = index
            count += 1
    probabilities = np.empty(count, np.float32)
    for position in range(count):
        probabilities[position] = min(abs(weights[indices[position]]) * scale, 1.0)
    return indices[:count].copy(), probabilities


def find_best_stump(
    groups: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]], first_feature: int, candidate_count: int
) -> tuple[int, int]:
    """Returns the (feature, threshold) that maximizes |sum(weight * h)|. CR-MILBoost Eq. 11.

    Each group is (levels (N, D), row indices, row weights). The candidates are `candidate_count` consecutive
    features from `first_feature`, modulo D, so that each row is read contiguously.
    """
    strip_count = -(-candidate_count // STRIP_WIDTH)
    histograms = np.zeros((strip_count, LEVEL_COUNT * STRIP_WIDTH), np.float32)
    for levels, rows, weights in groups:
        parallel_for(_accumulate_histograms, strip_count, levels, rows, weights, first_feature, histograms)
    total = sum(float(weights.sum(dtype=np.float64)) for _, _, weights in groups)
    gains, thresholds = _find_best_thresholds(histograms, np.float32(total / 2))
    best = int(gains[:candidate_count].argmax())
    return (first_feature + best) % groups[0][0].shape[1], int(thresholds[best])


@compile_kernel
def _accumulate_histograms(
    start: int,
    stop: int,
    levels: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    first_feature: int,
    histograms: np.ndarray,
) -> None:
    width, feature_count = (stop - start) * STRIP_WIDTH, levels.shape[1]
    block = np.empty(CHUNK_ROWS * width, np.uint8)
    for first_row in range(0, len(rows), CHUNK_ROWS):
        chunk = weights[first_row : first_row + CHUNK_ROWS]
        for position in range(len(chunk)):
            copied, offset = 0, (first_feature + start * STRIP_WIDTH) % feature_count
            while copied < width:
                source = levels[rows[first_row + position], offset:]
                target = block[position * width + copied :]
                count = min(width - copied, feature_count - offset)
                for column in range(count):
                    target[column] = source[column]
                copied, offset = copied + count, 0
        for strip in range(start, stop):
            bins = histograms[strip]
            for position in range(len(chunk)):
                weight, offset = chunk[position], position * width + (strip - start) * STRIP_WIDTH
                # Unsigned indices skip numba's wraparound check.
                for column in range(STRIP_WIDTH):
                    bins[np.uint64(block[np.uint64(offset + column)] * STRIP_WIDTH + column)] += weight


@compile_kernel
def _find_best_thresholds(histograms: np.ndarray, half_total: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each feature's maximum of |sum(weight * h)| / 2, and the threshold that attains it."""
    gains = np.full(len(histograms) * STRIP_WIDTH, -1, np.float32)
    thresholds, cumulative = np.zeros(len(gains), np.int32), np.empty(STRIP_WIDTH, np.float32)
    for strip in range(len(histograms)):
        bins = histograms[strip]
        gain = gains[strip * STRIP_WIDTH :]
        threshold = thresholds[strip * STRIP_WIDTH :]
        cumulative[:] = 0
        for level in range(LEVEL_COUNT):
            for column in range(STRIP_WIDTH):
                cumulative[column] += bins[level * STRIP_WIDTH + column]
                if abs(half_total - cumulative[column]) > gain[column]:
                    gain[column], threshold[column] = abs(half_total - cumulative[column]), level
    return gains, thresholds


@compile_kernel
def predict_stump(levels: np.ndarray, rows: np.ndarray, feature: int, threshold: int) -> np.ndarray:
    """Returns one stump's float32 output h, 1 or -1, for `rows` of `levels`."""
    outputs = np.empty(len(rows), np.float32)
    for position, row in enumerate(rows):
        outputs[position] = 2 * (levels[row, feature] > threshold) - 1
    return outputs
