"""Training data for boosting: positive bags, and negatives that are resampled during training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from micl.boosting.stumps import Stumps


@dataclass(frozen=True)
class Bags:
    """Positive bags, as row indices into a feature matrix that several `Bags` may share."""

    levels: np.ndarray
    """(N, D) uint8. Candidate features are consecutive columns, so the column order must be random."""
    rows: np.ndarray
    """(B, K) int64 row indices into `levels`."""
    log_weights: Tensor
    """(B, K): the log weight of each instance. -inf marks padding."""
    weights: Tensor
    """(B,): the weight of each bag."""

    @staticmethod
    def from_sizes(levels: np.ndarray, sizes: Sequence[int], rows: np.ndarray | None = None) -> "Bags":
        """Splits `rows` into consecutive bags of the given `sizes`.

        `rows` defaults to all rows of `levels`.
        """
        lengths = torch.tensor(sizes)
        is_valid = torch.arange(max(sizes)) < lengths[:, None]
        # Padding repeats a bag's last row, so it cannot change the bag's maximum score.
        indices = (is_valid.flatten().cumsum(0).view_as(is_valid) - 1).numpy()
        bag_rows = indices if rows is None else rows[indices]
        return Bags(levels, bag_rows, is_valid.float().log(), torch.ones(len(sizes)))

    def compute_scores(self, stumps: Stumps) -> Tensor:
        """Returns the score (B, K) of each instance under `stumps`."""
        return torch.from_numpy(stumps(self.levels)[self.rows])


@dataclass(frozen=True)
class Negatives:
    """Known negative instances. Each is a singleton bag, on which all bag losses are equal."""

    levels: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    """The float32 weight of each row: the number of negatives that it represents."""

    @property
    def total_weight(self) -> float:
        return float(self.counts.sum())

    def resample(self, rng: np.random.Generator) -> "Negatives":
        """Returns a bootstrap sample."""
        repeats = rng.multinomial(len(self.rows), np.full(len(self.rows), 1 / len(self.rows)))
        return Negatives(self.levels, self.rows, self.counts * repeats.astype(np.float32))

    def sample_negatives(self, stumps: Stumps, rng: np.random.Generator) -> tuple["Negatives", np.ndarray]:
        return self, stumps(self.levels)[self.rows]


class NegativeSource(Protocol):
    @property
    def total_weight(self) -> float:
        """The total weight of the negatives, where a positive bag has weight 1."""

    def resample(self, rng: np.random.Generator) -> "NegativeSource":
        """Returns a new sample of the source, for one committee member."""

    def sample_negatives(self, stumps: Stumps, rng: np.random.Generator) -> tuple[Negatives, np.ndarray]:
        """Returns negatives whose loss under `stumps` estimates the whole source's, and their scores."""
