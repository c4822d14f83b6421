"""The classification and saliency branches of the most salient candidate (MSC) detector. MICL 3.1."""

import math

from torch import Tensor, nn
from torch.nn.functional import pad

_DOMINANT_LOG_PROBABILITY = math.log(0.6)
"""At most one class of a softmax exceeds this, even after rounding."""


class MSCHead(nn.Module):
    def __init__(self, width: int, class_count: int, class_softmax: bool = False) -> None:
        """p(c; r) is a sigmoid, or with `class_softmax` a softmax over the classes and the background."""
        super().__init__()
        self.classification = nn.Linear(width, class_count)
        self.saliency = nn.Linear(width, class_count)
        self.class_softmax = class_softmax

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Maps RoI features (..., R, width) to the log-odds of p(c; r) and log h(c; r), both (..., C, R)."""
        logits = self.classification(features).float()
        if self.class_softmax:
            logits = compute_softmax_log_odds(logits)
        return logits.mT, self.saliency(features).mT.float().log_softmax(-1)


def compute_softmax_log_odds(scores: Tensor) -> Tensor:
    """Returns log(p / (1 - p)), where p is the softmax over `scores` (..., C) and a background score of 0.

    The background keeps p below 1 for a single class, where it equals the sigmoid.
    """
    log_probabilities = pad(scores, (1, 0)).log_softmax(-1)
    # 1 - p would cancel for the dominant class, so it is summed from the other classes.
    is_dominant = log_probabilities > _DOMINANT_LOG_PROBABILITY
    others = log_probabilities.masked_fill(is_dominant, -math.inf)
    log_complements = others.logsumexp(-1, keepdim=True).where(is_dominant, (-others.exp()).log1p())
    return (log_probabilities - log_complements)[..., 1:]
