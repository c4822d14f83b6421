"""Hard negative mining: samples all windows of the negative images by weight (Fleuret and Geman, 2008)."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from micl.boosting.features import accumulate_scores, compute_features, initialize_scores
from micl.boosting.integrals import IntegralImages
from micl.boosting.samples import Negatives
from micl.boosting.stumps import Stumps, sample_by_weight

MIN_TOP_SCORE = -30


@dataclass
class ScannedNegatives:
    """A `NegativeSource` for one boosting run at a time.

    It caches window scores, and scans only new stumps.
    """

    integrals: IntegralImages
    window: tuple[int, int]
    features: np.ndarray
    sample_size: int
    """The maximum number of windows per sample."""
    total_weight: float

    def resample(self, rng: np.random.Generator) -> "ScannedNegatives":
        return replace(self)

    def sample_negatives(self, stumps: Stumps, rng: np.random.Generator) -> tuple[Negatives, np.ndarray]:
        if len(stumps) == 0:
            self._scores = initialize_scores(self.integrals, self.window, stumps.intercept)
            self._scanned_stump_count = 0
            self._window_count = int(np.isfinite(self._scores).sum())
        new_stumps = stumps[self._scanned_stump_count :]
        accumulate_scores(self.integrals, self.window, self.features, new_stumps, self._scores)
        self._scanned_stump_count = len(stumps)
        # On separable data every weight may underflow. Only their ratios matter, so the scores are offset.
        offset = max(MIN_TOP_SCORE - float(self._scores.max()), 0)
        weights = torch.from_numpy(self._scores + offset).sigmoid_().numpy()
        unit = float(weights.sum()) / self.sample_size
        positions, probabilities = sample_by_weight(weights, unit, rng.random())
        levels = compute_features(self.integrals, positions, self.features)
        counts = self.total_weight / self._window_count / probabilities
        return Negatives(levels, np.arange(len(levels)), counts), self._scores[positions]
