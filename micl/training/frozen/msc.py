"""The MSC detector on frozen features. Its proposals are the nodes of a Ward tree over the patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from micl.distributed.sharding import sharded_map
from micl.engine.module import LossTerms, StageModule
from micl.engine.schedule import Schedule
from micl.engine.stage import Stage
from micl.engine.trainer import build_seeded, fit
from micl.losses.bags import BagCriterion
from micl.models.patch_heads import PatchMSC, Standardize
from micl.proposals.patch_tree import compute_tree_boxes
from micl.training.committee import BagSupervision, ProposalScorer, build_bag_supervision
from micl.training.frozen.class_maps import get_inference_batch_size
from micl.training.frozen.features import FeatureCache, select_prefetch_mode
from micl.training.frozen.tiles import oversample_tagged
from micl.training.objectives import compute_msc_loss


@dataclass(frozen=True)
class Bags:
    features: FeatureCache
    boxes: Tensor
    """(images, R, 4): each image's proposals, in cells."""


@dataclass(frozen=True)
class TreeMSC:
    loss: BagCriterion
    candidates: PositiveInt
    """The number of proposals per image."""
    width: PositiveInt
    """The number of channels to which the tokens are projected."""
    schedule: Schedule

    def build_bags(self, features: FeatureCache) -> Bags:
        standardize = Standardize(features.top_channels)
        standardize.set_statistics(*features.statistics)

        def compute_proposals(indices: Sequence[int]) -> list[np.ndarray]:
            grids = standardize(features[indices][:, 1:].cpu()).unflatten(1, (features.side, features.side))
            return [compute_tree_boxes(grid.numpy(), self.candidates) for grid in grids]

        batch_size = get_inference_batch_size(torch.device("cpu"))
        boxes = sharded_map("proposals", compute_proposals, range(features.shape[0]), batch_size)
        return Bags(features, torch.from_numpy(np.stack(boxes)))

    def build_supervision(self, stage: Stage, bags: Bags) -> BagSupervision:
        """Returns the loss and labels of the initializer. A committee, if needed, is trained in `stage`."""
        device = bags.features.device

        def train_member(member_stage: Stage, loss: BagCriterion, indices: Sequence[int]) -> ProposalScorer:
            network = self.fit(member_stage, bags, BagSupervision(loss, stage.context.data.tags), indices)
            return lambda batch: network(bags.features.load_patches(batch), bags.boxes[batch].to(device))[
                0
            ].cpu()

        return build_bag_supervision(stage, self.loss, train_member, get_inference_batch_size(device))

    def fit(
        self, stage: Stage, bags: Bags, supervision: BagSupervision, indices: Sequence[int] = ()
    ) -> PatchMSC:
        """Returns the network trained on the images `indices`, or on all images if there are none."""
        class_count = len(stage.context.data.classes)
        network = build_seeded(stage, lambda: PatchMSC(bags.features.top_channels, self.width, class_count))
        return fit(
            stage,
            bags.features.init_standardization(network),
            lambda network: MSCModule(stage, network, self.schedule, bags, supervision, indices),
        )


class MSCModule(StageModule):
    def __init__(
        self,
        stage: Stage,
        network: PatchMSC,
        schedule: Schedule,
        bags: Bags,
        supervision: BagSupervision,
        indices: Sequence[int],
    ) -> None:
        pool, subset = oversample_tagged(bags.features.tiles, stage.context.data.tags), set(indices)
        super().__init__(stage, network, schedule, [index for index in pool if not subset or index in subset])
        self.loss, self.bags, self.supervision = supervision.loss, bags, supervision
        self.prefetch = select_prefetch_mode(bags.features)

    def load(self, indices: Sequence[int], generators: Sequence[np.random.Generator]) -> Any:
        rows = [self.supervision.get_proposal_confidences(index, self.data.tags[index]) for index in indices]
        confidences = [row for row in rows if row is not None]
        return (
            self.bags.features[indices],
            self.bags.boxes[indices],
            self.data.tags[indices],
            torch.stack(confidences) if confidences else None,
        )

    def compute_losses(self, batch: Any) -> LossTerms:
        tokens, boxes, tags, confidences = batch
        logits, log_saliency = self.network(tokens[:, 1:], boxes)
        return {"bags": (compute_msc_loss(self.loss, logits, log_saliency, tags, confidences), len(tags))}
