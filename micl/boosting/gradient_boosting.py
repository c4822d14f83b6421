"""Gradient boosting of a bag loss. CR-MILBoost section 3.1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from pydantic import PositiveInt

from micl.boosting.samples import Bags, Negatives, NegativeSource
from micl.boosting.stumps import Stumps, find_best_stump, predict_stump, sample_by_weight
from micl.losses.bags import BagLoss

MAX_STEP = 4.0
"""Bounds the step, because the loss has no minimum along a stump that separates the data."""
SLOPE_TOLERANCE = 0.05
"""The line search stops at this fraction of the initial slope.

On a parabola, that loses 0.25% of the gain.
"""
FIRST_RESAMPLE_INDEX = 8


@dataclass
class _LossTerm:
    """One term of the loss: `rows` of `levels`, their current `scores`, and their boosting weights."""

    levels: np.ndarray
    rows: np.ndarray
    scores: np.ndarray
    compute_weights: Callable[[np.ndarray], np.ndarray]

    def __post_init__(self) -> None:
        self.weights = self.compute_weights(self.scores)


@dataclass(frozen=True)
class GradientBoosting:
    stumps: PositiveInt = 500
    candidates: PositiveInt = 1000
    """The number of candidate features per stump. All thresholds of each are evaluated."""
    sample: PositiveInt | None = 2000
    """The maximum number of instances, sampled by weight, on which a stump is selected. None uses all.

    The line search always uses all instances.
    """
    redraw_every: PositiveInt | None = 50
    """The number of stumps between resamplings of the negatives.

    It starts shorter, while scores change fast.
    """

    def fit(
        self,
        loss: BagLoss,
        bags: Bags,
        negatives: NegativeSource,
        rng: np.random.Generator,
        extra_negatives: Sequence[Negatives] = (),
        on_stump: Callable[[], None] = lambda: None,
    ) -> Stumps:
        """Returns stumps that minimize `loss` on `bags`, `negatives` and the fixed `extra_negatives`.

        `on_stump` is called after each stump.
        """
        total_weight = negatives.total_weight + sum(extra.total_weight for extra in extra_negatives)
        # The prior log odds approximate the optimal intercept when negatives outweigh the bags.
        ensemble = Stumps.zeros(self.stumps, math.log(float(bags.weights.sum()) / total_weight))
        scores = np.full(bags.rows.size, ensemble.intercept, np.float32)
        fixed_terms = [
            _LossTerm(bags.levels, bags.rows.ravel(), scores, partial(_compute_bag_weights, loss, bags))
        ]
        fixed_terms += [
            _make_negative_term(*extra.sample_negatives(ensemble[:0], rng)) for extra in extra_negatives
        ]
        next_resample_index = 0
        for index in range(self.stumps):
            if index == next_resample_index:
                sampled_term = _make_negative_term(*negatives.sample_negatives(ensemble[:index], rng))
                terms = [*fixed_terms, sampled_term]
                if self.redraw_every:
                    next_resample_index += min(max(index, FIRST_RESAMPLE_INDEX), self.redraw_every)
            weight_sum = sum(float(np.abs(term.weights).sum()) for term in terms)
            if weight_sum > 0:
                feature, threshold = self._select_stump(terms, weight_sum, rng)
                ensemble.features[index], ensemble.thresholds[index] = feature, threshold
                ensemble.steps[index] = _take_step(terms, weight_sum, feature, threshold)
            on_stump()
        return ensemble

    def _select_stump(
        self, terms: Sequence[_LossTerm], weight_sum: float, rng: np.random.Generator
    ) -> tuple[int, int]:
        groups = [(term.levels, term.rows, term.weights) for term in terms]
        if self.sample is not None and sum(len(term.rows) for term in terms) > self.sample:
            samples = (
                sample_by_weight(term.weights, weight_sum / self.sample, rng.random()) for term in terms
            )
            groups = [
                (levels, rows[indices], weights[indices] / probabilities)
                for (levels, rows, weights), (indices, probabilities) in zip(groups, samples, strict=True)
            ]
        feature_count = terms[0].levels.shape[1]
        return find_best_stump(groups, int(rng.integers(feature_count)), min(self.candidates, feature_count))


def _compute_bag_weights(loss: BagLoss, bags: Bags, scores: np.ndarray) -> np.ndarray:
    weights = loss.positive_weights(torch.from_numpy(scores).view(bags.rows.shape), bags.log_weights)
    return (bags.weights[:, None] * weights).numpy().ravel()


def _make_negative_term(negatives: Negatives, scores: np.ndarray) -> _LossTerm:
    def compute_weights(scores: np.ndarray) -> np.ndarray:
        return -negatives.counts * torch.from_numpy(scores).sigmoid().numpy()

    return _LossTerm(negatives.levels, negatives.rows, scores, compute_weights)


def _take_step(terms: Sequence[_LossTerm], weight_sum: float, feature: int, threshold: int) -> float:
    """Updates `terms` to the loss minimum along one stump, and returns the signed step."""
    directions = [predict_stump(term.levels, term.rows, feature, threshold) for term in terms]
    initial_scores = [term.scores for term in terms]

    def compute_slope() -> float:
        return sum(
            float((term.weights * direction).sum()) for term, direction in zip(terms, directions, strict=True)
        )

    def apply_step(step: float) -> float:
        for term, initial, direction in zip(terms, initial_scores, directions, strict=True):
            term.scores = initial + np.float32(sign * step) * direction
            term.weights = term.compute_weights(term.scores)
        return sign * compute_slope()

    initial_slope = compute_slope()
    sign = math.copysign(1, initial_slope)
    # The initial step is Newton's step on the exponential loss.
    return sign * line_search(apply_step, abs(initial_slope), abs(initial_slope) / weight_sum)


def line_search(evaluate_slope: Callable[[float], float], initial_slope: float, initial_step: float) -> float:
    """Returns a step of at most MAX_STEP at which `evaluate_slope` is approximately zero.

    The slope is the negative derivative of the loss, and equals `initial_slope` at step 0. The result is the
    argument of the last call, so the caller can reuse the state that the call computed.
    """
    low, high, previous_step, previous_slope = 0.0, math.inf, 0.0, initial_slope
    step = min(initial_step, MAX_STEP)
    while True:
        slope = evaluate_slope(step)
        low, high = (step, high) if slope > 0 else (low, step)
        if abs(slope) <= SLOPE_TOLERANCE * initial_slope or low == MAX_STEP or high - low < 1e-6:
            return step
        slope_decrease = previous_slope - slope
        secant = step + slope * (step - previous_step) / slope_decrease if slope_decrease else math.inf
        previous_step, previous_slope = step, slope
        if math.isinf(high):
            step = min(max(secant, 1.05 * low) if secant > low else math.inf, 4 * low, MAX_STEP)
        else:
            margin = (high - low) / 20
            step = secant if low + margin < secant < high - margin else (low + high) / 2
