"""Selects the pseudo-labeled instances that copy-paste augmentation uses, and crops them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from micl.ops.boxes import iou
from micl.structures import Photo
from micl.training.frozen.canvas import WIDTH
from micl.training.frozen.dense_targets import DenseTargets
from micl.training.frozen.tiles import open_tile

MIN_SOURCE_AREA = 0.05
"""The smallest box of a source instance, as a fraction of the image."""
ANCHOR_AREA_RANGE, MAX_ANCHOR_WIDTH = (0.012, 0.3), 0.5
"""Fractions of the image. An anchor is large enough for an accurate mask, and has space on both sides."""

InstanceIndex = tuple[int, int]
"""The index of an image, and the index of an instance in that image's targets."""


@dataclass(frozen=True)
class SourceImages:
    images: Sequence[Photo]
    targets: Sequence[DenseTargets]
    masks: Sequence[np.ndarray]
    """Label maps of any size."""
    side: int
    """The side of the targets' patch grid."""

    def crop_instance(
        self, image_index: int, instance_index: int, size: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        """Returns the instance as a randomly flipped RGBA array of longer side `size`, and its class."""
        targets, image = self.targets[image_index], open_tile(self.images[image_index], WIDTH)
        label = int(targets.classes[instance_index])
        unit_box = (targets.boxes[instance_index] / self.side).clip(0, 1)
        sides = (unit_box[2:] - unit_box[:2]) * image.size
        width, height = np.ceil(sides * size / sides.max()).astype(int).tolist()

        def resize_region(source: Image.Image) -> np.ndarray:
            box = tuple(unit_box * np.tile(source.size, 2))
            return np.asarray(source.resize((width, height), Image.Resampling.BILINEAR, box))

        alpha = resize_region(Image.fromarray(255 * (self.masks[image_index] == label + 1).astype(np.uint8)))
        # The mask is coarse, so its edge is sharpened and eroded to exclude the source's background.
        alpha = ((alpha - np.float32(112)) * 4).clip(0, 255).astype(np.uint8)
        return np.dstack([resize_region(image), alpha])[:, :: rng.choice([-1, 1])], label


@dataclass(frozen=True)
class InstancePool:
    """The usable instances of one class."""

    sources: Sequence[InstanceIndex]
    """Instances to copy. They are large, overlap none of their class, and touch at most two image borders."""
    anchors: Sequence[InstanceIndex]
    """Instances to paste next to. Each is the only one of its class in its image."""
    sampling_weight: float
    """Grows with the number of the class's small, crowded or truncated instances."""


def build_instance_pools(images: SourceImages) -> list[InstancePool]:
    """Returns a pool for each class that has a source instance."""
    sources = defaultdict[int, list[InstanceIndex]](list)
    anchors = defaultdict[int, list[InstanceIndex]](list)
    hard_counts = Counter[int]()
    for image_index, targets in enumerate(images.targets):
        boxes, same_class = torch.from_numpy(targets.boxes), targets.classes[:, None] == targets.classes
        is_isolated = ((iou(boxes[:, None], boxes).numpy() > 0) & same_class).sum(1) == 1
        at_border = np.hstack([targets.boxes[:, :2] < 0.5, targets.boxes[:, 2:] > images.side - 0.5])
        widths, heights = (targets.boxes[:, 2:] - targets.boxes[:, :2]).T / images.side
        areas = widths * heights
        is_source = (areas >= MIN_SOURCE_AREA) & is_isolated & (at_border.sum(1) <= 2)
        has_space = (
            (ANCHOR_AREA_RANGE[0] < areas) & (areas < ANCHOR_AREA_RANGE[1]) & (widths < MAX_ANCHOR_WIDTH)
        )
        is_anchor = has_space & (same_class.sum(1) == 1) & ~at_border[:, ::2].any(1)
        for instance_index, label in enumerate(targets.classes.tolist()):
            if is_source[instance_index]:
                sources[label].append((image_index, instance_index))
            if is_anchor[instance_index]:
                anchors[label].append((image_index, instance_index))
            hard_counts[label] += not is_source[instance_index]
    return [
        InstancePool(sources[label], anchors[label], math.sqrt(1 + count))
        for label, count in hard_counts.items()
        if sources[label]
    ]
