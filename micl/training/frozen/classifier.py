"""Trains the image classifier on frozen features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from micl.engine.module import LossTerms, StageModule
from micl.engine.schedule import Schedule
from micl.engine.stage import Stage
from micl.engine.trainer import build_seeded, fit
from micl.models.patch_heads import PatchClassifier
from micl.training.frozen.features import FeatureCache, select_prefetch_mode
from micl.training.frozen.tiles import oversample_tagged
from micl.training.objectives import compute_tag_loss


def train_classifier(
    stage: Stage, schedule: Schedule, features: FeatureCache, tags: Tensor, tile_indices: Sequence[range] = ()
) -> PatchClassifier:
    """Returns a classifier trained on `tags` (samples, C).

    A sample is one tile of `features`, or, with `tile_indices`, the bag of the tiles `tile_indices[sample]`.
    """
    network = build_seeded(stage, lambda: PatchClassifier(features.top_channels, tags.shape[1]))
    return fit(
        stage,
        features.init_standardization(network),
        lambda network: ClassifierModule(stage, network, schedule, features, tags, tile_indices),
    )


class ClassifierModule(StageModule):
    network: PatchClassifier

    def __init__(
        self,
        stage: Stage,
        network: PatchClassifier,
        schedule: Schedule,
        features: FeatureCache,
        tags: Tensor,
        tile_indices: Sequence[range],
    ) -> None:
        pool = range(len(tags)) if tile_indices else oversample_tagged(features.tiles, tags)
        super().__init__(stage, network, schedule, pool)
        self.features, self.tags, self.tile_indices = features, tags, tile_indices
        self.prefetch = select_prefetch_mode(features)

    def load(self, indices: Sequence[int], generators: Sequence[np.random.Generator]) -> Any:
        if not self.tile_indices:
            return self.features[indices], self.tags[indices], None
        bags = [self.tile_indices[index] for index in indices]
        return self.features[[tile for bag in bags for tile in bag]], self.tags[indices], list(map(len, bags))

    def compute_losses(self, batch: Any) -> LossTerms:
        tokens, tags, tile_counts = batch
        logits = self.network.classify_tokens(tokens)
        if tile_counts is not None:
            # Extends the classifier's log-sum-exp pooling over patches to all tiles of an image.
            logits = torch.stack([bag.logsumexp(0) - math.log(len(bag)) for bag in logits.split(tile_counts)])
        return compute_tag_loss(logits, tags)
