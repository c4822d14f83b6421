"""Small networks on a frozen backbone's tokens. Each processes the patches independently until it pools."""

import math

import torch
from torch import Tensor, nn

from micl.models.msc import MSCHead
from micl.ops.boxes import expand_boxes
from micl.ops.pooling import box_average
from micl.structures import BACKGROUND

PRIOR_LOGIT = -3.0
"""The initial logit of every class."""
CONTEXT_MARGIN = 0.3
"""The width of a box's context region, as a fraction of the box's width or height."""


class Standardize(nn.Module):
    """Maps tokens (..., all channels + 1) to their last `channels` features, with mean 0 and variance 1.

    A few channels of a transformer's middle layers are far larger than the rest, and would dominate them.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))

    def set_statistics(self, mean: Tensor, std: Tensor) -> None:
        """`mean` and `std` cover all of the backbone's channels."""
        self.mean.copy_(mean[-len(self.mean) :])
        self.scale.copy_(1 / std[-len(self.mean) :].clamp(min=1e-3))

    def forward(self, tokens: Tensor) -> Tensor:
        features = tokens[..., -1 - len(self.mean) : -1].to(torch.float32, copy=True)
        return features.sub_(self.mean).mul_(self.scale)


def build_zero_linear(in_features: int, out_features: int, bias: float = 0) -> nn.Linear:
    """Returns a linear layer with zero weights, whose initial output is `bias` for every input."""
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer


class PatchSegmenter(nn.Module):
    """Maps patch tokens (..., channels + 1) to logits (..., 1 + C), with the background first."""

    def __init__(self, channels: int, width: int, class_count: int) -> None:
        super().__init__()
        self.standardize = Standardize(channels)
        output_layer = build_zero_linear(width, 1 + class_count)
        output_layer.bias.data[BACKGROUND] = -PRIOR_LOGIT
        self.layers = nn.Sequential(nn.Linear(channels, width), nn.GELU(), output_layer)

    def forward(self, patches: Tensor) -> Tensor:
        return self.layers(self.standardize(patches))


class PatchClassifier(nn.Module):
    """A linear classifier of patches, with log-sum-exp pooling weighted by the class token's attention.

    With average pooling, the CAM would select a class's context, and the gradient of MICL Eq. 3 would be
    the same at every patch.
    """

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.standardize = Standardize(channels)
        self.linear = build_zero_linear(channels, class_count, PRIOR_LOGIT)

    def forward(self, features: Tensor, cls_attention: Tensor) -> Tensor:
        """Maps standardized `features` (B, N, channels) and `cls_attention` (B, N) to logits (B, C)."""
        log_weights = (cls_attention.float() + 1e-6).log().log_softmax(1)
        return (self.linear(features).float() + log_weights[..., None]).logsumexp(1)

    def classify_tokens(self, tokens: Tensor) -> Tensor:
        """Maps an `Encoder`'s tokens (B, 1 + N, channels + 1) to logits (B, C)."""
        return self(self.standardize(tokens[:, 1:]), tokens[:, 1:, -1])


class PatchMSC(nn.Module):
    """MSC on the patch grid. A box's descriptor is its mean feature and its contrast with its context."""

    def __init__(self, channels: int, width: int, class_count: int) -> None:
        super().__init__()
        self.standardize = Standardize(channels)
        self.reduce = nn.Linear(channels, width)
        self.head = MSCHead(2 * width, class_count)
        nn.init.constant_(self.head.classification.bias, PRIOR_LOGIT)

    def forward(self, patches: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Maps `patches` (B, N, channels + 1) and `boxes` (B, R, 4), in cells, to `MSCHead`'s outputs."""
        side = math.isqrt(patches.shape[1])
        feature_maps = self.reduce(self.standardize(patches)).unflatten(1, (side, side))
        return self.head(torch.cat(compute_box_contrast(feature_maps, boxes), -1))


def compute_box_contrast(maps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean of `maps` (B, H, W, K) in `boxes` (B, R, 4), and that mean minus the context's.

    Both results are (B, R, K).
    """
    all_boxes = torch.cat([boxes, expand_boxes(boxes, CONTEXT_MARGIN)], 1)
    box_mean, expanded_mean = box_average(maps, all_boxes)[:, :, 0, 0].chunk(2, 1)
    area_ratio = (1 + 2 * CONTEXT_MARGIN) ** 2
    return box_mean, (box_mean - expanded_mean) * (area_ratio / (area_ratio - 1))
