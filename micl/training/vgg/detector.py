"""Re-training and re-localization: Fast R-CNN on a round's pseudo-boxes, and its seeds. MICL 3.2 and 3.3."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from micl.backbones.vgg import VGG16
from micl.engine.module import LossTerms
from micl.engine.stage import RunContext, Stage
from micl.engine.trainer import build_seeded, fit
from micl.losses.fast_rcnn import RoISample, RoISampler, fast_rcnn_loss
from micl.models.vgg.detection import (
    UNIT_SIZE,
    ClassWiseNMS,
    FastRCNNArchitecture,
    FastRCNNModel,
    decode_class_boxes,
)
from micl.models.vgg.regions import FastRCNN
from micl.ops.boxes import box_area, flip_boxes, rescale_boxes
from micl.proposals.proposer import Proposer
from micl.saliency.maps import quantize_maps
from micl.saliency.roi import aggregate_roi_maps, compute_roi_saliency
from micl.saliency.seeds import SeedRule
from micl.structures import ABSENT, BACKGROUND, Detections, Localization, Photo, Round
from micl.training.objectives import average_over_samples
from micl.training.vgg.inference import map_batches
from micl.training.vgg.inputs import TrunkInputs, cache_proposals, get_roi_reader
from micl.training.vgg.module import NetworkTraining, VGGModule
from micl.utils import progress


@dataclass(frozen=True)
class FastRCNNDetector:
    backbone: VGG16
    proposer: Proposer
    proposals: PositiveInt
    """The maximum number of proposals per image."""
    rcnn: NetworkTraining
    sampler: RoISampler
    suppression: ClassWiseNMS
    saliency_rois: PositiveInt
    """N in MICL Eq. 6: the number of a class's highest-scoring RoIs whose saliency is summed."""
    seeds: SeedRule

    def __post_init__(self) -> None:
        self.rcnn.validate("detector.rcnn", square=False)

    @property
    def architecture(self) -> FastRCNNArchitecture:
        return FastRCNNArchitecture(
            self.backbone, self.rcnn.layout, self.proposer, self.proposals, self.suppression
        )

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        self.backbone.download_weights()
        cache_proposals(context, self.proposer, images)
        self.get_inputs(context, images)

    def get_inputs(self, context: RunContext, images: Sequence[Photo]) -> TrunkInputs:
        return TrunkInputs(context, self.backbone, self.rcnn.layout, images)

    def fit(self, stage: Stage, curriculum_round: Round, previous: Stage | None) -> "TrainedFastRCNN":
        context = stage.context
        targets = [selected[box_area(selected.boxes) > 0] for selected in curriculum_round.selected]

        def init_weights(network: FastRCNNModel) -> FastRCNNModel:
            if previous is not None:
                return previous.restore(network).train()
            self.backbone.init_body(network.body)
            return network

        def build_module(network: FastRCNNModel) -> FastRCNNModule:
            inputs = self.get_inputs(context, context.data.photos)
            return FastRCNNModule(stage, init_weights(network), self, inputs, targets, previous is not None)

        network = build_seeded(stage, partial(self.architecture.build, len(context.data.classes)))
        if any(map(len, targets)):
            network = fit(stage, network, build_module)
        else:
            progress.log_info(f"{stage.name}: the policy selected no pseudo-box, so training is skipped.")
            stage.save(init_weights(network))
        return TrainedFastRCNN(self, stage, network.place(context.trainer_config).eval())


@dataclass(frozen=True)
class TrainedFastRCNN:
    config: FastRCNNDetector
    stage: Stage
    network: FastRCNNModel

    @property
    def architecture(self) -> FastRCNNArchitecture:
        return self.config.architecture

    def relocalize(self, start: Sequence[Localization]) -> list[Localization]:
        config, context, data = self.config, self.stage.context, self.stage.context.data
        read_rois = get_roi_reader(context, config.proposer, config.proposals)

        def localize_image(index: int, features: Tensor) -> Localization:
            image, classes, background = (
                data.photos[index],
                data.present(index),
                start[index].labels == BACKGROUND,
            )
            detections, maps = Detections.join([]), torch.zeros(0, *background.shape)
            if len(classes):
                rois = read_rois(image).to(features.device)
                detections, maps = localize_classes(
                    self.network, features, rois, classes.tolist(), config.saliency_rois, background.shape
                )
            seeds = config.seeds(maps, classes, background)
            return Localization(detections.rescale(UNIT_SIZE, image.size), seeds, quantize_maps(maps))

        def process_batch(indices: Sequence[int], batch: Tensor) -> list[Localization]:
            with context.trainer_config.autocast():
                return list(map(localize_image, indices, self.network.body.trunk(batch).split(1)))

        return map_batches(f"{self.stage.name} boxes", config.get_inputs(context, data.photos), process_batch)

    def detect(self, images: Sequence[Photo]) -> list[Detections]:
        config, context = self.config, self.stage.context
        read_rois = get_roi_reader(context, config.proposer, config.proposals)

        def process_batch(indices: Sequence[int], batch: Tensor) -> list[Detections]:
            rois = [read_rois(images[index]).to(batch.device) for index in indices]
            return self.network.detect_in_rois(batch, rois, [images[index].size for index in indices])

        return map_batches("detections", config.get_inputs(context, images), process_batch)


@torch.no_grad()
def localize_classes(
    network: FastRCNN,
    features: Tensor,
    rois: Tensor,
    classes: list[int],
    roi_count: int,
    shape: Sequence[int],
) -> tuple[Detections, Tensor]:
    """Returns the top normalized box of each of `classes`, and their saliency maps (K, *shape), on the CPU.

    `features` is one image's conv5_3 (1, channels, H, W). A map sums over the `roi_count` highest-scoring of
    `rois` (R, 4). MICL Eq. 5 and 6.
    """
    body, (height, width) = network.body, shape
    labels = torch.tensor(classes, device=rois.device)
    cells = rescale_boxes(rois, UNIT_SIZE, (width, height))
    pooled = body.pool_rois(features, [rois])
    logits, offsets = network.forward_heads(body.forward_fc(pooled))
    # In float32, many probabilities of a confident class round to 1, and could not be ranked.
    probabilities = logits.double().softmax(1)[:, 1:]
    top_rows, maps = [], []
    for label in classes:
        scores, rows = probabilities[:, label].topk(min(roi_count, len(rois)))
        with torch.enable_grad():
            top_pooled = pooled[rows].requires_grad_()
            # Eq. 5 reduces to CAM if the score is taken before the softmax.
            top_logits, _ = network.forward_heads(body.forward_fc(top_pooled))
            roi_maps = compute_roi_saliency(top_logits[:, label + 1], top_pooled)
        maps.append(aggregate_roi_maps(roi_maps, cells[rows], scores.float(), (height, width)))
        top_rows.append(rows[0])
    rows = torch.stack(top_rows)
    boxes = decode_class_boxes(rois, offsets)[rows, labels]
    boxes = boxes.where(box_area(boxes)[:, None] > 0, rois[rows])
    return Detections(boxes, probabilities[rows, labels].float(), labels).cpu(), torch.stack(maps).cpu()


class FastRCNNModule(VGGModule):
    def __init__(
        self,
        stage: Stage,
        network: FastRCNN,
        config: FastRCNNDetector,
        inputs: TrunkInputs,
        targets: Sequence[Detections],
        later_round: bool = False,
    ) -> None:
        indices = [index for index, boxes in enumerate(targets) if len(boxes)]
        super().__init__(stage, network, config.rcnn, inputs, indices, later_round)
        self.sampler, self.targets = config.sampler, targets
        self.read_rois = get_roi_reader(stage.context, config.proposer, config.proposals)

    def load(
        self, indices: Sequence[int], generators: Sequence[np.random.Generator], scale: float = 1
    ) -> Any:
        flips = self.draw_flips(generators)
        rois, labels, offsets = zip(*map(self._sample_rois, indices, flips, generators), strict=True)
        ignored = [
            self._get_ignored_classes(index).expand(len(boxes), -1)
            for index, boxes in zip(indices, rois, strict=True)
        ]
        inputs = self.read_region_inputs(indices, flips, scale)
        return inputs, rois, torch.cat(labels), torch.cat(offsets), torch.cat(ignored)

    def compute_losses(self, batch: Any) -> LossTerms:
        inputs, rois, *targets = batch
        return average_over_samples(fast_rcnn_loss(*self.network(inputs, rois), *targets))

    def _sample_rois(self, index: int, flip: bool, generator: np.random.Generator) -> RoISample:
        image = self.data.photos[index]
        proposals, targets = self.read_rois(image), self.targets[index].rescale(image.size, UNIT_SIZE)
        if flip:
            proposals, targets = (
                flip_boxes(proposals, 1),
                replace(targets, boxes=flip_boxes(targets.boxes, 1)),
            )
        return self.sampler(proposals, targets, generator)

    def _get_ignored_classes(self, index: int) -> Tensor:
        """Returns a mask (C,) of the classes that may be in image `index` but have no pseudo-box there."""
        return (self.data.tags[index] != ABSENT).index_fill(0, self.targets[index].labels, False)
