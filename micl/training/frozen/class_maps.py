"""Batched maps of each image's tagged classes, padded because their number K differs between images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from micl.saliency.maps import normalize_by_max
from micl.saliency.random_walk import RandomWalk


def get_inference_batch_size(device: torch.device) -> int:
    """Returns the number of images per batch for a head that runs without gradients."""
    return 4 if device.type == "cpu" else 32


def gather_class_maps(maps: Tensor, classes: Sequence[Tensor], fill_value: float = 0) -> Tensor:
    """Selects each image's `classes` from `maps` (B, N, C). Returns (B, N, K), padded with `fill_value`."""
    indices = pad_sequence(list(classes), batch_first=True, padding_value=-1).to(maps.device)[:, None]
    selected = maps.gather(2, indices.clamp(min=0).expand(-1, maps.shape[1], -1))
    return selected.masked_fill(indices < 0, fill_value)


def propagate_class_maps(
    walk: RandomWalk, maps: Tensor, features: Tensor, classes: Sequence[Tensor], side: int
) -> list[Tensor]:
    """Applies `walk` to the padded `maps` (B, N, K), with affinities from `features` (B, N, D).

    Returns each image's maps (K, side, side) without the padding, on the CPU and with a maximum of 1.
    """
    propagated = normalize_by_max(walk(maps, features).mT.unflatten(2, (side, side))).cpu()
    return [padded[: len(labels)] for padded, labels in zip(propagated, classes, strict=True)]
