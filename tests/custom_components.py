"""A backbone, a loss and a policy as a user would write them, outside the package."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from micl.backbones.frozen import Encoder
from micl.distributed import collectives
from micl.losses.bags import CrossEntropy


@dataclass(frozen=True)
class RandomPatches:
    name: str
    size: int
    patch: int = 8

    def build(self, pretrained=True):
        return PatchEncoder(self)


class PatchEncoder(Encoder):
    def __init__(self, backbone):
        super().__init__()
        self.side, self.channels, self.top, self.patch = (
            backbone.size // backbone.patch,
            16,
            16,
            backbone.patch,
        )
        shape = (self.channels, 3, self.patch, self.patch)
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / self.patch
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, pixels):
        centered = (pixels / 128 - 1).to(self.weight.dtype)
        patches = nn.functional.conv2d(centered, self.weight, stride=self.patch).tanh().flatten(2).mT
        return nn.functional.pad(torch.cat([patches.mean(1, keepdim=True), patches], 1), (0, 1), value=1)


@dataclass(frozen=True)
class Tempered(CrossEntropy):
    temperature: float
    trace: Path

    def log_probabilities(self, logits, log_weights):
        (self.trace / f"loss {self.temperature} on rank {collectives.get_rank()}").touch()
        return super().log_probabilities(logits / self.temperature, log_weights)


@dataclass(frozen=True)
class FirstBoxes:
    iterates: ClassVar[bool] = False
    count: int
    trace: Path

    def select(self, images, random):
        (self.trace / f"policy {self.count} on rank {collectives.get_rank()}").touch()
        return [image.detector.top_per_class()[: self.count] for image in images]
