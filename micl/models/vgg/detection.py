"""Fast R-CNN as a complete detector: proposals, network, box decoding and non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor
from torchvision.ops import batched_nms

from micl.backbones.vgg import VGG16, VGGConfig, resize_image
from micl.config.components import Fraction
from micl.models.vgg.regions import FastRCNN
from micl.ops.box_coder import decode_boxes
from micl.ops.boxes import box_area, rescale_boxes
from micl.proposals.proposer import Proposer
from micl.structures import Detections
from micl.utils.devices import TrainerConfig

UNIT_SIZE = (1, 1)
"""The size of an image in normalized coordinates."""


def decode_class_boxes(rois: Tensor, offsets: Tensor) -> Tensor:
    """Returns normalized boxes (R, C, 4), clipped to the image, for `rois` (R, 4) and `offsets` (R, C, 4)."""
    return decode_boxes(rois[:, None], offsets).clamp(0, 1)


@dataclass(frozen=True)
class ClassWiseNMS:
    overlap: Fraction
    """A box is suppressed if its IoU with a higher-scoring box of its class exceeds this."""
    min_score: Fraction
    limit: PositiveInt
    """The maximum number of detections per image."""

    def __call__(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Returns one image's detections by descending score, from `boxes` (R, C, 4) and `scores` (R, C)."""
        rows, labels = ((scores >= self.min_score) & (box_area(boxes) > 0)).nonzero().unbind(1)
        candidates = Detections(boxes[rows, labels], scores[rows, labels], labels)
        return candidates[
            batched_nms(candidates.boxes, candidates.scores, labels, self.overlap)[: self.limit]
        ]


@dataclass(frozen=True)
class FastRCNNArchitecture:
    backbone: VGG16
    layout: VGGConfig
    proposer: Proposer
    proposals: PositiveInt
    """The maximum number of proposals per image."""
    suppression: ClassWiseNMS

    def build(self, class_count: int) -> "FastRCNNModel":
        return FastRCNNModel(self, class_count)


class FastRCNNModel(FastRCNN):
    trainer_config: TrainerConfig

    def __init__(self, architecture: FastRCNNArchitecture, class_count: int) -> None:
        super().__init__(architecture.backbone, architecture.layout, class_count)
        self.architecture, self.trainer_config = architecture, TrainerConfig("cpu", precision="32")

    def place(self, trainer_config: TrainerConfig) -> "FastRCNNModel":
        """Moves the model to the device of `trainer_config`, and selects that config's precision."""
        self.trainer_config = trainer_config
        return self.to(trainer_config.device)

    def detect(self, images: Sequence[Image.Image]) -> list[Detections]:
        architecture, device, detections = self.architecture, self.trainer_config.device, []
        for image in images:
            proposals = torch.from_numpy(architecture.proposer(np.asarray(image))[: architecture.proposals])
            rois = rescale_boxes(proposals, image.size, UNIT_SIZE).to(device)
            pixels = resize_image(image, architecture.layout.compute_input_size(image.size))
            detections += self.detect_in_rois(pixels[None].to(device), [rois], [image.size])
        return detections

    @torch.no_grad()
    def detect_in_rois(
        self, inputs: Tensor, rois: Sequence[Tensor], image_sizes: Sequence[tuple[int, int]]
    ) -> list[Detections]:
        """Returns each image's detections on the CPU, in pixels. `image_sizes` are (W, H)."""
        with self.trainer_config.autocast():
            logits, offsets = self(inputs, rois)
        roi_counts = [len(boxes) for boxes in rois]
        class_boxes = decode_class_boxes(torch.cat(list(rois)), offsets).split(roi_counts)
        class_scores = logits.softmax(1)[:, 1:].split(roi_counts)
        return [
            self.architecture.suppression(rescale_boxes(boxes, UNIT_SIZE, size), scores).cpu()
            for boxes, scores, size in zip(class_boxes, class_scores, image_sizes, strict=True)
        ]
