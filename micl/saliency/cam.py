"""Class activation maps."""

import torch
from torch import Tensor


def compute_cam(features: Tensor, weight: Tensor) -> Tensor:
    """Returns class activation maps (B, C, H, W). MICL Eq. 2.

    `features` is (B, K, H, W), and `weight` (C, K) is the linear classifier of a GAP network.
    """
    return torch.einsum("bkhw,ck->bchw", features, weight.to(features.dtype))
