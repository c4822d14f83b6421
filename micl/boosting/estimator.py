"""A scikit-learn estimator for multiple-instance boosting on arbitrary features."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from micl.boosting.binning import QuantileBins
from micl.boosting.committee import Committee, apply_confidences, compute_confidences
from micl.boosting.gradient_boosting import GradientBoosting
from micl.boosting.samples import Bags, Negatives
from micl.config import components
from micl.errors import InputError, make_unknown_name_error
from micl.losses.bags import (
    BagLoss,
    ConfidenceRated,
    CrossEntropy,
    GeneralizedMean,
    IntegratedSegmentation,
    NoisyOr,
)

LOSSES = {
    "cr_milboost": ConfidenceRated(),
    "milboost": NoisyOr(),
    "isr_boost": IntegratedSegmentation(),
    "gm_boost": GeneralizedMean(),
    "logitboost": CrossEntropy(),
}


class BagBoostClassifier(ClassifierMixin, BaseEstimator):
    """Boosted decision stumps, trained on labeled bags of instances.

    `X` is a sequence of (instances, features) arrays, which may differ in length. A 2-D array is treated as
    bags of one instance each. The greater of the two labels is the positive class.

    `method` is a key of `LOSSES`, or a `BagLoss`. With "logitboost", every instance inherits its bag's label.
    The other parameters are those of `GradientBoosting` and `Committee`.

    After a confidence-rated fit, `confidences_` holds the probability that each training bag's label is
    correct.
    """

    def __init__(
        self,
        method: str | BagLoss = "cr_milboost",
        *,
        stumps: int = GradientBoosting.stumps,
        candidates: int = GradientBoosting.candidates,
        sample: int | None = GradientBoosting.sample,
        members: int = Committee.members,
        member_stumps: int = Committee.stumps,
        one_run: bool = False,
        random_state: Any = None,
    ) -> None:
        self.method, self.stumps, self.candidates, self.sample = method, stumps, candidates, sample
        self.members, self.member_stumps, self.one_run = members, member_stumps, one_run
        self.random_state = random_state

    def fit(self, X: Sequence[ArrayLike], y: ArrayLike) -> Self:
        if not isinstance(self.method, BagLoss) and self.method not in LOSSES:
            raise make_unknown_name_error("method", self.method, LOSSES)
        loss = self.method if isinstance(self.method, BagLoss) else LOSSES[self.method]
        # All negatives are in memory, so resampling is disabled.
        parameters = {"stumps": self.stumps, "candidates": self.candidates, "sample": self.sample}
        boosting = components.instantiate_class(GradientBoosting, parameters | {"redraw_every": None})
        committee = components.instantiate_class(
            Committee, {"members": self.members, "stumps": self.member_stumps, "one_run": self.one_run}
        )
        values, bag_sizes = _concatenate_bags(X)
        classes, labels = np.unique(column_or_1d(y), return_inverse=True)
        if len(classes) != 2 or len(labels) != len(bag_sizes):
            raise InputError(
                f"X has {len(bag_sizes)} bags, and y has {len(labels)} labels of {len(classes)} classes. "
                "Expected one label per bag, and exactly two classes."
            )
        binning_rng, committee_rng, boosting_rng = np.random.default_rng(self.random_state).spawn(3)
        bins = QuantileBins.fit(values, binning_rng)
        levels, positive = bins.quantize(values), np.repeat(labels, bag_sizes) > 0
        positive_bag_sizes = (
            np.ones(positive.sum(), np.int64) if self.method == "logitboost" else bag_sizes[labels > 0]
        )
        bags = Bags.from_sizes(levels, positive_bag_sizes.tolist(), np.flatnonzero(positive))
        negatives = Negatives(levels, np.flatnonzero(~positive), np.ones((~positive).sum(), np.float32))
        uncertain, bag_confidences = list[Negatives](), np.ones(len(bag_sizes))
        if isinstance(loss, ConfidenceRated):
            members = committee.fit(boosting, bags, negatives, committee_rng)
            instance_confidences = compute_confidences(members, bags)
            bag_confidences[labels > 0] = instance_confidences.amax(1).numpy()
            bags, uncertain = apply_confidences(loss, bags, instance_confidences)
        self.stumps_ = boosting.fit(loss, bags, negatives, boosting_rng, uncertain)
        self.loss_, self.bins_, self.confidences_ = loss, bins, bag_confidences
        self.classes_, self.n_features_in_ = classes, values.shape[1]
        return self

    def instance_scores(self, X: Sequence[ArrayLike]) -> list[np.ndarray]:
        """Returns one array per bag, with the log odds that each instance is positive."""
        check_is_fitted(self)
        values, bag_sizes = _concatenate_bags(X)
        if values.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {values.shape[1]} features, but the model was fitted on {self.n_features_in_}."
            )
        return np.split(self.stumps_(self.bins_.quantize(values)), bag_sizes.cumsum()[:-1])

    def decision_function(self, X: Sequence[ArrayLike]) -> np.ndarray:
        """Returns the log odds that each bag is positive, under the bag model of `method`."""
        bags = [torch.from_numpy(scores) for scores in self.instance_scores(X)]
        pairs = (self.loss_.log_probabilities(scores, torch.zeros_like(scores)) for scores in bags)
        return np.array([float(positive - negative) for positive, negative in pairs])

    def predict_proba(self, X: Sequence[ArrayLike]) -> np.ndarray:
        log_odds = torch.from_numpy(self.decision_function(X))
        return torch.stack([-log_odds, log_odds], 1).sigmoid().numpy()

    def predict(self, X: Sequence[ArrayLike]) -> np.ndarray:
        positive = self.decision_function(X) > 0
        return self.classes_[positive.astype(np.int64)]


def _concatenate_bags(bags: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the instances (N, D) of all `bags`, and the size of each bag."""
    dtypes = [np.float32, np.float64]
    if getattr(bags, "ndim", None) == 2:
        return check_array(bags, dtype=dtypes, order="C"), np.ones(len(bags), np.int64)
    arrays = [np.atleast_2d(bag) for bag in bags]
    for index, bag in enumerate(arrays):
        if bag.ndim != 2 or bag.size == 0 or bag.shape[1] != arrays[0].shape[1]:
            raise InputError(
                f"Bag {index} has shape {bag.shape}. Expected (instances, features), with at least one "
                "instance and the same feature count in every bag."
            )
    values = check_array(np.concatenate(arrays), dtype=dtypes, order="C")
    return values, np.array([len(bag) for bag in arrays])
