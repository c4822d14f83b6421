"""The tag, MSC and SEC objectives, shared by the frozen-backbone and the VGG16 roles.

`tags` is always (..., C) int8 with the values PRESENT, ABSENT and UNKNOWN. UNKNOWN tags add no loss.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from micl.engine.module import LossTerms
from micl.losses.bags import BagCriterion
from micl.losses.sec import SECLoss
from micl.structures import PRESENT, UNKNOWN


def compute_tag_loss(logits: Tensor, tags: Tensor) -> LossTerms:
    """Returns the binary cross-entropy of `logits` (B, C), summed over classes and averaged over images."""
    targets, weights = (tags == PRESENT).float(), (tags != UNKNOWN).float()
    return {"tags": (binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum"), len(tags))}


def compute_msc_loss(
    loss: BagCriterion, logits: Tensor, log_saliency: Tensor, tags: Tensor, confidences: Tensor | None
) -> Tensor:
    """Returns the sum of `loss` over the known tags. With `CrossEntropy`, this is MICL Eq. 1.

    `logits` of p(c; r), `log_saliency` = log h(c; r) and `confidences` are (..., C, R) for R proposals.
    """
    return (loss(logits, (tags == PRESENT).float(), log_saliency, confidences) * (tags != UNKNOWN)).sum()


def compute_sec_losses(
    loss: SECLoss, logits: Tensor, seeds: Tensor, tags: Tensor, pixels: Tensor
) -> LossTerms:
    """Returns the seed, expand and constrain terms, averaged over images. `SECLoss` gives the shapes."""
    return average_over_samples(loss(logits, seeds, tags, pixels))


def average_over_samples(losses: dict[str, Tensor]) -> LossTerms:
    """Converts per-sample losses, each (N,), to terms that are averaged over the samples of all ranks."""
    return {name: (values.sum(), len(values)) for name, values in losses.items()}


def mask_unseeded_tags(tags: Tensor, seeds: Tensor) -> Tensor:
    """Returns `tags` (B, C) with UNKNOWN for each PRESENT class that the label maps `seeds` (B, H, W) lack.

    The curriculum removes the seeds of a tag below `min_confidence`, and the expand loss must not grow a
    region for that tag.
    """
    has_seeds = torch.zeros(len(tags), 1 + tags.shape[1], dtype=torch.bool, device=tags.device)
    has_seeds.scatter_(1, seeds.flatten(1).long().clamp(min=0), True)
    return tags.masked_fill((tags == PRESENT) & ~has_seeds[:, 1:], UNKNOWN)
