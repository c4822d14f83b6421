"""Fast R-CNN's RoI sampling, regression targets and loss. Girshick (2015), section 2.3."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy, pad, smooth_l1_loss

from micl.config.components import Fraction
from micl.ops.box_coder import encode_boxes
from micl.ops.boxes import box_area, iou
from micl.structures import BACKGROUND, Detections


class RoISample(NamedTuple):
    rois: Tensor
    labels: Tensor
    """(R,): BACKGROUND, or 1 + the class index."""
    offsets: Tensor
    """(R, 4), zero for the background."""


@dataclass(frozen=True)
class RoISampler:
    rois: PositiveInt
    """The maximum number of RoIs sampled per image."""
    foreground_fraction: Fraction
    foreground_iou: Annotated[float, Field(gt=0, le=1)]
    background_iou: Fraction
    """A background RoI's highest IoU with a target is at least this, and below `foreground_iou`."""

    def __call__(self, proposals: Tensor, targets: Detections, generator: np.random.Generator) -> RoISample:
        """Samples from `proposals` (N, 4) and the boxes of `targets`, which must not be empty."""
        candidates = torch.cat([targets.boxes, proposals])
        best_iou, best_target = iou(candidates[:, None], targets.boxes).max(1)

        def sample_indices(eligible: Tensor, count: int) -> Tensor:
            return torch.from_numpy(generator.permutation(eligible.nonzero()[:, 0].numpy())[:count])

        is_foreground = best_iou >= self.foreground_iou
        foreground = sample_indices(is_foreground, round(self.foreground_fraction * self.rois))
        is_background = ~is_foreground & (best_iou >= self.background_iou) & (box_area(candidates) > 0)
        background = sample_indices(is_background, self.rois - len(foreground))
        matched = targets[best_target[foreground]]
        return RoISample(
            candidates[torch.cat([foreground, background])],
            pad(matched.labels + 1, (0, len(background)), value=BACKGROUND),
            pad(encode_boxes(candidates[foreground], matched.boxes), (0, 0, 0, len(background))),
        )


def fast_rcnn_loss(
    logits: Tensor, offsets: Tensor, labels: Tensor, target_offsets: Tensor, ignored: Tensor
) -> dict[str, Tensor]:
    """Returns the `class` and `box` loss of each RoI, both (R,).

    `logits` is (R, 1 + C) and `offsets` is (R, C, 4). `labels` and `target_offsets` come from a `RoISample`.
    `ignored` (R, C) marks the classes that may be in the RoI's image but have no box there. They are excluded
    from the softmax, so that their targets are never trained as background.
    """
    class_offsets = offsets.gather(1, (labels - 1).clamp(min=0)[:, None, None].expand(-1, 1, 4))[:, 0]
    return {
        "class": cross_entropy(logits.masked_fill(pad(ignored, (1, 0)), -math.inf), labels, reduction="none"),
        "box": smooth_l1_loss(class_offsets, target_offsets, reduction="none").sum(1)
        * (labels != BACKGROUND),
    }
