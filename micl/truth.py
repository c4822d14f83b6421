"""Ground-truth boxes. They are for evaluation only: import-linter keeps this module out of training."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Truth:
    """One image's objects: (N, 4) float32 xyxy boxes, (N,) int64 class indices, (N,) bool difficult flags."""

    boxes: Tensor
    labels: Tensor
    difficult: Tensor
