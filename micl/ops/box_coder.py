"""The box regression parameterization of R-CNN (Girshick et al., 2014), for xyxy boxes."""

import math

import torch
from torch import Tensor

CENTER_STD, SIZE_STD = 0.1, 0.2
"""Offsets are divided by these, which gives them about unit variance."""
MAX_LOG_SCALE = math.log(1000 / 16)


def encode_boxes(rois: Tensor, targets: Tensor) -> Tensor:
    """Returns the offsets (..., 4) that map `rois` (..., 4) onto `targets` (..., 4)."""
    (center, size), (target_center, target_size) = _to_center_size(rois), _to_center_size(targets)
    shift, log_scale = (target_center - center) / size, (target_size / size).log()
    return torch.cat([shift / CENTER_STD, log_scale / SIZE_STD], -1)


def decode_boxes(rois: Tensor, offsets: Tensor) -> Tensor:
    """Inverts `encode_boxes`. `rois` and `offsets` broadcast."""
    center, size = _to_center_size(rois)
    center = center + offsets[..., :2] * CENTER_STD * size
    size = size * (offsets[..., 2:] * SIZE_STD).clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([center - size / 2, center + size / 2], -1)


def _to_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
