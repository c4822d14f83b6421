"""Trains a `DenseHead` on patches sampled from `DenseTargets`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from micl.config.components import Fraction, Partial
from micl.engine.module import LossTerms, StageModule
from micl.engine.schedule import Schedule
from micl.engine.stage import Stage
from micl.engine.trainer import build_seeded, fit
from micl.losses.dense import distance_loss, uncertainty_loss
from micl.models.custom_head import build_dense_head, check_custom_head
from micl.models.dense_head import DenseHead, DenseHeadConfig, DenseOutput
from micl.ops.boxes import compute_cell_centers, generalized_iou
from micl.training.frozen.dense_targets import NO_INSTANCE, DenseTargets
from micl.training.frozen.features import FeatureCache, select_prefetch_mode
from micl.training.frozen.tiles import oversample_foreground

FOREGROUND_SAMPLES, BACKGROUND_SAMPLES = 32, 16
"""The number of patches per image and step that are sampled inside and outside the instances."""
BACKGROUND_WEIGHT = 4


@dataclass(frozen=True)
class DenseDataset:
    features: FeatureCache
    targets: Sequence[DenseTargets]
    repeats: int = 1
    """The number of times that each image occurs in an epoch."""


@dataclass(frozen=True)
class DenseHeadTraining:
    layout: DenseHeadConfig
    schedule: Schedule
    distance_weight: NonNegativeFloat
    """The weight of `distance_loss`, which gives tighter boxes."""
    giou_weight: NonNegativeFloat
    """The weight of the GIoU loss, which gives larger boxes and splits fewer objects into parts."""
    area_power: Fraction
    """An instance's weight is its fraction of the image to this power, so large ones do not dominate."""
    head: Partial | None = None
    """A user's `nn.Module`, which replaces the MLP of `layout`. docs/method.md gives its interface."""

    def __post_init__(self) -> None:
        if self.head is not None:
            check_custom_head(self.head)

    def build_head(self, stage: Stage, features: FeatureCache) -> DenseHead:
        arguments = self.layout, self.head, features.channels, features.side, len(stage.context.data.classes)
        return features.init_standardization(build_seeded(stage, lambda: build_dense_head(*arguments)))

    def fit(self, stage: Stage, datasets: Sequence[DenseDataset], previous: Stage | None = None) -> DenseHead:
        """Returns the head trained on `datasets`, starting from the weights of `previous` if it is given."""
        head = self.build_head(stage, datasets[0].features)
        head = head if previous is None else previous.restore(head)
        return fit(stage, head, lambda network: DenseHeadModule(stage, network, self, datasets))


class DenseHeadModule(StageModule):
    network: DenseHead

    def __init__(
        self, stage: Stage, network: DenseHead, config: DenseHeadTraining, datasets: Sequence[DenseDataset]
    ) -> None:
        self.samples = [
            (dataset_index, image_index)
            for dataset_index, dataset in enumerate(datasets)
            for image_index in oversample_foreground(
                dataset.features.tiles, [len(targets.boxes) > 0 for targets in dataset.targets]
            )
            for _ in range(dataset.repeats)
        ]
        super().__init__(stage, network, config.schedule, range(len(self.samples)))
        self.config, self.datasets, self.centers = config, datasets, compute_cell_centers(network.side)
        self.prefetch = select_prefetch_mode(*(dataset.features for dataset in datasets))

    def load(self, indices: Sequence[int], generators: Sequence[np.random.Generator]) -> Any:
        # Sorting groups the samples by data set, so that each feature cache is read once.
        pairs = zip((self.samples[index] for index in indices), generators, strict=True)
        samples = sorted(pairs, key=lambda pair: pair[0])
        rows = [
            sample_patches(self.datasets[dataset_index].targets[image_index], self.config.area_power, rng)
            for (dataset_index, image_index), rng in samples
        ]
        batch = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        dataset_indices, image_indices = np.array([sample for sample, _ in samples]).T
        patches = [
            self.datasets[index].features.gather_patches(
                image_indices[dataset_indices == index, None], batch["cells"][dataset_indices == index]
            )
            for index in np.unique(dataset_indices)
        ]
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        return tensors | {
            "patches": patches,
            "centers": self.centers[tensors["cells"][:, :FOREGROUND_SAMPLES]],
        }

    def compute_losses(self, batch: dict[str, Any]) -> LossTerms:
        # Under CPU autocast, `torch.cat` refuses float16.
        output = self.network(torch.cat([patches.float() for patches in batch["patches"]]))
        foreground = DenseOutput(*(value[:, :FOREGROUND_SAMPLES] for value in vars(output).values()))
        target_boxes, centers, weights = batch["boxes"], batch["centers"], batch["box_weight"]
        boxes = foreground.decode_boxes(centers)

        def weight_losses(losses: Tensor) -> tuple[Tensor, Tensor]:
            return (losses.sum(1) * weights).sum(), FOREGROUND_SAMPLES * weights.sum()

        classification = binary_cross_entropy_with_logits(
            output.logits, batch["class_targets"], batch["class_weights"], reduction="sum"
        )
        distance = self.config.distance_weight * distance_loss(foreground.log_ltrb, centers, target_boxes)
        return {
            "classification": (classification, FOREGROUND_SAMPLES * len(weights)),
            "distance": weight_losses(distance),
            "giou": weight_losses(self.config.giou_weight * (1 - generalized_iou(boxes, target_boxes))),
            "uncertainty": weight_losses(uncertainty_loss(foreground.log_scale, boxes, target_boxes)),
        }


def sample_patches(
    targets: DenseTargets, area_power: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Samples F foreground patches of one image, then its background patches, S in total.

    Returns `cells` (S,), `boxes` (F, 4), the scalar `box_weight`, and `class_targets` and `class_weights`
    (S, C). Without instances, the foreground samples have the weight 0.
    """
    is_foreground = targets.instance_ids != NO_INSTANCE
    areas = np.bincount(targets.instance_ids + 1)[targets.instance_ids + 1]
    patch_weights = is_foreground / areas ** (1 - area_power)
    cells = np.concatenate(
        [
            _sample_systematic(patch_weights, FOREGROUND_SAMPLES, rng),
            _sample_systematic(~is_foreground, BACKGROUND_SAMPLES, rng),
        ]
    )
    instance_ids, class_indices = targets.instance_ids[cells], np.arange(len(targets.negative_weights))
    # NO_INSTANCE indexes the placeholder that is appended to the boxes and to the classes.
    boxes = np.vstack([targets.boxes, [0, 0, 1, 1]])[instance_ids]
    class_targets = np.append(targets.classes, -1)[instance_ids, None] == class_indices
    box_weight = patch_weights.sum() / len(patch_weights) ** area_power
    negative_weights = targets.negative_weights * (targets.labels[cells, None] != class_indices + 1)
    sample_weights = np.repeat(
        [box_weight, BACKGROUND_WEIGHT * (~is_foreground).mean()], [FOREGROUND_SAMPLES, BACKGROUND_SAMPLES]
    )
    arrays = {
        "boxes": boxes[:FOREGROUND_SAMPLES],
        "box_weight": box_weight,
        "class_targets": class_targets,
        "class_weights": np.where(class_targets, 1, negative_weights) * sample_weights[:, None],
    }
    return {"cells": cells} | {name: np.asarray(value, np.float32) for name, value in arrays.items()}


def _sample_systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` indices in proportion to `weights`, by systematic sampling. A zero sum gives 0s."""
    cumulative = weights.cumsum()
    return np.searchsorted(cumulative, cumulative[-1] * ((np.arange(count) + 1 - rng.random()) / count))
