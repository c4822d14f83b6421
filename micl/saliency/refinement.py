"""Upsamples patch-level saliency maps, and aligns them to image edges with a dense CRF."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import interpolate

from micl.ops.crf import DenseCRF


@dataclass(frozen=True)
class MaskRefiner:
    """Attention mixes neighboring tokens, so a thresholded map extends about one patch past the object."""

    crf: DenseCRF
    threshold: Annotated[float, Field(gt=0, lt=1)]
    """The saliency at which a class and the background are equally likely."""
    sharpness: PositiveFloat
    """The inverse temperature of the unary term."""

    def __call__(self, maps: Tensor, pixels: Tensor) -> Tensor:
        """Returns probabilities (1 + K, H, W), background first.

        `maps` (K, h, w) each have a maximum of 1, and `pixels` (3, H, W) range from 0 to 255.
        """
        background = maps.new_full((1, *maps.shape[1:]), self.threshold)
        upsampled = interpolate(torch.cat([background, maps])[None], pixels.shape[1:], mode="bilinear")
        return self.crf(self.sharpness * upsampled.clamp(min=1e-3).log(), pixels[None])[0]
