"""Policies that select a round's (image, class) pairs and their pseudo-boxes: the columns of MICL Table 4."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from micl.config.components import Fraction
from micl.ops.boxes import iou
from micl.structures import Detections


@dataclass(frozen=True)
class Candidates:
    """The high-scoring boxes of one image, for its tagged classes."""

    detector: Detections
    segmenter: Detections
    averaged: Detections
    """The N boxes of `Pairing.lead`, each interpolated toward its match in the other source."""
    agreement: Tensor
    """(N,): for each box of `averaged`, the highest IoU of any match in its class. MICL Eq. 7."""


@dataclass(frozen=True)
class Pairing:
    """Matches the detector's boxes with the segmenter's. The defaults give MICL's mean of the top boxes."""

    detector_floor: Fraction = 1
    """A detector box is a candidate if it has this fraction of its class's top score in the image."""
    segmenter_floor: Fraction = 1
    """The same threshold for segmenter boxes."""
    blend: Fraction = 0.5
    """The weight of the matched box in the interpolation."""
    lead: Literal["detector", "segmenter"] = "detector"
    """The source of a selected pair's boxes."""

    def __call__(self, detector: Detections, segmenter: Detections) -> Candidates:
        detector = detector.filter_by_relative_score(self.detector_floor)
        segmenter = segmenter.filter_by_relative_score(self.segmenter_floor)
        lead, other = (segmenter, detector) if self.lead == "segmenter" else (detector, segmenter)
        if not (len(lead) and len(other)):
            return Candidates(detector, segmenter, lead, torch.zeros(len(lead)))
        ious = iou(lead.boxes[:, None], other.boxes).where(lead.labels[:, None] == other.labels, -1)
        best_iou, match = ious.max(1)
        is_mutual = (ious.argmax(0)[match] == torch.arange(len(lead))) & (best_iou >= 0)
        boxes = lead.boxes.lerp(other.boxes[match], self.blend * is_mutual[:, None].float())
        agreement = (best_iou.clamp(min=0) * (lead.labels[:, None] == lead.labels)).amax(1)
        return Candidates(detector, segmenter, replace(lead, boxes=boxes), agreement)

    def add_missing_classes(self, selected: Detections, candidates: Candidates) -> Detections:
        """Returns `selected`, plus the unmodified `lead` boxes of the classes that it lacks."""
        lead = getattr(candidates, self.lead)
        return Detections.join([selected, lead[~torch.isin(lead.labels, selected.labels)]])


class Policy(Protocol):
    iterates: ClassVar[bool]
    """False ends the run after one round."""

    def select(self, images: Sequence[Candidates], random: np.random.Generator, /) -> list[Detections]:
        """Returns the pseudo-boxes of each training image."""


@dataclass(frozen=True)
class Agreement:
    """Selects the pairs on which the detector and the segmenter agree. MICL Eq. 8."""

    iterates: ClassVar[bool] = True
    threshold: Fraction = 0.5
    """The minimum IoU of two boxes that agree."""

    def select(self, images: Sequence[Candidates], random: np.random.Generator) -> list[Detections]:
        return [image.averaged[image.agreement >= self.threshold] for image in images]


@dataclass(frozen=True)
class RandomSubset:
    """Plain multiple instance learning: selects as many pairs as `Agreement` would, at random."""

    iterates: ClassVar[bool] = True
    threshold: Fraction = 0.5
    """The IoU threshold of the `Agreement` that sets the number of pairs."""

    def select(self, images: Sequence[Candidates], random: np.random.Generator) -> list[Detections]:
        easy_count = sum(
            len(easy.labels.unique()) for easy in Agreement(self.threshold).select(images, random)
        )
        image_classes = [image.averaged.labels.unique() for image in images]
        class_counts = [len(classes) for classes in image_classes]
        masks = torch.from_numpy(random.permutation(sum(class_counts)) < easy_count).split(class_counts)
        return [
            image.averaged[torch.isin(image.averaged.labels, classes[mask])]
            for image, classes, mask in zip(images, image_classes, masks, strict=True)
        ]


@dataclass(frozen=True)
class DetectorOnly:
    """Selects all pairs, with the initializer's boxes."""

    iterates: ClassVar[bool] = False

    def select(self, images: Sequence[Candidates], random: np.random.Generator) -> list[Detections]:
        return [image.detector for image in images]


@dataclass(frozen=True)
class SegmenterOnly:
    """Selects all pairs, with the segmenter's boxes."""

    iterates: ClassVar[bool] = False

    def select(self, images: Sequence[Candidates], random: np.random.Generator) -> list[Detections]:
        return [image.segmenter for image in images]
