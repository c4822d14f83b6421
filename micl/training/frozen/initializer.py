"""The initializer role on frozen features: seeds from a classifier, and boxes from MSC. MICL 3.1 and 3.2."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from micl.backbones.frozen import FrozenBackbone
from micl.engine.schedule import Schedule
from micl.engine.stage import RunContext, Stage
from micl.models.patch_heads import PatchClassifier, PatchMSC, compute_box_contrast
from micl.ops.boxes import box_area
from micl.saliency.cam import compute_cam
from micl.saliency.components import find_components
from micl.saliency.grad import compute_background_saliency
from micl.saliency.maps import quantize_maps
from micl.saliency.random_walk import RandomWalk
from micl.saliency.refinement import MaskRefiner
from micl.saliency.seeds import SeedRule
from micl.structures import Detections, Localization, Photo
from micl.training.frozen.class_maps import gather_class_maps, get_inference_batch_size, propagate_class_maps
from micl.training.frozen.classifier import train_classifier
from micl.training.frozen.features import FeatureCache, get_training_features
from micl.training.frozen.msc import TreeMSC
from micl.training.frozen.thumbnails import get_thumbnails
from micl.training.frozen.tiled_data import TiledData

MAP_THRESHOLDS, COMPONENTS_PER_THRESHOLD = (0.3, 0.4, 0.5), 3
"""The largest connected components of a class's map, at each threshold, are added to the proposals."""
NMS_IOU, MAX_BOXES_PER_CLASS = 0.3, 6
MIN_BACKGROUND_PROBABILITY = 0.7
"""A background seed needs this background probability from the CRF."""


@dataclass(frozen=True)
class FrozenInitializer:
    backbone: FrozenBackbone
    schedule: Schedule
    """The classifier's schedule."""
    attention_power: NonNegativeFloat
    """The CAM is multiplied by the class token's attention raised to this power."""
    walk: RandomWalk
    mask_refiner: MaskRefiner
    crf_scale: PositiveInt
    """The CRF's resolution, in pixels per patch side."""
    seeds: SeedRule
    msc: TreeMSC
    size_power: NonNegativeFloat
    """A box is ranked by its contrast in the class's map, times the map's sum in the box to this power."""
    msc_power: NonNegativeFloat
    """That rank is multiplied by the box's MSC score raised to this power."""

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        get_thumbnails(context, self.crf_scale * get_training_features(context, self.backbone).side)

    def localize(self, stage: Stage) -> list[Localization]:
        features, tiled = get_training_features(stage.context, self.backbone), TiledData.from_stage(stage)
        if tiled.has_long_images:
            classifier = train_classifier(
                stage.create_child("tile_classifier"),
                self.schedule,
                features,
                tiled.images.tags,
                tiled.tile_indices,
            )
            tiled = tiled.assign_tags(
                lambda indices: classifier.classify_tokens(features[indices].to(features.device)).sigmoid()
            )
        return tiled.merge_localizations(self._localize_tiles(tiled.stage, features))

    def _localize_tiles(self, stage: Stage, features: FeatureCache) -> list[Localization]:
        data, side = stage.context.data, features.side
        bags = self.msc.build_bags(features)
        supervision = self.msc.build_supervision(stage.create_child("committee"), bags)
        classifier = train_classifier(
            stage.create_child("classifier"), self.schedule, features, supervision.tags
        )
        msc = self.msc.fit(stage.create_child("msc"), bags, supervision)
        thumbnails = get_thumbnails(stage.context, self.crf_scale * side)

        def localize_batch(indices: Sequence[int]) -> list[Localization]:
            patches, classes = features.load_patches(indices), [data.present(index) for index in indices]
            maps, backgrounds = self.compute_saliency(classifier, patches, data.tags[indices], classes, side)
            boxes = [
                torch.cat([bags.boxes[index], propose_component_boxes(saliency)])
                for index, saliency in zip(indices, maps, strict=True)
            ]
            msc_scores, results = compute_msc_scores(msc, patches, boxes), []
            for row, index in enumerate(indices):
                labels, saliency, (log_scores, probabilities) = classes[row], maps[row], msc_scores[row]
                confidences = supervision.get_tag_confidences(index, probabilities[labels])
                detections = self.rank_boxes(boxes[row], log_scores[labels], confidences, saliency, labels)
                masks = adaptive_avg_pool2d(self.mask_refiner(saliency, thumbnails.read(index)), side)
                background = self.seeds.background(backgrounds[row]) & (masks[0] > MIN_BACKGROUND_PROBABILITY)
                results.append(
                    Localization(
                        detections.rescale((side, side), data.photos[index].size),
                        self.seeds(masks[1:], labels, background),
                        quantize_maps(saliency),
                    )
                )
            return results

        return stage.map(localize_batch, get_inference_batch_size(features.device))

    def compute_saliency(
        self, classifier: PatchClassifier, patches: Tensor, tags: Tensor, classes: Sequence[Tensor], side: int
    ) -> tuple[list[Tensor], Tensor]:
        """Returns each image's class maps (K, side, side), and the background maps (B, side, side).

        `patches` are tokens (B, side², channels + 1), and `tags` is (B, C). MICL Eq. 2 to 4.
        """
        features, cls_attention = classifier.standardize(patches), patches[..., -1].float()
        feature_maps = features.mT.unflatten(2, (side, side))
        with torch.enable_grad():
            inputs = feature_maps.detach().requires_grad_()
            background = compute_background_saliency(
                classifier(inputs.flatten(2).mT, cls_attention), inputs, tags
            )
        with torch.no_grad():
            cams = compute_cam(feature_maps, classifier.linear.weight).flatten(2).mT
            maps = gather_class_maps(cams, classes).relu() * cls_attention[..., None] ** self.attention_power
            return propagate_class_maps(self.walk, maps, features, classes, side), background.cpu()

    def rank_boxes(
        self, boxes: Tensor, msc_log_scores: Tensor, confidences: Tensor, maps: Tensor, labels: Tensor
    ) -> Detections:
        """Returns the best of `boxes` (R, 4) for each of the classes `labels` (K,).

        `msc_log_scores` is (K, R), and `maps` is (K, H, W). `confidences` (K,) become the top scores.
        """
        if not len(labels):
            return Detections.join([])
        means, contrasts = (
            value[0].T for value in compute_box_contrast(maps.permute(1, 2, 0)[None], boxes[None])
        )
        log_scores = (
            contrasts.clamp(min=1e-4).log()
            + (means * box_area(boxes)).clamp(min=1e-4).log() * self.size_power
            + self.msc_power * msc_log_scores
        )
        detections = []
        for label, confidence, class_scores in zip(labels, confidences, log_scores, strict=True):
            kept = nms(boxes, class_scores, NMS_IOU)[:MAX_BOXES_PER_CLASS]
            scores = confidence * (class_scores[kept] - class_scores.max()).exp()
            detections.append(Detections(boxes[kept], scores, label.expand(len(kept))))
        return Detections.join(detections)


def propose_component_boxes(maps: Tensor) -> Tensor:
    """Returns the boxes (R, 4), in cells, of the largest components of the thresholded `maps` (K, H, W)."""
    boxes = (
        find_components(class_map > threshold)[:COMPONENTS_PER_THRESHOLD, :4]
        for class_map in maps.numpy()
        for threshold in MAP_THRESHOLDS
    )
    return torch.cat([torch.zeros(0, 4), *boxes])


@torch.no_grad()
def compute_msc_scores(
    msc: PatchMSC, patches: Tensor, boxes: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Returns, per image, log h(c; r) p(c; r) of its `boxes`, (C, R), and the sum p(c), (C,). MICL Eq. 1."""
    padded_boxes = pad_sequence(list(boxes), batch_first=True).to(patches.device)
    logits, log_saliency = (value.cpu() for value in msc(patches, padded_boxes))
    log_scores = [
        logsigmoid(logits[row, :, :count]) + log_saliency[row, :, :count].log_softmax(1)
        for row, count in enumerate(map(len, boxes))
    ]
    return [(scores, scores.exp().sum(1).clamp(1e-4, 1)) for scores in log_scores]
