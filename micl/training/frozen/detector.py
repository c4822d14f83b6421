"""The detector role on frozen features."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from micl.backbones.frozen import FrozenBackbone
from micl.distributed import collectives
from micl.distributed.sharding import sharded_map
from micl.engine.stage import RunContext, Stage
from micl.models.dense_head import BoxVoting, DenseHead, DenseOutput
from micl.models.frozen_detector import FrozenArchitecture, FrozenDetector, PaddedDetections
from micl.ops.nms import ClusterNMS
from micl.ops.pooling import box_average
from micl.saliency.maps import normalize_by_max, quantize_maps, resize_localization
from micl.saliency.roi import aggregate_roi_maps, compute_roi_saliency
from micl.saliency.seeds import SeedRule
from micl.structures import ABSENT, BACKGROUND, PRESENT, Detections, Localization, Photo, Round
from micl.training.frozen.class_maps import get_inference_batch_size
from micl.training.frozen.copy_paste import CopyPaste
from micl.training.frozen.dense_targets import DenseTargets, downsample_labels
from micl.training.frozen.dense_training import DenseDataset, DenseHeadTraining
from micl.training.frozen.features import FeatureCache, get_training_features
from micl.training.frozen.instance_pool import SourceImages
from micl.training.frozen.tiled_data import TiledData
from micl.training.frozen.tiles import index_tiles
from micl.utils.parallel import split_batches

MIN_RELATIVE_SCORE, MAX_BOXES_PER_CLASS = 0.1, 12
"""The limits on a class's pseudo-boxes in one tile. The score is a fraction of the class's top score."""
SALIENCY_BINS = 14
SALIENCY_CLIP = 0.4
"""Saliency is clipped at this fraction of its maximum. Otherwise the masks would shrink in every round."""


@dataclass(frozen=True)
class DenseDetector:
    backbone: FrozenBackbone
    training: DenseHeadTraining
    outside_weight: NonNegativeFloat
    """For a selected class, the weight as a negative of a patch outside the class's boxes and mask."""
    collages: CopyPaste
    fusion: BoxVoting
    suppression: ClusterNMS
    seeds: SeedRule

    @property
    def architecture(self) -> FrozenArchitecture:
        return FrozenArchitecture(
            self.backbone, self.training.layout, self.fusion, self.suppression, self.training.head
        )

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        training_images = set(context.data.photos)
        self.cache_features(context, context.data.photos)
        self.cache_features(
            context, [image_info for image_info in images if image_info not in training_images]
        )

    def cache_features(self, context: RunContext, images: Sequence[Photo]) -> FeatureCache:
        """Evaluation images keep the precision of `predict`, so that `predict` reproduces the run's boxes."""
        return FeatureCache(context, self.backbone, images, exact=not set(images) <= set(context.data.photos))

    def fit(self, stage: Stage, curriculum_round: Round, previous: Stage | None) -> "TrainedDenseDetector":
        features = get_training_features(stage.context, self.backbone)
        # Checked here, because a finished stage must not generate its copy-paste images again.
        if collectives.run_on_rank_zero(stage.weights_path.exists):
            head = stage.restore(self.training.build_head(stage, features))
        else:
            tiled = TiledData.from_stage(stage)
            sources = self.build_targets(tiled, curriculum_round, features.side)
            with self.collages.generate_datasets(stage, self.backbone, sources) as augmented:
                head = self.training.fit(
                    stage, [DenseDataset(features, sources.targets), *augmented], previous
                )
        return TrainedDenseDetector(self, stage, FrozenDetector(self.architecture, features.encoder, head))

    def build_targets(self, tiled: TiledData, curriculum_round: Round, side: int) -> SourceImages:
        """Returns the tiles with their masks, and with the selected boxes as targets on a grid of `side`."""
        masks = [entry.labels.numpy() for entry in tiled.split_localizations(curriculum_round.segmenter)]
        selected, targets = tiled.split_detections(curriculum_round.selected), []
        for tile, tags, boxes, mask in zip(
            tiled.tiles.photos, tiled.tiles.tags, selected, masks, strict=True
        ):
            # A class that is tagged but not selected is ignored, never background.
            negative_weights = (
                (tags == ABSENT).float().index_fill(0, boxes.labels, self.outside_weight).numpy()
            )
            labels = downsample_labels(mask, side, BACKGROUND)
            targets.append(
                DenseTargets.from_detections(boxes.rescale(tile.size, (side, side)), labels, negative_weights)
            )
        return SourceImages(tiled.tiles.photos, targets, masks, side)


@dataclass(frozen=True)
class TrainedDenseDetector:
    config: DenseDetector
    stage: Stage
    network: FrozenDetector

    @property
    def architecture(self) -> FrozenArchitecture:
        return self.config.architecture

    def detect(self, images: Sequence[Photo]) -> list[Detections]:
        features = self.config.cache_features(self.stage.context, images)
        tile_indices = index_tiles(images)

        @torch.no_grad()
        def detect_batch(indices: Sequence[int]) -> list[Detections]:
            tiles = [tile for index in indices for tile in tile_indices[index]]
            outputs = (
                self.network.detect_tokens(features[batch].to(features.device))
                for batch in split_batches(tiles, len(indices))
            )
            return self.network.postprocess(outputs, [images[index].size for index in indices])

        return sharded_map("detecting", detect_batch, range(len(images)), features.batch_size)

    def relocalize(self, start: Sequence[Localization]) -> list[Localization]:
        features, head = get_training_features(self.stage.context, self.config.backbone), self.network.head
        tiled = TiledData.from_stage(self.stage).assign_tags(
            lambda indices: self.config.fusion(head, head(features.load_patches(indices)))[1].amax(1)
        )
        return tiled.merge_localizations(
            self._relocalize_tiles(tiled.stage, features, tiled.split_localizations(start))
        )

    def _relocalize_tiles(
        self, stage: Stage, features: FeatureCache, start: Sequence[Localization]
    ) -> list[Localization]:
        data, head, grid_size = stage.context.data, self.network.head, (features.side, features.side)
        classify = deepcopy(head.classify).cpu().requires_grad_(False)

        def localize_tile(index: int, detections: Detections, feature_map: Tensor) -> Localization:
            classes = data.present(index)
            by_class = [detections[detections.labels == label][:MAX_BOXES_PER_CLASS] for label in classes]
            class_maps = (compute_class_saliency(classify, feature_map, boxes) for boxes in by_class)
            maps = torch.cat([torch.zeros(0, *grid_size), *class_maps])
            background = resize_localization(start[index], features.side).labels == BACKGROUND
            return Localization(
                Detections.join(by_class).rescale(grid_size, data.photos[index].size),
                self.config.seeds(maps, classes, background),
                quantize_maps(maps),
            )

        @torch.no_grad()
        def localize_batch(indices: Sequence[int]) -> list[Localization]:
            output = head(features.load_patches(indices))
            padded = self._detect_tagged_classes(
                head, output, (data.tags[indices] == PRESENT).to(features.device)
            )
            detections = self.network.postprocess([padded], [grid_size] * len(indices))
            return list(
                map(localize_tile, indices, detections, output.features.unflatten(1, grid_size).cpu())
            )

        return stage.map(localize_batch, get_inference_batch_size(features.device))

    def _detect_tagged_classes(
        self, head: DenseHead, output: DenseOutput, is_tagged: Tensor
    ) -> PaddedDetections:
        """Detects only the classes in `is_tagged` (B, C).

        NMS sees each class's scores divided by their maximum, so that a low-scoring class keeps a box.
        """
        boxes, scores = self.config.fusion(head, output, is_tagged)
        top_scores = scores.amax(1).clamp(min=1e-20)
        # Pseudo-labels have one box per object, even if the detector uses soft-NMS.
        hard_nms = ClusterNMS(self.config.fusion.overlap, self.config.suppression.limit)
        boxes, relative_scores, labels = hard_nms(boxes, scores / top_scores[:, None] * is_tagged[:, None])
        relative_scores = relative_scores * (relative_scores >= MIN_RELATIVE_SCORE)
        return boxes, relative_scores * top_scores.gather(1, labels).clamp(min=1e-3), labels


def compute_class_saliency(classify: nn.Module, feature_map: Tensor, detections: Detections) -> Tensor:
    """Returns the saliency (1, H, W) of one class's `detections`, in cells. MICL Eq. 5 and 6.

    `classify` maps the channels of `feature_map` (H, W, D) to class logits.
    """
    shape = feature_map.shape[0], feature_map.shape[1]
    if not len(detections):
        return torch.zeros(1, *shape)
    with torch.enable_grad():
        pooled = box_average(feature_map[None], detections.boxes[None], SALIENCY_BINS)[0]
        pooled = pooled.permute(0, 3, 1, 2).requires_grad_()
        roi_maps = compute_roi_saliency(classify(pooled.mean((2, 3)))[:, detections.labels[0]], pooled)
    weights = detections.scores / detections.scores.max()
    saliency = aggregate_roi_maps(roi_maps.relu(), detections.boxes, weights, shape)
    return (normalize_by_max(saliency) / SALIENCY_CLIP).clamp(max=1)[None]
