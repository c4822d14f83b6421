"""Instance confidences from a committee of MILBoost learners (CR-MILBoost section 4)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from micl.boosting.gradient_boosting import GradientBoosting
from micl.boosting.samples import Bags, Negatives, NegativeSource
from micl.boosting.stumps import Stumps
from micl.errors import InputError
from micl.losses.bags import ConfidenceRated, NoisyOr
from micl.losses.confidence import compute_instance_confidences, compute_logit_offset

MIN_CONFIDENT_BAGS = 10
"""At least this many bags, or half of a smaller set, get a confidence of 0.5 or more."""


@dataclass(frozen=True)
class Committee:
    members: PositiveInt = 10
    stumps: PositiveInt = 100
    one_run: bool = False
    """Trains one learner, and uses snapshots from the second half of its run as the members (section 6).

    An instance that scores high only late, through memorization, then gets a low confidence.
    """

    @property
    def total_stumps(self) -> int:
        return self.stumps * (1 if self.one_run else self.members)

    def fit(
        self,
        boosting: GradientBoosting,
        bags: Bags,
        negatives: NegativeSource,
        rng: np.random.Generator,
        on_stump: Callable[[], None] = lambda: None,
    ) -> list[Stumps]:
        """Returns the members, each trained on a resample of `negatives`.

        Calls `on_stump` after each stump.
        """
        member_boosting = replace(boosting, stumps=self.stumps)
        learners = [
            member_boosting.fit(
                NoisyOr(), bags, negatives.resample(member_rng), member_rng, on_stump=on_stump
            )
            for member_rng in rng.spawn(1 if self.one_run else self.members)
        ]
        if self.one_run:
            return [learners[0][: round(n)] for n in np.linspace(self.stumps, self.stumps / 2, self.members)]
        return learners


def compute_confidences(members: Sequence[Stumps], bags: Bags) -> Tensor:
    """Returns the probability (B, K) that each instance of `bags` is positive."""
    scores = torch.stack([bags.compute_scores(member) for member in members])
    # Summed scores include the prior once per member, which on a small set can dominate the data term.
    max_uncertain_count = max(len(bags.rows) - MIN_CONFIDENT_BAGS, len(bags.rows) // 2)
    offset = compute_logit_offset(scores.sum(0).amax(1), max_uncertain_count)
    return compute_instance_confidences(scores + offset / len(members), torch.ones(len(bags.rows)))


def apply_confidences(loss: ConfidenceRated, bags: Bags, confidences: Tensor) -> tuple[Bags, list[Negatives]]:
    """Returns reweighted `bags` on which the plain noisy-OR equals Eq. 10, and additional negatives.

    The negatives are the instances of low-confidence bags if `loss.doubtful_as_negative` is set.
    """
    labels, log_weights, weights = loss.apply_confidences(
        torch.ones(len(bags.rows)), bags.log_weights, confidences
    )
    is_confident = labels > 0
    if not is_confident.any():
        raise InputError(
            f"The committee gives no positive bag a confidence of min_confidence={loss.min_confidence:g}. "
            "Lower min_confidence, add bags or seed boxes, or use method=milboost."
        )
    weights = weights * bags.weights
    counts = (log_weights.exp() * weights[:, None] * ~is_confident[:, None]).numpy()
    uncertain = [Negatives(bags.levels, bags.rows[counts > 0], counts[counts > 0])] if counts.any() else []
    confident_rows = bags.rows[is_confident.numpy()]
    return Bags(bags.levels, confident_rows, log_weights[is_confident], weights[is_confident]), uncertain
