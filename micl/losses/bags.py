"""Multiple instance losses: a bag of instances has one label. Neural heads and boosted stumps share them.

`log_weights` is the log of each instance's multiplicity: -inf marks padding, and None gives each instance
weight 1, as in the published formulas. With the log of MSC's saliency softmax h(c; r), the weights of a
bag sum to 1. The scale of the loss is then independent of the proposal count, and in a positive bag the
gradient moves the saliency toward the proposals with the highest scores.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Protocol, runtime_checkable

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from micl.losses.confidence import compute_bag_confidences

_LINEAR_THRESHOLD = -17.0
"""Below exp(-17), log(1 + x) and 1 - exp(-x) equal x in float32."""


@runtime_checkable
class BagCriterion(Protocol):
    """The loss of an MSC head: a `BagLoss`, or an `nn.Module` whose `forward` has this signature.

    Two attributes are optional. `rated = True` requests `confidences` from a committee, and tags below
    `min_confidence` are then withheld from the other networks.
    """

    def __call__(
        self, logits: Tensor, labels: Tensor, log_weights: Tensor, confidences: Tensor | None, /
    ) -> Tensor:
        """Returns each bag's loss (...), for `labels` (...) of 0 or 1. The other arguments are (..., N)."""


def needs_confidences(loss: BagCriterion) -> bool:
    """Returns whether `loss` reads `confidences`, and therefore needs a committee."""
    return getattr(loss, "rated", False)


class BagLoss(ABC):
    """The negative log-likelihood of a bag's label, given a model of the bag's probability."""

    rated: ClassVar[bool] = False
    """Whether the loss reads `confidences`, and therefore needs a committee."""

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        log_weights: Tensor | None = None,
        confidences: Tensor | None = None,
    ) -> Tensor:
        """Returns each bag's float32 loss (...), for `logits` (..., N) and `labels` (...) of 0 or 1.

        Every bag must have an instance that is not padding.
        """
        log_positive, log_negative = self.log_probabilities(*_to_float32(logits, log_weights))
        return -labels * log_positive - (1 - labels) * log_negative

    @abstractmethod
    def log_probabilities(self, logits: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns log p and log (1 - p) of each bag, computed separately because either can underflow."""

    def positive_weights(self, logits: Tensor, log_weights: Tensor) -> Tensor:
        """Returns boosting's instance weights in positive bags: the gradient (..., N) of log p."""
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            return torch.autograd.grad(self.log_probabilities(logits, log_weights)[0].sum(), logits)[0]


@dataclass(frozen=True)
class CrossEntropy(BagLoss):
    """p is the weighted mean of the instances' probabilities. MICL Eq. 1."""

    def log_probabilities(self, logits: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        log_normalized = log_weights.log_softmax(-1)
        return (log_normalized + logsigmoid(logits)).logsumexp(-1), (
            log_normalized + logsigmoid(-logits)
        ).logsumexp(-1)


@dataclass(frozen=True)
class NoisyOr(BagLoss):
    """1 - p is the product of the instances' (1 - p) ** weight. CR-MILBoost Eq. 5 and 6."""

    def log_probabilities(self, logits: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        log_rate = (log_weights + _log_softplus(logits)).logsumexp(-1)
        return _log_one_minus_exp(log_rate), -log_rate.exp()

    def positive_weights(self, logits: Tensor, log_weights: Tensor) -> Tensor:
        """CR-MILBoost Eq. 7, where (1 - p) / p is 1 / expm1(rate)."""
        # For very negative logits only their differences matter, so the bag is shifted to avoid underflow.
        logits = logits + (2 * _LINEAR_THRESHOLD - (logits + log_weights).amax(-1, keepdim=True)).clamp(min=0)
        weights = log_weights.exp()
        return weights * logits.sigmoid() / (weights * softplus(logits)).sum(-1, keepdim=True).expm1()


@dataclass(frozen=True)
class IntegratedSegmentation(BagLoss):
    """ISR: p is S / (1 + S), where S is the weighted sum of the instances' odds."""

    def log_probabilities(self, logits: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        log_odds = (log_weights + logits).logsumexp(-1)
        return logsigmoid(log_odds), logsigmoid(-log_odds)

    def positive_weights(self, logits: Tensor, log_weights: Tensor) -> Tensor:
        log_odds = log_weights + logits
        return log_odds.softmax(-1) * (-log_odds.logsumexp(-1, keepdim=True)).sigmoid()


@dataclass(frozen=True)
class GeneralizedMean(BagLoss):
    """p ** order is the weighted mean of the instances' p ** order."""

    order: Annotated[float, Field(gt=0)] = 5

    def log_probabilities(self, logits: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        log_normalized, log_order = log_weights.log_softmax(-1), logits.new_full((), self.order).log()
        log_mean = (log_normalized + self.order * logsigmoid(logits)).logsumexp(-1)
        log_complement = (log_normalized + _log_one_minus_exp(log_order + _log_softplus(-logits))).logsumexp(
            -1
        )
        return log_mean / self.order, _log_one_minus_exp(_log_softplus(log_complement - log_mean) - log_order)

    def positive_weights(self, logits: Tensor, log_weights: Tensor) -> Tensor:
        return (log_weights + self.order * logsigmoid(logits)).softmax(-1) * (-logits).sigmoid()


@dataclass(frozen=True)
class ConfidenceRated(NoisyOr):
    """The extended noisy-OR, CR-MILBoost Eq. 9 and 10. Negative bags always have confidence 1."""

    rated: ClassVar[bool] = True
    min_confidence: Annotated[float, Field(ge=0, le=1)] = 0.5
    """A positive bag with a lower confidence is rejected: its loss is zero (section 4.3.2)."""
    doubtful_as_negative: bool = False
    """Treat a rejected bag as negative instead, weighted by 1 - its confidence."""

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        log_weights: Tensor | None = None,
        confidences: Tensor | None = None,
    ) -> Tensor:
        logits, log_weights = _to_float32(logits, log_weights)
        if confidences is None:
            return super().__call__(logits, labels, log_weights)
        labels, log_weights, bag_weights = self.apply_confidences(labels, log_weights, confidences)
        return bag_weights * super().__call__(logits, labels, log_weights)

    def apply_confidences(
        self, labels: Tensor, log_weights: Tensor, confidences: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the labels (...), log weights (..., N) and bag weights (...) of the equivalent noisy-OR."""
        # The floor bounds the exponent, which is at most 1 / the bag's confidence.
        instance_confidences = torch.where(labels[..., None] > 0, confidences.float().clamp(min=1e-12), 1.0)
        bag_confidences = compute_bag_confidences(instance_confidences, log_weights)
        rejected = bag_confidences < self.min_confidence
        log_exponents = torch.where(
            rejected[..., None], 0.0, instance_confidences.log() - 2 * bag_confidences.log()[..., None]
        )
        bag_weights = torch.where(
            rejected, (1 - bag_confidences) * self.doubtful_as_negative, bag_confidences
        )
        return labels * ~rejected, log_weights + log_exponents, bag_weights


def _to_float32(logits: Tensor, log_weights: Tensor | None) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    return logits, torch.zeros_like(logits) if log_weights is None else log_weights.float()


def _log_softplus(x: Tensor) -> Tensor:
    """Returns log(-log(1 - sigmoid(x)))."""
    return torch.where(x < _LINEAR_THRESHOLD, x, softplus(x.clamp(min=_LINEAR_THRESHOLD)).log())


def _log_one_minus_exp(log_rate: Tensor) -> Tensor:
    """Returns log(1 - exp(-rate)). Each branch is clamped to its range to keep NaN out of the gradient."""
    rate = log_rate.clamp(min=_LINEAR_THRESHOLD).exp()
    low, high = (-(-rate).expm1()).log(), (-(-rate.clamp(min=0.5)).exp()).log1p()
    return torch.where(log_rate < _LINEAR_THRESHOLD, log_rate, torch.where(rate < 1, low, high))
