"""VGG16 (Simonyan and Zisserman, 2015): its convolutions, and its fc6 and fc7 at any size."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, max_pool2d

from micl.backbones.pretrained import create_timm_model
from micl.errors import InputError

BLOCKS = (1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 5)
"""The block number of each convolution, conv1_1 to conv5_3."""
DEPTH = len(BLOCKS)
STRIDE = 16
WIDTH, FC_WIDTH, FC6_KERNEL = 64, 4096, 7
IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
"""For pixel values of 0 to 255."""

Depth = Annotated[int, Field(ge=0, le=DEPTH)]
"""A number of convolutions: 4 ends at conv2_2, 8 at conv4_1 and 13 at conv5_3."""


@dataclass(frozen=True)
class VGG16:
    name: str
    """The weights' name in timm."""
    pretrained: bool = True
    """False starts from random weights and downloads nothing, which suffices to measure speed."""
    width: PositiveInt = WIDTH
    """The channel count of conv1. Pretrained weights require 64."""
    cached: bool = False
    """Cache the output of the frozen convolutions. A flip then applies to that output, not to the image."""

    def __post_init__(self) -> None:
        if self.name.split(".")[0] != "vgg16":
            raise InputError(f"backbone.name={self.name} is not a VGG16. Use one such as vgg16.tv_in1k.")
        if self.pretrained and self.width != WIDTH:
            raise InputError(
                f"backbone.width={self.width} has no pretrained weights. Add backbone.pretrained=false."
            )

    def download_weights(self) -> None:
        if self.pretrained:
            _load_imagenet_model(self.name)

    def init_body(self, body: Any) -> None:
        """Sets the initial weights of `body.trunk`, `body.fc6` and `body.fc7`."""
        self.init_trunk(body.trunk)
        if self.pretrained:
            self._init_fc_layers(body.fc6, body.fc7)

    def init_trunk(self, trunk: "Trunk") -> None:
        if self.pretrained:
            layers = _load_imagenet_model(self.name).features
            convs = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Conv2d))
            trunk.convs.load_state_dict(convs.state_dict())
            return
        # Every network gets the same random weights, so that all can share cached features.
        generator = torch.Generator().manual_seed(0)
        for layer in trunk.convs:
            # torchvision initializes VGG16 by fan-out, which keeps the activations small.
            weight = layer.get_parameter("weight")
            nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu", generator=generator)

    @torch.no_grad()
    def _init_fc_layers(self, fc6: Any, fc7: Any) -> None:
        """Copies ImageNet's fc6 and fc7 into linear or convolutional layers, subsampled to their size."""
        source, width = _load_imagenet_model(self.name).pre_logits, len(fc6.weight)
        kernel = math.isqrt(fc6.weight[0].numel() // source.fc1.in_channels)
        units = torch.arange(width) * FC_WIDTH // width
        # Merged kernel taps are summed, which preserves a unit's response to a constant feature map.
        fc6_weight = adaptive_avg_pool2d(source.fc1.weight[units], kernel) * (FC6_KERNEL / kernel) ** 2
        fc7_weight = source.fc2.weight[units][:, units] * math.sqrt(FC_WIDTH / width)
        for layer, weight, bias in ((fc6, fc6_weight, source.fc1.bias), (fc7, fc7_weight, source.fc2.bias)):
            layer.weight.copy_(weight.reshape(layer.weight.shape))
            layer.bias.copy_(bias[units])


@lru_cache(1)
def _load_imagenet_model(name: str) -> Any:
    return create_timm_model(name, pretrained=True).requires_grad_(False)


@dataclass(frozen=True)
class VGGConfig:
    """The input size and the layer configuration of one VGG16 network."""

    size: Annotated[int, Field(ge=STRIDE)]
    """The short side of the input, in pixels."""
    max_size: Annotated[int, Field(ge=STRIDE)] | None
    """The limit of the long side. None resizes every image to a square of `size`."""
    pools: Literal["vgg", "three", "dilated", "deeplab"]
    """`vgg` has stride 16. The others have stride 8: `three` omits pool4, `dilated` also dilates conv5, and
    `deeplab` dilates conv5 and uses DeepLab's 3 x 3 pooling."""
    frozen: Depth
    """The number of leading convolutions that are not trained."""
    kernel: PositiveInt
    """The kernel size of fc6."""
    dilation: PositiveInt
    """The dilation of fc6, where it is a convolution."""
    width: Annotated[int, Field(ge=1, le=FC_WIDTH)]
    """The number of units of fc6 and fc7."""
    dropout: Annotated[float, Field(ge=0, lt=1)]
    aspect_ratio_step: Annotated[float, Field(ge=1)] = 1
    """Aspect ratios are rounded to a power of this, so that images share a few input sizes. 1 keeps them."""

    def compute_input_size(self, image_size: tuple[int, int], scale: float = 1) -> tuple[int, int]:
        """Returns the (width, height) to which an image is resized. `scale` multiplies both size limits."""
        if self.max_size is None:
            side = max(STRIDE, round(self.size * scale))
            return side, side
        sides: tuple[float, float] = image_size
        if (step := self.aspect_ratio_step) > 1:
            sides = step ** round(math.log(image_size[0] / image_size[1], step)), 1
        scale *= min(self.size / min(sides), self.max_size / max(sides))
        # With multiples of the stride, the feature map covers the image exactly.
        width, height = (STRIDE * max(1, round(side * scale / STRIDE)) for side in sides)
        return width, height


def resize_image(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """Returns `image` at `size` (width, height), as (3, H, W) uint8 in channels-last memory format."""
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))).permute(2, 0, 1)


class Trunk(nn.Module):
    """conv1_1 to conv5_3."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: VGG16, layout: VGGConfig) -> None:
        super().__init__()
        self.pools, self.frozen, self.channels = layout.pools, layout.frozen, 8 * backbone.width
        self.convs = nn.ModuleList()
        in_channels = 3
        for block in BLOCKS:
            out_channels = min(backbone.width << (block - 1), self.channels)
            dilation = 2 if block == 5 and self.pools in ("dilated", "deeplab") else 1
            conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation)
            self.convs.append(init_kaiming(conv))
            in_channels = out_channels
        self.convs[: self.frozen].requires_grad_(False)
        self.convs.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)

    def forward(self, inputs: Tensor, stop: int = DEPTH) -> Tensor:
        """Returns the output of `stop` convolutions.

        `inputs` is uint8 pixels (B, 3, H, W), or the floating-point output of the frozen convolutions.
        """
        if inputs.is_floating_point():
            return self.forward_layers(inputs.float(), self.frozen, stop)
        return self.forward_layers((inputs - self.mean) / self.std, 0, stop)

    def forward_layers(self, x: Tensor, start: int, stop: int = DEPTH) -> Tensor:
        """Maps the output of `start` convolutions to the output of `stop` convolutions."""
        x = x.contiguous(memory_format=torch.channels_last)
        for depth in range(start, stop):
            if depth and BLOCKS[depth] != BLOCKS[depth - 1]:
                x = self._pool_block(x, BLOCKS[depth - 1])
            x = self.convs[depth](x).relu_()
        return x

    def forward_pool5(self, features: Tensor) -> Tensor:
        """Applies DeepLab's pool5 and pool5a. With other `pools`, this is the identity."""
        if self.pools != "deeplab":
            return features
        return avg_pool2d(self._pool_block(features, 5), 3, stride=1, padding=1)

    def _pool_block(self, x: Tensor, block: int) -> Tensor:
        if self.pools == "deeplab":
            return max_pool2d(x, 3, stride=2 if block < 4 else 1, padding=1)
        return x if block == 4 and self.pools != "vgg" else max_pool2d(x, 2)


def init_kaiming(layer: Any) -> Any:
    """Initializes a layer that a ReLU follows (He et al., 2015), and returns it."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    return layer


def init_normal(layer: Any, std: float = 0.01) -> Any:
    """Initializes an output layer with normal weights and zero biases, and returns it."""
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer
