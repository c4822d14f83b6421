"""Initialization from tags: the MSC detector's boxes, and seeds from CAM and Grad. MICL 3.1 and 3.2."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from micl.backbones.vgg import VGG16, Depth
from micl.engine.module import LossTerms
from micl.engine.stage import RunContext, Stage
from micl.engine.trainer import build_seeded, fit
from micl.errors import InputError
from micl.losses.bags import BagCriterion
from micl.models.vgg.dense import GAPNetwork
from micl.models.vgg.detection import UNIT_SIZE
from micl.models.vgg.regions import Classifier, MSCNetwork
from micl.ops.boxes import flip_boxes, rescale_boxes
from micl.proposals.proposer import Proposer
from micl.saliency.cam import compute_cam
from micl.saliency.grad import compute_background_saliency
from micl.saliency.maps import quantize_maps, resize_bilinear
from micl.saliency.seeds import SeedRule
from micl.structures import UNKNOWN, Detections, Localization, Photo
from micl.training.committee import BagSupervision, ProposalScorer, build_bag_supervision
from micl.training.objectives import compute_msc_loss, compute_tag_loss
from micl.training.vgg.inference import map_batches
from micl.training.vgg.inputs import TrunkInputs, cache_proposals, get_roi_reader
from micl.training.vgg.module import NetworkTraining, VGGModule

ImageClassifier = TypeVar("ImageClassifier", Classifier, GAPNetwork)


@dataclass(frozen=True)
class MSCInitializer:
    backbone: VGG16
    proposer: Proposer
    proposals: PositiveInt
    """The maximum number of proposals per image."""
    loss: BagCriterion
    classifier: NetworkTraining
    """The image classifier from which MSC is fine-tuned."""
    msc: NetworkTraining
    gap: NetworkTraining
    """The global average pooling classifier, whose class activation maps give the object seeds."""
    grad_depth: Depth
    """The background map is the gradient at the output of this many convolutions."""
    seeds: SeedRule
    class_softmax: bool = False
    """p(c; r) is a softmax over the classes, as in WSDDN, instead of one sigmoid per class."""
    copy_classifier_head: bool = True
    """MSC's classification layer starts from the classifier's, instead of from random weights."""
    pretrained_gap_fc: bool = False
    """The GAP network's fc6 and fc7 start from ImageNet's, instead of from random weights."""
    grad_network: Literal["gap", "classifier"] = "gap"
    """The network whose gradient gives the background map."""

    def __post_init__(self) -> None:
        for key in ("kernel", "width"):
            if getattr(self.classifier.layout, key) != getattr(self.msc.layout, key):
                raise InputError(
                    f"MSC starts from the classifier's weights. Give initializer.msc.layout.{key} and "
                    f"initializer.classifier.layout.{key} the same value."
                )
        self.classifier.validate("initializer.classifier", square=True)
        self.msc.validate("initializer.msc", square=False)
        self.gap.validate("initializer.gap", square=True)
        cached_depth = getattr(self, self.grad_network).layout.frozen
        if self.backbone.cached and self.grad_depth < cached_depth:
            raise InputError(
                f"initializer.grad_depth={self.grad_depth} lies within the cached convolutions. "
                f"Raise it to {cached_depth}, or set backbone.cached=false."
            )

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        self.backbone.download_weights()
        cache_proposals(context, self.proposer, context.data.photos)
        for training in (self.classifier, self.msc, self.gap):
            self._get_inputs(context, training)

    def localize(self, stage: Stage) -> list[Localization]:
        supervision = build_bag_supervision(stage, self.loss, self._train_committee_member, batch_size=1)
        classifier = self._train_classifier(stage, supervision.tags)
        detections = self._find_top_boxes(stage, self._train_msc(stage, classifier, supervision), supervision)
        seeds = self._compute_seeds(stage, self._train_gap(stage, supervision.tags), classifier)
        return [Localization(boxes, *maps) for boxes, maps in zip(detections, seeds, strict=True)]

    def _get_inputs(self, context: RunContext, training: NetworkTraining) -> TrunkInputs:
        return TrunkInputs(context, self.backbone, training.layout, context.data.photos)

    def _train_classifier(self, stage: Stage, tags: Tensor, indices: Sequence[int] = ()) -> Classifier:
        return self._train_on_tags(
            stage.create_child("classifier"),
            Classifier,
            self.classifier,
            self.backbone.init_body,
            tags,
            indices,
        )

    def _train_gap(self, stage: Stage, tags: Tensor) -> GAPNetwork:
        def init_body(body: Any) -> None:
            if self.pretrained_gap_fc:
                self.backbone.init_body(body)
            else:
                self.backbone.init_trunk(body.trunk)

        return self._train_on_tags(stage.create_child("gap"), GAPNetwork, self.gap, init_body, tags)

    def _train_on_tags(
        self,
        stage: Stage,
        network_class: type[ImageClassifier],
        training: NetworkTraining,
        init_body: Callable[[Any], None],
        tags: Tensor,
        indices: Sequence[int] = (),
    ) -> ImageClassifier:
        def build_module(network: ImageClassifier) -> ClassifierModule:
            init_body(network.body)
            inputs = self._get_inputs(stage.context, training)
            return ClassifierModule(stage, network, training, inputs, tags, indices)

        build_network = partial(network_class, self.backbone, training.layout, tags.shape[1])
        return fit(stage, build_seeded(stage, build_network), build_module)

    def _train_msc(
        self, parent: Stage, classifier: Classifier, supervision: BagSupervision, indices: Sequence[int] = ()
    ) -> MSCNetwork:
        stage, class_count = parent.create_child("msc"), len(parent.context.data.classes)

        def build_module(network: MSCNetwork) -> MSCModule:
            network.init_from_classifier(classifier, self.copy_classifier_head)
            return MSCModule(
                stage, network, self, self._get_inputs(stage.context, self.msc), supervision, indices
            )

        build_network = partial(MSCNetwork, self.backbone, self.msc.layout, class_count, self.class_softmax)
        return fit(stage, build_seeded(stage, build_network), build_module)

    def _train_committee_member(
        self, stage: Stage, loss: BagCriterion, indices: Sequence[int]
    ) -> ProposalScorer:
        context = stage.context
        classifier = self._train_classifier(stage, context.data.tags, indices)
        network = self._train_msc(stage, classifier, BagSupervision(loss, context.data.tags), indices)
        inputs = self._get_inputs(context, self.msc)

        def score_image(index: int) -> Tensor:
            batch = inputs.read_batch([index]).to(context.trainer_config.device)
            ((_, logits, _),) = self._score_rois(context, network, [index], batch)
            return logits

        return lambda held_out: list(map(score_image, held_out))

    def _score_rois(
        self, context: RunContext, network: MSCNetwork, indices: Sequence[int], batch: Tensor
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns each image's RoIs (R, 4), log-odds of p(c; r) and log h(c; r), both (C, R), on the CPU."""
        read_rois = get_roi_reader(context, self.proposer, self.proposals)
        rois = [read_rois(context.data.photos[index]) for index in indices]
        with context.trainer_config.autocast():
            outputs = network(batch, [boxes.to(batch.device) for boxes in rois])
        return [
            (boxes, logits.cpu(), log_saliency.cpu())
            for boxes, (logits, log_saliency) in zip(rois, outputs, strict=True)
        ]

    def _find_top_boxes(
        self, stage: Stage, network: MSCNetwork, supervision: BagSupervision
    ) -> list[Detections]:
        """Returns the RoI with the highest h(c; r) p(c; r) for each tag, scored by the tag's confidence."""
        context, data = stage.context, stage.context.data

        def select_top_boxes(index: int, rois: Tensor, logits: Tensor, log_saliency: Tensor) -> Detections:
            classes = data.present(index)
            scores = (log_saliency.exp() * logits.sigmoid())[classes]
            boxes = rescale_boxes(rois[scores.argmax(1)], UNIT_SIZE, data.photos[index].size)
            return Detections(boxes, supervision.get_tag_confidences(index, scores.sum(1)), classes)

        def process_batch(indices: Sequence[int], batch: Tensor) -> list[Detections]:
            outputs = self._score_rois(context, network, indices, batch)
            return [select_top_boxes(index, *output) for index, output in zip(indices, outputs, strict=True)]

        return map_batches(f"{stage.name}/msc boxes", self._get_inputs(context, self.msc), process_batch)

    def _compute_seeds(
        self, stage: Stage, gap: GAPNetwork, classifier: Classifier
    ) -> list[tuple[Tensor, Tensor]]:
        """Returns each image's seed label map, and the uint8 activation maps of its tagged classes."""
        context, data = stage.context, stage.context.data
        classifier_inputs = self._get_inputs(context, self.classifier)

        def threshold_maps(index: int, class_maps: Tensor, background_map: Tensor) -> tuple[Tensor, Tensor]:
            classes = data.present(index)
            labels = self.seeds(class_maps[classes], classes, self.seeds.background(background_map))
            return labels, quantize_maps(class_maps[classes])

        def process_batch(indices: Sequence[int], batch: Tensor) -> list[tuple[Tensor, Tensor]]:
            tags = data.tags[list(indices)]
            with context.trainer_config.autocast():
                class_maps = compute_cam(gap.body(batch), gap.fc8.weight).float()
                if self.grad_network == "gap":
                    background_maps = compute_background_maps(gap, batch, tags, self.grad_depth)
                else:
                    batch = classifier_inputs.read_batch(indices).to(batch.device)
                    background_maps = compute_background_maps(classifier, batch, tags, self.grad_depth)
            background_maps = resize_bilinear(background_maps, class_maps.shape[2:])
            return list(map(threshold_maps, indices, class_maps.cpu(), background_maps.cpu()))

        inputs = self._get_inputs(context, self.gap)
        return map_batches(f"{stage.name}/gap seeds", inputs, process_batch, self.gap.schedule.batch)


def compute_background_maps(
    network: Classifier | GAPNetwork, inputs: Tensor, tags: Tensor, depth: int
) -> Tensor:
    """Returns the Grad background maps (B, H, W) at the output of `depth` convolutions. MICL Eq. 3 and 4."""
    with torch.no_grad():
        features = network.body.trunk(inputs, depth)
    with torch.enable_grad():
        # Eq. 4 cancels the sigmoid's derivative, which underflows for a confident class, so logits are used.
        logits = network.forward_from(features.requires_grad_(), depth)
        return compute_background_saliency(logits, features, tags, median=True)


class ClassifierModule(VGGModule):
    def __init__(
        self,
        stage: Stage,
        network: Classifier | GAPNetwork,
        training: NetworkTraining,
        inputs: TrunkInputs,
        tags: Tensor,
        indices: Sequence[int] = (),
    ) -> None:
        super().__init__(stage, network, training, inputs, indices)
        self.tags = tags

    def load(
        self, indices: Sequence[int], generators: Sequence[np.random.Generator], scale: float = 1
    ) -> Any:
        return self.inputs.read_batch(indices, self.draw_flips(generators), scale), self.tags[list(indices)]

    def compute_losses(self, batch: Any) -> LossTerms:
        inputs, tags = batch
        return compute_tag_loss(self.network(inputs), tags)


class MSCModule(VGGModule):
    def __init__(
        self,
        stage: Stage,
        network: MSCNetwork,
        config: MSCInitializer,
        inputs: TrunkInputs,
        supervision: BagSupervision,
        indices: Sequence[int] = (),
    ) -> None:
        super().__init__(stage, network, config.msc, inputs, indices)
        self.loss, self.supervision = supervision.loss, supervision
        self.read_rois = get_roi_reader(stage.context, config.proposer, config.proposals)

    def load(
        self, indices: Sequence[int], generators: Sequence[np.random.Generator], scale: float = 1
    ) -> Any:
        flips, tags = self.draw_flips(generators), self.data.tags[list(indices)]
        rois = [self.read_rois(self.data.photos[index]) for index in indices]
        rois = [flip_boxes(boxes, 1) if flip else boxes for boxes, flip in zip(rois, flips, strict=True)]
        confidences = list(map(self.supervision.get_proposal_confidences, indices, tags))
        return self.read_region_inputs(indices, flips, scale), rois, tags, confidences

    def compute_losses(self, batch: Any) -> LossTerms:
        inputs, rois, tags, confidences = batch
        bags = zip(self.network(inputs, rois), tags, confidences, strict=True)
        losses = [
            compute_msc_loss(self.loss, logits, log_saliency, image_tags, image_confidences)
            for (logits, log_saliency), image_tags, image_confidences in bags
        ]
        # A mean over the known tags, as in WSDDN's implementations, whose learning rates then apply.
        return {"bags": (torch.stack(losses).sum(), (tags != UNKNOWN).sum())}
