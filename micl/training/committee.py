"""Tag confidences from a cross-validated committee of MSC networks. CR-MILBoost section 4.1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from micl.distributed.sharding import sharded_map
from micl.engine.stage import Stage
from micl.losses.bags import BagCriterion, CrossEntropy, NoisyOr, needs_confidences
from micl.losses.confidence import compute_class_logit_offsets, compute_instance_confidences
from micl.structures import PRESENT, UNKNOWN
from micl.utils import progress

MEMBER_COUNT = 3

ProposalScorer = Callable[[Sequence[int]], Sequence[Tensor]]
"""Maps image indices to each image's proposal logits (C, R), on the CPU."""
MemberTrainer = Callable[[Stage, BagCriterion, Sequence[int]], ProposalScorer]
"""Trains one member in the given stage, with the given loss, on the given image indices."""


@dataclass(frozen=True)
class BagSupervision:
    """The loss and the labels from which the initializer's networks learn."""

    loss: BagCriterion
    tags: Tensor
    """(images, C): the data set's tags, with UNKNOWN for each tag below `loss.min_confidence`.

    The image classifiers learn from these. MSC takes the data set's own tags, because `loss` decides what a
    low-confidence bag contributes.
    """
    confidences: Sequence[Tensor] | None = None
    """Per image, the probability (K, R) that a proposal shows each of the K tagged classes."""

    def get_proposal_confidences(self, index: int, tags: Tensor) -> Tensor | None:
        """Returns the confidences (C, R) of image `index`, which are 1 where `tags` (C,) is not PRESENT."""
        if self.confidences is None:
            return None
        confidences = torch.ones(len(tags), self.confidences[index].shape[1])
        confidences[tags == PRESENT] = self.confidences[index]
        return confidences

    def get_tag_confidences(self, index: int, default: Tensor) -> Tensor:
        """Returns the confidences (K,) of the tags of image `index`, or `default` without a committee."""
        return default if self.confidences is None else self.confidences[index].amax(1)


class _HeldOutLogits(NamedTuple):
    tagged: Tensor
    """(K, R): the proposal logits of the image's tagged classes."""
    maximum: Tensor
    """(C,): the highest logit of each class."""


def build_bag_supervision(
    stage: Stage, loss: BagCriterion, train_member: MemberTrainer, batch_size: int
) -> BagSupervision:
    """Trains a committee in `stage` if `loss` reads confidences. `batch_size` is for held-out scoring."""
    tags = stage.context.data.tags
    if not needs_confidences(loss):
        return BagSupervision(loss, tags)
    confidences = _compute_confidences(stage, train_member, batch_size)
    if (min_confidence := getattr(loss, "min_confidence", None)) is None:
        return BagSupervision(loss, tags, confidences)
    rejected = torch.zeros_like(tags, dtype=torch.bool)
    rejected[tags == PRESENT] = torch.cat([values.amax(1) for values in confidences]) < min_confidence
    progress.log_info(
        f"The committee rates {int(rejected.sum())} of {int((tags == PRESENT).sum())} tags below "
        f"loss.min_confidence={min_confidence:g}."
    )
    # If no tag is rejected, the run equals that of MICL Eq. 1, so the committee cannot harm clean data.
    return BagSupervision(
        loss if rejected.any() else CrossEntropy(), tags.masked_fill(rejected, UNKNOWN), confidences
    )


def _compute_confidences(stage: Stage, train_member: MemberTrainer, batch_size: int) -> list[Tensor]:
    """A member scores only its held-out fold, because a network can memorize a false tag."""
    tags = stage.context.data.tags
    folds = stage.generator("folds").permutation(len(tags)) % MEMBER_COUNT
    logits_by_image: dict[int, _HeldOutLogits] = {}
    for fold in range(MEMBER_COUNT):
        member_stage, held_out = stage.create_child(f"member{fold}"), (folds == fold).nonzero()[0].tolist()
        scorer = train_member(member_stage, NoisyOr(), (folds != fold).nonzero()[0].tolist())
        logits_by_image.update(
            zip(held_out, _score_fold(member_stage, scorer, held_out, batch_size), strict=True)
        )
    logits = [logits_by_image[index] for index in range(len(tags))]
    offsets = compute_class_logit_offsets(torch.stack([entry.maximum for entry in logits]), tags)
    return [
        compute_instance_confidences(entry.tagged[None] + offsets[present, None], torch.tensor(PRESENT))
        for entry, present in zip(logits, tags == PRESENT, strict=True)
    ]


def _score_fold(
    stage: Stage, scorer: ProposalScorer, indices: Sequence[int], batch_size: int
) -> list[_HeldOutLogits]:
    @torch.no_grad()
    def score_batch(batch: Sequence[int]) -> list[_HeldOutLogits]:
        return [
            _HeldOutLogits(logits[stage.context.data.present(index)], logits.amax(1))
            for index, logits in zip(batch, scorer(batch), strict=True)
        ]

    return sharded_map(f"{stage.name} scores", score_batch, indices, batch_size)
