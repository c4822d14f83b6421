"""Background saliency: the cells where a classifier's gradient with respect to its features is small."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from micl.structures import PRESENT


def compute_background_saliency(
    probabilities: Tensor, features: Tensor, tags: Tensor, median: bool = False
) -> Tensor:
    """Returns maps (B, H, W) in [0, 1]. The map of an image with no tags is all ones. MICL Eq. 3 and 4.

    `probabilities` (B, C) must be computed from `features` (B, K, H, W) with autograd enabled and without
    batch statistics. The maximum tag count of `tags` (B, C) is read on the host, so CPU `tags` avoid a device
    synchronization. `median` applies SEC's 3 x 3 median filter. The autograd graph is retained.
    """
    present = tags == PRESENT
    ranks = present.cumsum(1) * present
    pass_count = int(ranks.max())
    ranks = ranks.to(probabilities.device)
    foreground = torch.zeros_like(features[:, 0], dtype=torch.float32)
    for rank in range(1, pass_count + 1):
        grad_outputs = (ranks == rank).to(probabilities.dtype)
        (gradient,) = torch.autograd.grad(probabilities, features, grad_outputs, retain_graph=True)
        magnitude = gradient.abs().amax(1).float()
        max_magnitude = magnitude.amax((1, 2), keepdim=True)
        foreground = foreground.maximum(magnitude / max_magnitude.where(max_magnitude > 0, 1))
    return _apply_median_filter(1 - foreground) if median else 1 - foreground


def _apply_median_filter(maps: Tensor) -> Tensor:
    windows = pad(maps, (1, 1, 1, 1), mode="replicate").unfold(1, 3, 1).unfold(2, 3, 1)
    # Unlike `median`, `sort` is allowed on CUDA under `torch.use_deterministic_algorithms`.
    return windows.flatten(3).sort().values[..., 4]
