"""Fully convolutional networks: the GAP classifier of CAM, and DeepLab LargeFOV."""

import torch
from torch import Tensor, nn

from micl.backbones.vgg import DEPTH, VGG16, Trunk, VGGConfig, init_kaiming, init_normal


class DenseBody(nn.Module):
    """VGG16 with fc6 and fc7 as convolutions."""

    def __init__(self, backbone: VGG16, layout: VGGConfig) -> None:
        super().__init__()
        self.trunk = Trunk(backbone, layout)
        fc6 = nn.Conv2d(
            self.trunk.channels, layout.width, layout.kernel, padding="same", dilation=layout.dilation
        )
        self.fc6, self.fc7 = init_kaiming(fc6), init_kaiming(nn.Conv2d(layout.width, layout.width, 1))
        self.dropout = nn.Dropout(layout.dropout)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Tensor) -> Tensor:
        """Maps the inputs of `Trunk` to fc7 (B, width, H, W)."""
        return self.forward_from(self.trunk(inputs), DEPTH)

    def forward_from(self, features: Tensor, depth: int) -> Tensor:
        """Maps the output of `depth` convolutions to fc7."""
        x = self.trunk.forward_pool5(self.trunk.forward_layers(features, depth))
        return self.dropout(self.fc7(self.dropout(self.fc6(x).relu_())).relu_())


class GAPNetwork(nn.Module):
    """A classifier with global average pooling before one linear layer (Zhou et al., 2016)."""

    def __init__(self, backbone: VGG16, layout: VGGConfig, class_count: int) -> None:
        super().__init__()
        self.body = DenseBody(backbone, layout)
        self.fc8 = init_normal(nn.Linear(layout.width, class_count))

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns logits (B, C)."""
        return self.forward_from(self.body.trunk(inputs), DEPTH)

    def forward_from(self, features: Tensor, depth: int) -> Tensor:
        """Maps the output of `depth` convolutions to logits (B, C)."""
        return self.fc8(self.body.forward_from(features, depth).mean((2, 3))).float()


class DeepLab(nn.Module):
    """The semantic segmentation network of Chen et al. (2015)."""

    def __init__(self, backbone: VGG16, layout: VGGConfig, class_count: int) -> None:
        super().__init__()
        self.body = DenseBody(backbone, layout)
        self.fc8 = init_normal(nn.Conv2d(layout.width, 1 + class_count, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns logits (B, 1 + C, H, W). Channel 0 is the background."""
        return self.fc8(self.body(inputs)).float()
