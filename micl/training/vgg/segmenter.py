"""Segmentation-based seed growing (SSG): DeepLab, trained with SEC's losses. MICL 3.2."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import interpolate, pad

from micl.backbones.vgg import VGG16
from micl.engine.module import LossTerms
from micl.engine.stage import RunContext, Stage
from micl.engine.trainer import build_seeded, fit
from micl.losses.sec import SECLoss
from micl.models.vgg.dense import DeepLab
from micl.ops.crf import DenseCRF
from micl.saliency.components import find_component_boxes
from micl.saliency.maps import quantize_maps, resize_bilinear, resize_nearest
from micl.structures import PRESENT, Localization, Photo
from micl.training.objectives import compute_sec_losses, mask_unseeded_tags
from micl.training.vgg.inference import map_batches
from micl.training.vgg.inputs import TrunkInputs, flip_horizontally
from micl.training.vgg.module import NetworkTraining, VGGModule


@dataclass(frozen=True)
class SECSegmenter:
    backbone: VGG16
    deeplab: NetworkTraining
    loss: SECLoss
    mask_size: PositiveInt
    """The side of the square masks, in cells."""
    mask_crf: DenseCRF

    def __post_init__(self) -> None:
        self.deeplab.validate("segmenter.deeplab", square=True)

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        self.backbone.download_weights()
        self._get_inputs(context)

    def segment(
        self, stage: Stage, seeds: Sequence[Localization], previous: Stage | None
    ) -> list[Localization]:
        context, data, inputs = stage.context, stage.context.data, self._get_inputs(stage.context)

        def build_module(network: DeepLab) -> SECModule:
            if previous is None:
                self.backbone.init_body(network.body)
            else:
                previous.restore(network).train()
            return SECModule(stage, network, self, inputs, seeds, later_round=previous is not None)

        build_network = partial(DeepLab, self.backbone, self.deeplab.layout, len(data.classes))
        network = fit(stage, build_seeded(stage, build_network), build_module)

        def process_batch(indices: Sequence[int], batch: Tensor) -> list[Localization]:
            with context.trainer_config.autocast():
                logits = network(batch)
            pixels = inputs.read_thumbnails(indices, (self.mask_size, self.mask_size)).to(logits.device)
            image_sizes = [data.photos[index].size for index in indices]
            return self.compute_masks(logits, pixels, list(map(data.present, indices)), image_sizes)

        return map_batches(f"{stage.name} masks", inputs, process_batch, self.deeplab.schedule.batch)

    def compute_masks(
        self,
        logits: Tensor,
        pixels: Tensor,
        classes: Sequence[Tensor],
        image_sizes: Sequence[tuple[int, int]],
    ) -> list[Localization]:
        """Returns each image's mask, in which only the background and its tagged `classes` (K,) compete.

        `logits` is (B, 1 + C, H, W), and `pixels` is (B, 3, mask_size, mask_size).
        """
        # The CRF takes a batch of images that have the same number of classes.
        rows_by_class_count = defaultdict(list)
        for row, image_classes in enumerate(classes):
            rows_by_class_count[len(image_classes)].append(row)
        masks = {}
        for rows in rows_by_class_count.values():
            channels = torch.stack([pad(classes[row] + 1, (1, 0)) for row in rows])
            selected = logits[torch.tensor(rows)[:, None].to(logits.device), channels.to(logits.device)]
            resized = resize_bilinear(selected.flatten(0, 1), pixels.shape[2:]).unflatten(0, channels.shape)
            log_probabilities = resized.log_softmax(1)
            winners = self.mask_crf(log_probabilities, pixels[rows].float()).argmax(1).cpu()
            class_maps = quantize_maps(log_probabilities[:, 1:].exp()).cpu()
            for row, image_channels, winner, maps in zip(rows, channels, winners, class_maps, strict=True):
                labels = image_channels[winner].short()
                masks[row] = Localization(
                    find_component_boxes(labels, classes[row], image_sizes[row]), labels, maps
                )
        return [masks[row] for row in range(len(classes))]

    def _get_inputs(self, context: RunContext) -> TrunkInputs:
        return TrunkInputs(context, self.backbone, self.deeplab.layout, context.data.photos)


class SECModule(VGGModule):
    def __init__(
        self,
        stage: Stage,
        network: DeepLab,
        config: SECSegmenter,
        inputs: TrunkInputs,
        seeds: Sequence[Localization],
        later_round: bool = False,
    ) -> None:
        super().__init__(stage, network, config.deeplab, inputs, later_round=later_round)
        self.loss, self.mask_size, self.seeds = config.loss, config.mask_size, seeds

    def load(
        self, indices: Sequence[int], generators: Sequence[np.random.Generator], scale: float = 1
    ) -> Any:
        flips = self.draw_flips(generators)
        inputs = pixels = self.inputs.read_batch(indices, flips, scale)
        if inputs.is_floating_point():
            pixels = self.inputs.read_thumbnails(indices, (self.mask_size, self.mask_size), flips)
        seeds = torch.stack(
            list(map(flip_horizontally, (self.seeds[index].labels for index in indices), flips))
        )
        tags = mask_unseeded_tags(self.data.tags[list(indices)], seeds)
        # A rejected tag has no box either. An accepted tag can lack seeds, if its saliency is not positive.
        for row, index in enumerate(indices):
            tags[row, self.seeds[index].detections.labels] = PRESENT
        return inputs, seeds, tags, pixels

    def compute_losses(self, batch: Any) -> LossTerms:
        inputs, seeds, tags, pixels = batch
        logits = self.network(inputs)
        grid_shape = logits.shape[2:]
        pixels = interpolate(pixels.float(), grid_shape, mode="area")
        return compute_sec_losses(self.loss, logits, resize_nearest(seeds, grid_shape), tags, pixels)
