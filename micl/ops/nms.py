"""Non-maximum suppression on fixed-shape tensors, so that it can be batched and exported to ONNX."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from micl.ops.boxes import iou

PRE_NMS_TOP_K = 256
"""The number of highest-scoring (box, class) pairs that enter NMS."""
ITERATION_COUNT = 6
"""Cluster-NMS (Zheng et al., 2020) equals greedy NMS unless a chain of overlaps is longer than this."""


@dataclass(frozen=True)
class ClusterNMS:
    overlap: Annotated[float, Field(gt=0, le=1)]
    """A box is suppressed if its IoU with a higher-scoring box of its class exceeds this threshold."""
    limit: PositiveInt
    """The maximum number of detections per image."""
    decay: NonNegativeFloat = 0
    """Soft-NMS (Bodla et al., 2017): each higher-scoring kept box scales the score by exp(-decay * IoU²)."""

    def __call__(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns boxes (B, D, 4), scores (B, D) and labels (B, D) by descending score. Padding has score 0.

        `boxes` is (B, R, 4), and `scores` is (B, R, C).
        """
        class_count = scores.shape[2]
        scores, flat_indices = scores.flatten(1).topk(min(PRE_NMS_TOP_K, scores.shape[1] * class_count))
        box_indices, labels = flat_indices // class_count, flat_indices % class_count
        overlaps = iou(boxes[:, :, None], boxes[:, None])
        overlaps = overlaps.gather(1, box_indices[..., None].expand(-1, -1, boxes.shape[1]))
        overlaps = overlaps.gather(2, box_indices[:, None].expand(-1, box_indices.shape[1], -1))
        overlaps = overlaps * (labels[:, :, None] == labels[:, None])
        boxes = boxes.gather(1, box_indices[..., None].expand(-1, -1, 4))

        suppresses, keep = (overlaps > self.overlap).float().triu(1), torch.ones_like(scores)
        for _ in range(ITERATION_COUNT):
            keep = ((keep[:, None] @ suppresses)[:, 0] == 0).float()
        if self.decay:
            squared_overlaps, hard_keep = overlaps.square().triu(1), keep
            for _ in range(ITERATION_COUNT):  # A decayed box contributes proportionally less decay.
                keep = hard_keep * (-self.decay * (keep[:, None] @ squared_overlaps)[:, 0]).exp()
        scores, order = (scores * keep).topk(min(self.limit, scores.shape[1]))
        return boxes.gather(1, order[..., None].expand(-1, -1, 4)), scores, labels.gather(1, order)
