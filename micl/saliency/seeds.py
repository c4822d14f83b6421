"""Thresholds saliency maps into the seed labels that train a segmenter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from micl.errors import InputError
from micl.structures import BACKGROUND, UNLABELED


@dataclass(frozen=True)
class SeedRule:
    object_threshold: float
    """The foreground threshold, as a fraction of each class's maximum."""
    background_threshold: float
    min_background_fraction: float
    """`background_threshold` is lowered until at least this fraction of the cells is background."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise InputError(f"The seed parameter {name}={value} must be between 0 and 1.")

    def background(self, saliency: Tensor) -> Tensor:
        """Returns the seed mask (H, W) of the background map `saliency` (H, W).

        Tied cells are all included.
        """
        seeds = saliency >= self.background_threshold
        min_count = math.ceil(self.min_background_fraction * saliency.numel())
        return seeds | (saliency >= saliency.flatten().topk(min_count).values[-1]) if min_count else seeds

    def __call__(self, saliency: Tensor, classes: Tensor, background: Tensor) -> Tensor:
        """Returns a label map (H, W) from the `saliency` (K, H, W) of `classes` (K,) and `background` (H, W).

        Foreground takes precedence over background, and the class with fewer seeds over other classes, as in
        SEC. A map with no positive value yields no seeds.
        """
        labels = torch.where(background, BACKGROUND, UNLABELED)
        if len(classes):
            seeds = (saliency >= self.object_threshold * saliency.amax((1, 2), keepdim=True)) & (saliency > 0)
            areas = seeds.sum((1, 2), keepdim=True).where(seeds, background.numel() + 1)
            labels = (classes.to(labels.device)[areas.argmin(0)] + 1).where(seeds.any(0), labels)
        return labels.to(torch.int16)
