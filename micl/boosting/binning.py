"""Quantizes real-valued features to the uint8 levels that the stump search uses."""

from dataclasses import dataclass

import numpy as np

from micl.boosting.stumps import LEVEL_COUNT, STRIP_WIDTH
from micl.ops.jit import compile_kernel, parallel_for

MAX_QUANTILE_ROWS = 20_000
"""The bin edges are estimated from at most this many rows."""


@dataclass(frozen=True)
class QuantileBins:
    columns: np.ndarray
    """(D,): the input feature of each output column. The order is random, as `Bags.levels` requires."""
    edges: np.ndarray
    """(D, LEVEL_COUNT - 1), ascending. A value's level is the number of its feature's edges below it."""

    @staticmethod
    def fit(values: np.ndarray, rng: np.random.Generator) -> "QuantileBins":
        rows = np.sort(rng.permutation(len(values))[:MAX_QUANTILE_ROWS])
        sorted_values = np.ascontiguousarray(values[rows].T)
        sorted_values.sort(1)
        edges = sorted_values[:, np.arange(1, LEVEL_COUNT) * (len(rows) - 1) // LEVEL_COUNT]
        return QuantileBins(rng.permutation(values.shape[1]), np.ascontiguousarray(edges, np.float64))

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """Returns the uint8 levels (N, D) of finite `values` (N, D)."""
        levels = np.empty(values.shape, np.uint8)
        parallel_for(_quantize_rows, len(values), values, self.edges, np.argsort(self.columns), levels)
        return levels


@compile_kernel
def _quantize_rows(
    start: int,
    stop: int,
    values: np.ndarray,
    edges: np.ndarray,
    output_columns: np.ndarray,
    levels: np.ndarray,
) -> None:
    lower_bounds = np.empty(STRIP_WIDTH, np.uint64)
    for first_row in range(start, stop, 256):
        for first_column in range(0, len(edges), STRIP_WIDTH):
            strip_edges = edges[first_column : first_column + STRIP_WIDTH]
            strip_columns = output_columns[first_column : first_column + STRIP_WIDTH]
            for row in range(first_row, min(first_row + 256, stop)):
                # The binary searches of a strip are interleaved to hide load latency.
                row_values, half = values[row, first_column:], np.uint64(LEVEL_COUNT // 2)
                lower_bounds[:] = 0
                while half:
                    for column in range(len(strip_edges)):
                        probe = lower_bounds[column] + half - np.uint64(1)
                        is_above = row_values[column] > strip_edges[column, probe]
                        lower_bounds[column] += half * np.uint64(is_above)
                    half >>= np.uint64(1)
                for column in range(len(strip_edges)):
                    levels[row, strip_columns[column]] = lower_bounds[column]
