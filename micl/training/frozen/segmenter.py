"""The segmenter role on frozen features: a per-patch MLP, trained with the SEC losses. MICL 3.2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from micl.backbones.frozen import FrozenBackbone
from micl.config.components import Fraction
from micl.engine.module import LossTerms, StageModule
from micl.engine.schedule import Schedule
from micl.engine.stage import RunContext, Stage
from micl.engine.trainer import build_seeded, fit
from micl.losses.sec import SECLoss
from micl.models.patch_heads import PatchSegmenter
from micl.saliency.maps import normalize_by_max, quantize_maps, resize_localization
from micl.saliency.random_walk import RandomWalk
from micl.saliency.refinement import MaskRefiner
from micl.structures import BACKGROUND, Localization, Photo
from micl.training.frozen.class_maps import gather_class_maps, get_inference_batch_size, propagate_class_maps
from micl.training.frozen.features import FeatureCache, get_training_features, select_prefetch_mode
from micl.training.frozen.splitter import InstanceSplitter, PatchMask
from micl.training.frozen.thumbnails import get_thumbnails
from micl.training.frozen.tiled_data import TiledData
from micl.training.frozen.tiles import oversample_tagged
from micl.training.objectives import compute_sec_losses, mask_unseeded_tags

MIN_COVERAGE = 0.25
"""A patch belongs to a class whose probability, averaged over the patch, exceeds this."""
MIN_RELATIVE_SCORE = 0.4
"""The splitter starts from the detector's boxes that have this fraction of their class's top score."""


@dataclass(frozen=True)
class FrozenSegmenter:
    backbone: FrozenBackbone
    width: PositiveInt
    """The number of hidden channels."""
    schedule: Schedule
    loss: SECLoss
    walk: RandomWalk
    saliency_weight: Fraction
    """A mask's map interpolates from the network's map (0) to the saliency that gave the seeds (1)."""
    mask_refiner: MaskRefiner
    crf_scale: PositiveInt
    """The CRF's resolution, in pixels per patch side."""
    splitter: InstanceSplitter

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        get_thumbnails(context, self.crf_scale * get_training_features(context, self.backbone).side)

    def segment(
        self, stage: Stage, seeds: Sequence[Localization], previous: Stage | None
    ) -> list[Localization]:
        tiled = TiledData.from_stage(stage).assign_tags_by_saliency(seeds)
        return tiled.merge_localizations(
            self._segment_tiles(tiled.stage, tiled.split_localizations(seeds), previous)
        )

    def _segment_tiles(
        self, stage: Stage, seeds: Sequence[Localization], previous: Stage | None
    ) -> list[Localization]:
        data, features = stage.context.data, get_training_features(stage.context, self.backbone)
        side, grid_size = features.side, (features.side, features.side)
        seeds = [resize_localization(entry, side) for entry in seeds]
        network = build_seeded(
            stage, lambda: PatchSegmenter(features.channels, self.width, len(data.classes))
        )
        network = features.init_standardization(network) if previous is None else previous.restore(network)
        network = fit(stage, network, lambda network: SECModule(stage, network, self, features, seeds))
        thumbnails = get_thumbnails(stage.context, self.crf_scale * side)

        @torch.no_grad()
        def segment_batch(indices: Sequence[int]) -> list[tuple[PatchMask, Tensor]]:
            classes = [data.present(index) for index in indices]
            inputs = network.standardize(features.load_patches(indices))
            logits = network.layers(inputs)
            class_logits = gather_class_maps(logits[..., 1:], classes, -torch.inf)
            probabilities = torch.cat([logits[..., :1], class_logits], 2).softmax(2)[..., 1:]
            top_features = inputs[..., -features.top_channels :]
            propagated = propagate_class_maps(self.walk, probabilities, top_features, classes, side)
            results = []
            for index, labels, maps in zip(indices, classes, propagated, strict=True):
                maps = normalize_by_max(maps.lerp(seeds[index].saliency / 255, self.saliency_weight))
                refined = self.mask_refiner(maps, thumbnails.read(index))
                results.append((build_patch_mask(maps, refined, labels), quantize_maps(maps)))
            return results

        masks, saliency_maps = zip(
            *stage.map(segment_batch, get_inference_batch_size(features.device)), strict=True
        )
        detector_boxes = None
        if previous is not None:
            detector_boxes = [
                entry.detections.filter_by_relative_score(MIN_RELATIVE_SCORE).rescale(
                    image_info.size, grid_size
                )
                for entry, image_info in zip(seeds, data.photos, strict=True)
            ]
        instances = self.splitter.split_masks(stage, self.backbone, masks, detector_boxes)
        return [
            Localization(
                detections.rescale(grid_size, image_info.size), torch.from_numpy(mask.fine_labels), maps
            )
            for image_info, mask, maps, detections in zip(
                data.photos, masks, saliency_maps, instances, strict=True
            )
        ]


def build_patch_mask(maps: Tensor, probabilities: Tensor, classes: Tensor) -> PatchMask:
    """Assigns patches to `classes` (K,), from their `maps` (K, side, side) and the CRF's `probabilities`.

    `probabilities` is (1 + K, H, H), with the background first and H a multiple of `side`.
    """
    side = maps.shape[1]
    scale = probabilities.shape[1] // side
    coverage = avg_pool2d(probabilities[None], scale)[0].flatten(1).numpy()
    coverage[BACKGROUND] = MIN_COVERAGE
    (cells,) = coverage.argmax(0).nonzero()
    channels, (y, x) = coverage.argmax(0)[cells], np.divmod(cells, side)
    pixels = probabilities.numpy().reshape(-1, side, scale, side, scale)[channels, y, :, x]
    is_object = pixels >= pixels.max((1, 2), keepdims=True) / 2
    columns, rows = is_object.any(1), is_object.any(2)
    offsets = [
        columns.argmax(1),
        rows.argmax(1),
        scale - columns[:, ::-1].argmax(1),
        scale - rows[:, ::-1].argmax(1),
    ]
    extents = (np.stack([x, y, x, y], 1) + np.stack(offsets, 1) / scale).astype(np.float32)
    weights = coverage[channels, cells] * maps.flatten(1).numpy()[channels - 1, cells]
    channel_labels = np.append(BACKGROUND, classes.numpy() + 1).astype(np.int16)
    fine_labels = channel_labels[adaptive_avg_pool2d(probabilities, 2 * side).numpy().argmax(0)]
    return PatchMask(cells, channel_labels[channels] - 1, weights, extents, fine_labels)


class SECModule(StageModule):
    def __init__(
        self,
        stage: Stage,
        network: PatchSegmenter,
        config: FrozenSegmenter,
        features: FeatureCache,
        seeds: Sequence[Localization],
    ) -> None:
        super().__init__(
            stage, network, config.schedule, oversample_tagged(features.tiles, stage.context.data.tags)
        )
        self.loss, self.crf_scale, self.features, self.seeds = config.loss, config.crf_scale, features, seeds
        self.thumbnails = get_thumbnails(stage.context, config.crf_scale * features.side)
        self.prefetch = select_prefetch_mode(features)

    def load(self, indices: Sequence[int], generators: Sequence[np.random.Generator]) -> Any:
        seeds = torch.stack([self.seeds[index].labels for index in indices])
        pixels = torch.stack([self.thumbnails.read(index) for index in indices])
        return self.features[indices], seeds, mask_unseeded_tags(self.data.tags[indices], seeds), pixels

    def compute_losses(self, batch: Any) -> LossTerms:
        tokens, seeds, tags, pixels = batch
        logits = self.network(tokens[:, 1:]).mT.unflatten(2, seeds.shape[1:])
        return compute_sec_losses(self.loss, logits, seeds, tags, avg_pool2d(pixels.float(), self.crf_scale))
