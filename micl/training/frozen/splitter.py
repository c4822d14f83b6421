"""Splits semantic masks into instances.

Most connected components are one object. A `DenseHead` that is trained on components therefore predicts the
box of a single object, and its predictions form several clusters on a component that holds several.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from micl.backbones.frozen import FrozenBackbone
from micl.config.components import Fraction
from micl.engine.stage import Stage
from micl.models.dense_head import DenseHead
from micl.ops.boxes import compute_cell_centers, iou
from micl.saliency.instances import VoteClustering
from micl.structures import ABSENT, Detections
from micl.training.frozen.class_maps import get_inference_batch_size
from micl.training.frozen.copy_paste import CopyPaste
from micl.training.frozen.dense_targets import NO_INSTANCE, DenseTargets
from micl.training.frozen.dense_training import DenseDataset, DenseHeadTraining
from micl.training.frozen.features import FeatureCache, get_training_features
from micl.training.frozen.instance_pool import SourceImages

MIN_INSTANCE_PATCHES = 3
"""A smaller instance is too often noise to be a training target."""


@dataclass(frozen=True)
class PatchMask:
    """The N foreground patches of an image, in row-major order."""

    cells: np.ndarray
    """(N,): indices into the flattened patch grid."""
    classes: np.ndarray
    """(N,)"""
    weights: np.ndarray
    """(N,): the confidence of each patch."""
    extents: np.ndarray
    """(N, 4): the box, in cells, of each patch's foreground pixels."""
    fine_labels: np.ndarray
    """The label map at twice the resolution of the patch grid."""

    def to_label_map(self, side: int) -> np.ndarray:
        """Returns the label map (side, side) of the patches."""
        labels = np.zeros(side * side, np.int16)
        labels[self.cells] = self.classes + 1
        return labels.reshape(side, side)


@dataclass(frozen=True)
class Instances:
    instance_ids: np.ndarray
    """(N,): for each patch of a `PatchMask`, its index in `detections`, or NO_INSTANCE."""
    detections: Detections
    """In cells."""

    def to_targets(self, mask: PatchMask, side: int, negative_weights: np.ndarray) -> DenseTargets:
        areas = np.bincount(self.instance_ids + 1)[self.instance_ids + 1]
        instance_ids = np.full(side * side, NO_INSTANCE, np.int16)
        instance_ids[mask.cells] = np.where(areas < MIN_INSTANCE_PATCHES, NO_INSTANCE, self.instance_ids)
        boxes, classes = self.detections.boxes.numpy(), self.detections.labels.numpy()
        return DenseTargets(mask.to_label_map(side).ravel(), instance_ids, boxes, classes, negative_weights)


@dataclass(frozen=True)
class InstanceSplitter:
    training: DenseHeadTraining
    passes: NonNegativeInt
    """Each pass trains a head on the previous pass's instances. With 0, each component is an instance."""
    later_passes: NonNegativeInt
    """The number of passes in later rounds, in which the detector's boxes are the first instances."""
    collages: CopyPaste
    grouping: VoteClustering
    vote_weight: Fraction
    """An instance's box interpolates from the extent of its pixels (0) to its mean predicted box (1)."""
    size_power: NonNegativeFloat
    """The exponent, in an instance's score, of its fraction of the image."""

    def split_masks(
        self,
        stage: Stage,
        backbone: FrozenBackbone,
        masks: Sequence[PatchMask],
        detector_boxes: Sequence[Detections] | None,
    ) -> list[Detections]:
        """Returns the instances of each of `masks`. Their boxes and `detector_boxes` are in cells."""
        data, features = stage.context.data, get_training_features(stage.context, backbone)
        negative_weights, side = (data.tags == ABSENT).float().numpy(), features.side
        instances = [find_connected_instances(mask, side) for mask in masks]
        pass_count = self.passes if detector_boxes is None else self.later_passes
        augmented: list[DenseDataset] = []
        with ExitStack() as stack:
            for pass_number in range(1, pass_count + 1):
                if pass_number == 1 and detector_boxes is not None:
                    label_maps = (mask.to_label_map(side) for mask in masks)
                    targets = list(
                        map(DenseTargets.from_detections, detector_boxes, label_maps, negative_weights)
                    )
                else:
                    targets = [
                        entry.to_targets(mask, side, weights)
                        for entry, mask, weights in zip(instances, masks, negative_weights, strict=True)
                    ]
                if pass_number == 2:  # Copy-paste needs the instances of the first pass.
                    sources = SourceImages(data.photos, targets, [mask.fine_labels for mask in masks], side)
                    augmented = stack.enter_context(self.collages.generate_datasets(stage, backbone, sources))
                pass_stage = stage.create_child(f"votes{pass_number}")
                head = self.training.fit(pass_stage, [DenseDataset(features, targets), *augmented])
                vote_weight = self.vote_weight if pass_number == pass_count else 0.0
                instances = self._predict_instances(pass_stage, features, head, masks, vote_weight)
        return [entry.detections for entry in instances]

    def _predict_instances(
        self,
        stage: Stage,
        features: FeatureCache,
        head: DenseHead,
        masks: Sequence[PatchMask],
        vote_weight: float,
    ) -> list[Instances]:
        centers = compute_cell_centers(features.side)

        @torch.no_grad()
        def predict_batch(indices: Sequence[int]) -> list[Instances]:
            counts = [len(masks[index].cells) for index in indices]
            cells = np.concatenate([masks[index].cells for index in indices])
            output = head(
                features.gather_patches(np.repeat(indices, counts), cells)[None].to(features.device)
            )
            votes = (
                output.decode_boxes(centers[cells][None].to(features.device))[0].clamp(0, features.side).cpu()
            )
            return [
                self.cluster_votes(masks[index], image_votes, centers, vote_weight)
                for index, image_votes in zip(indices, votes.split(counts), strict=True)
            ]

        return stage.map(predict_batch, 4 * get_inference_batch_size(features.device))

    def cluster_votes(self, mask: PatchMask, votes: Tensor, centers: Tensor, vote_weight: float) -> Instances:
        """Groups the patches of `mask` by the boxes `votes` (N, 4) that they predict.

        `centers` (side², 2) are those of all cells. An instance scores higher if it is large, if its votes
        agree, and if their mean matches the extent of its pixels.
        """
        instance_ids, rows = np.full(len(mask.cells), NO_INSTANCE), list[tuple[Any, ...]]()
        for label in np.unique(mask.classes):
            (class_patches,) = (mask.classes == label).nonzero()
            modes, cluster_ids, overlaps = self.grouping(
                votes[class_patches],
                torch.from_numpy(mask.weights[class_patches]),
                centers[mask.cells[class_patches]],
            )
            for cluster in np.unique(cluster_ids[cluster_ids >= 0]):
                patches = class_patches[cluster_ids == cluster]
                instance_ids[patches], weights = len(rows), mask.weights[patches]
                area, agreement = (
                    weights.sum() / len(centers),
                    (weights * overlaps[cluster_ids == cluster]).mean(),
                )
                score = area**self.size_power * agreement
                rows.append((*_enclose_boxes(mask.extents[patches]), *modes[cluster], score, label))
        table = torch.from_numpy(np.array(rows, np.float32).reshape(-1, 10))
        extents, mean_votes = table[:, :4], table[:, 4:8]
        scores = table[:, 8] * iou(extents, mean_votes)
        return Instances(
            instance_ids, Detections(extents.lerp(mean_votes, vote_weight), scores, table[:, 9].long())
        )


def find_connected_instances(mask: PatchMask, side: int) -> Instances:
    """Returns each 4-connected component of a class as an instance, scored by its fraction of the image."""
    instance_ids, rows = np.full(len(mask.cells), NO_INSTANCE), list[tuple[Any, ...]]()
    labels = mask.to_label_map(side)
    for label in np.unique(mask.classes):
        count, component_ids = cv2.connectedComponents((labels == label + 1).astype(np.uint8), connectivity=4)
        for component in range(1, count):
            patches = component_ids.ravel()[mask.cells] == component
            instance_ids[patches] = len(rows)
            rows.append((*_enclose_boxes(mask.extents[patches]), patches.sum() / side**2, label))
    table = torch.from_numpy(np.array(rows, np.float32).reshape(-1, 6))
    return Instances(instance_ids, Detections(table[:, :4], table[:, 4], table[:, 5].long()))


def _enclose_boxes(boxes: np.ndarray) -> tuple[float, ...]:
    return *boxes[:, :2].min(0), *boxes[:, 2:].max(0)
