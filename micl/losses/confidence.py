"""Label confidences from the scores of a committee. CR-MILBoost section 4.1."""

import torch
from torch import Tensor

from micl.structures import ABSENT, PRESENT, UNKNOWN

NULL_QUANTILE = 0.25
"""Almost no correct tag scores below this quantile of the images without the tag."""
MIN_FALSE_FRACTION = 0.05
"""A lower estimate of the false fraction is ignored: it mostly counts correct tags of hard objects."""
MIN_CLASS_SIZE = 10
"""A class with fewer tags scores low because it was not learned, so none of its tags is rejected."""


def compute_instance_confidences(scores: Tensor, labels: Tensor) -> Tensor:
    """Returns the probability (..., N) that an instance has its bag's label, which is 1 in a negative bag.

    `scores` (Q, ..., N) holds the logits of Q members, and `labels` (...) is 0 or 1.
    """
    return torch.where(labels[..., None] > 0, scores.detach().float().sum(0).sigmoid(), 1.0)


def compute_bag_confidences(confidences: Tensor, log_weights: Tensor | None = None) -> Tensor:
    """Returns the probability (...) that a bag's label is correct: the maximum of `confidences` (..., N).

    Instances whose `log_weights` is -inf are padding, and are excluded.
    """
    if log_weights is not None:
        confidences = confidences.masked_fill(log_weights.isneginf(), 0)
    return confidences.amax(-1)


def estimate_false_tag_count(scores: Tensor, tags: Tensor) -> int:
    """Estimates the number of false PRESENT tags from held-out `scores` (images, C). Storey (2002).

    A false tag scores like an image without the tag, so `NULL_QUANTILE` of the false tags lie below that
    quantile of those images.
    """
    thresholds = scores.where(tags == ABSENT, torch.nan).nanquantile(NULL_QUANTILE, 0)
    return round(int((scores < thresholds)[tags == PRESENT].sum()) / NULL_QUANTILE)


def compute_logit_offset(logits: Tensor, max_rejected: int) -> float:
    """Returns the non-negative offset after which at most `max_rejected` of `logits` (N,) are below 0."""
    return max(0, 1e-3 - float(logits.sort().values[max_rejected])) if max_rejected < len(logits) else 0


def compute_class_logit_offsets(logits: Tensor, tags: Tensor) -> Tensor:
    """Returns offsets (C,) for held-out `logits` (images, C), which keep correct tags from being rejected.

    After the offset, the number of tags below 0 is at most the estimated number of false tags, and at most
    half of each class's tags.
    """
    is_common = (tags == PRESENT).sum(0) >= MIN_CLASS_SIZE
    common_tags = tags.masked_fill(~is_common, UNKNOWN)
    false_count, tag_logits = estimate_false_tag_count(logits, common_tags), logits[common_tags == PRESENT]
    shared_offset = compute_logit_offset(
        tag_logits, false_count if false_count >= MIN_FALSE_FRACTION * len(tag_logits) else 0
    )
    offsets = [
        max(shared_offset, compute_logit_offset(column[tagged], int(tagged.sum()) // 2 if common else 0))
        for column, tagged, common in zip(logits.T, tags.T == PRESENT, is_common, strict=True)
    ]
    return torch.tensor(offsets, dtype=logits.dtype)
