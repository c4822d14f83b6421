"""Splits a class mask into instances by clustering the boxes that its patches predict (their votes)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from micl.ops.boxes import expand_boxes, iou

INITIAL_MODE_COUNT = 60
"""The approximate number of votes that initialize a mean-shift step."""
KERNEL_MIN_IOU = 0.3
"""The mean-shift kernel is zero for votes with a lower IoU."""
IOU_MARGIN = 0.1
"""A selected mode consumes the votes whose IoU with it is at least `overlap` plus this margin."""
BOX_MARGIN = 0.1
"""How far a patch may lie outside its instance's box, as a fraction of the box size."""


@dataclass(frozen=True)
class VoteClustering:
    overlap: Annotated[float, Field(gt=0, lt=0.9)]
    """Votes with a lower IoU belong to different instances."""
    min_support: Annotated[float, Field(gt=0, le=1)]
    """The minimum support of an instance, as a fraction of the highest support."""
    limit: PositiveInt
    """The maximum number of instances."""

    def __call__(self, votes: Tensor, weights: Tensor, centers: Tensor) -> tuple[np.ndarray, ...]:
        """Clusters the `votes` (N, 4) of one class's patches, given their `weights` (N,) and `centers` (N,
        2).

        Returns the instance boxes (M, 4), each patch's instance index (N,) or -1, and the IoU (N,) of each
        vote with its instance's box.
        """
        initial_modes = votes[:: max(1, len(votes) // INITIAL_MODE_COUNT)]
        kernel = (iou(initial_modes[:, None], votes) - KERNEL_MIN_IOU).clamp(min=0).square() * weights
        modes = kernel @ votes / kernel.sum(1, keepdim=True).clamp(min=1e-12)
        overlaps = iou(modes[:, None], votes)
        affinity, remaining_weights = (overlaps - self.overlap).clamp(min=0).numpy(), weights.numpy().copy()
        is_unassigned = (overlaps < self.overlap + IOU_MARGIN).numpy()
        is_distinct = (iou(modes[:, None], modes) <= self.overlap).numpy()
        selected, support_threshold = list[int](), self.min_support * (affinity @ remaining_weights).max()
        while len(selected) < self.limit:
            support = affinity @ remaining_weights * is_distinct[selected].all(0)
            if selected and support.max() <= support_threshold:
                break
            selected.append(int(support.argmax()))
            remaining_weights *= is_unassigned[selected[-1]]
        expanded = expand_boxes(modes[selected], BOX_MARGIN)[:, None]
        is_inside = ((centers > expanded[..., :2] - 0.5) & (centers < expanded[..., 2:] + 0.5)).all(-1)
        best_iou, instance_ids = (overlaps[selected] * is_inside).max(0)
        return modes[selected].numpy(), torch.where(best_iou > 0, instance_ids, -1).numpy(), best_iou.numpy()
