"""Propagates saliency between patches with similar features."""

from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True)
class RandomWalk:
    steps: NonNegativeInt
    temperature: PositiveFloat

    def __call__(self, maps: Tensor, features: Tensor) -> Tensor:
        """Multiplies `maps` (B, N, K) by the transition matrix `steps` times.

        The matrix is the softmax of the cosine similarities of the centered `features` (B, N, D), divided by
        `temperature`.
        """
        if self.steps:
            directions = normalize(features - features.mean(1, keepdim=True), dim=2)
            transition = ((directions / self.temperature) @ directions.mT).softmax(2)
            for _ in range(self.steps):
                maps = transition @ maps
        return maps
