"""The seed, expand and constrain losses of Kolesnikov and Lampert (2016). Channel 0 is the background."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from micl.ops.crf import DenseCRF
from micl.structures import ABSENT, PRESENT, UNLABELED

PROBABILITY_FLOOR = 1e-4
"""SEC adds this to every probability, which bounds the logarithms."""


def seed_loss(log_probs: Tensor, seeds: Tensor) -> Tensor:
    """Returns the mean cross-entropy (B,) of `log_probs` (B, 1 + C, H, W) on the `seeds` (B, H, W)."""
    seed_log_probs = log_probs.gather(1, seeds.long().clamp(min=0)[:, None])[:, 0]
    return -_masked_mean(seed_log_probs.flatten(1), seeds.flatten(1) != UNLABELED)


def rank_pool(values: Tensor, decay: float) -> Tensor:
    """Global weighted rank pooling of (..., N) to (...). `decay` 0 gives the maximum, and 1 the mean."""
    weights = decay ** torch.arange(values.shape[-1], device=values.device, dtype=torch.float32)
    return (values.gather(-1, _argsort_descending(values.detach())) * (weights / weights.sum())).sum(-1)


def expand_loss(log_probs: Tensor, tags: Tensor, foreground_decay: float, background_decay: float) -> Tensor:
    """Returns the loss (B,) that grows the present classes and the background, and suppresses the others.

    `log_probs` is (B, 1 + C, H, W), and `tags` is (B, C).
    """
    maps = log_probs.float().flatten(2)
    present = tags == PRESENT
    # Sorting dominates the cost, so only present classes are sorted. On a GPU, counting would synchronize.
    max_class_count = max(present.sum(1).tolist(), default=0) if maps.is_cpu else tags.shape[1]
    present, classes = present.byte().topk(max_class_count)
    probabilities = maps.gather(1, pad(classes + 1, (1, 0))[..., None].expand(-1, -1, maps.shape[2])).exp()
    return -(
        _masked_mean(_clamped_log(rank_pool(probabilities[:, 1:], foreground_decay)), present.bool())
        + _masked_mean(_clamped_log(-maps.max(-1).values[:, 1:].expm1()), tags == ABSENT)
        + _clamped_log(rank_pool(probabilities[:, 0], background_decay))
    )


def constrain_loss(log_probs: Tensor, target: Tensor) -> Tensor:
    """Returns KL(target || network) averaged over cells, (B,). Both arguments are (B, K, H, W)."""
    return ((log_probs - _clamped_log(target)) * target).sum((1, 2, 3)) / -log_probs.shape[2:].numel()


@dataclass(frozen=True)
class SECLoss:
    crf: DenseCRF
    foreground_decay: float
    """The rank pooling decay of the present classes."""
    background_decay: float
    seed_weight: float
    expand_weight: float
    constrain_weight: float
    """At 0 the CRF is not run."""

    def __call__(self, logits: Tensor, seeds: Tensor, tags: Tensor, pixels: Tensor) -> dict[str, Tensor]:
        """Returns the weighted `seed`, `expand` and `constrain` losses, each (B,) float32.

        `logits` is (B, 1 + C, H, W), the label maps `seeds` are (B, H, W), `tags` is (B, C), and `pixels` is
        (B, 3, H, W) with values of 0 to 255.
        """
        log_probs = _add_floor(logits.float().softmax(1)).log()
        seed = seed_loss(log_probs, seeds)
        expand = expand_loss(log_probs, tags, self.foreground_decay, self.background_decay)
        if self.constrain_weight:
            constrain = constrain_loss(log_probs, _add_floor(self.crf(log_probs, pixels)))
        else:
            constrain = seed * 0
        return {
            "seed": self.seed_weight * seed,
            "expand": self.expand_weight * expand,
            "constrain": self.constrain_weight * constrain,
        }


def _add_floor(probabilities: Tensor) -> Tensor:
    return (probabilities + PROBABILITY_FLOOR).mul_(1 / (1 + PROBABILITY_FLOOR * probabilities.shape[1]))


def _argsort_descending(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy sorts with SIMD, which is several times faster.
        return torch.from_numpy((-values.float()).numpy().argsort())
    return values.argsort(descending=True)


def _clamped_log(values: Tensor) -> Tensor:
    return values.clamp(min=torch.finfo(torch.float32).tiny).log()


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Returns each row's mean over `mask`. An empty mask gives a zero that stays in the autograd graph."""
    return values.where(mask, 0).sum(1) / mask.sum(1).clamp(min=1)
