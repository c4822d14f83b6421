"""The interface of a frozen backbone, whose tokens are computed once per image and then cached."""

from collections.abc import Iterable
from typing import Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn


class Encoder(nn.Module):
    """Maps pixels (B, 3, size, size) uint8 to tokens (B, 1 + side², channels + 1).

    The first token is the class token, and the others are the patch tokens in row-major order. The last
    channel is a per-patch saliency with a mean of 1, such as the class token's attention.
    """

    side: int
    """The number of patches along each axis."""
    channels: int
    top: int
    """The number of trailing feature channels that come from the deepest layer."""

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Moves the module to `device` and casts its parameters to `dtype`.

        Buffers keep their type, because they hold the input normalization. int16 needs dedicated kernels,
        so this default implementation falls back to float32.
        """
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype if dtype.is_floating_point else torch.float32)
        return self.to(device)


class FrozenBackbone(Protocol):
    """A frozen dataclass that builds an `Encoder`. Its fields and weights are the feature cache's key."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """The width and height of the encoder's input, in pixels."""

    def build(self, pretrained: bool = True) -> Encoder: ...


def resize_to_square(images: Iterable[Image.Image], size: int) -> Tensor:
    """Resizes each RGB image to `size` x `size`, and returns the batch (B, 3, size, size) uint8."""
    squares = [
        np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=2)) for image in images
    ]
    return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2)
