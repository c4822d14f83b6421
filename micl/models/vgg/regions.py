"""Networks that pool regions of interest (RoIs): the image classifier, the MSC detector and Fast R-CNN.

RoIs are normalized xyxy boxes, in fractions of the image's width and height, so they fit any input size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_max_pool2d, pad

from micl.backbones.vgg import DEPTH, VGG16, Trunk, VGGConfig, init_kaiming, init_normal
from micl.models.msc import MSCHead
from micl.ops.pooling import roi_max_pool

ImageBatch = Tensor | Sequence[Tensor]
"""Inputs of `Trunk`: one tensor (B, K, H, W), or B tensors (K, H, W) whose sizes may differ."""


class RegionBody(nn.Module):
    """VGG16 with RoI pooling instead of pool5."""

    def __init__(self, backbone: VGG16, layout: VGGConfig) -> None:
        super().__init__()
        self.trunk, self.kernel = Trunk(backbone, layout), layout.kernel
        self.fc6 = init_kaiming(nn.Linear(self.trunk.channels * layout.kernel**2, layout.width))
        self.fc7 = init_kaiming(nn.Linear(layout.width, layout.width))
        self.dropout = nn.Dropout(layout.dropout)

    def forward(self, inputs: ImageBatch, rois: Sequence[Tensor]) -> Tensor:
        """Returns fc7 (total RoIs, width), for each image's `rois` (R, 4), concatenated in image order."""
        if isinstance(inputs, Tensor):
            return self.forward_fc(self.pool_rois(self.trunk(inputs), rois))
        # Padding images to one size would make an image's features depend on the rest of its batch.
        pooled = [
            self.pool_rois(self.trunk(image[None]), [boxes])
            for image, boxes in zip(inputs, rois, strict=True)
        ]
        return self.forward_fc(torch.cat(pooled))

    def pool_rois(self, features: Tensor, rois: Sequence[Tensor]) -> Tensor:
        """Maps conv5_3 (B, K, H, W) and each image's `rois` (R, 4) to (total RoIs, K, kernel, kernel)."""
        height, width = features.shape[2:]
        indexed_rois = torch.cat([pad(boxes, (1, 0), value=index) for index, boxes in enumerate(rois)])
        indices, x1, y1, x2, y2 = indexed_rois.unbind(1)
        # RoI pooling includes the right and bottom coordinates, whereas xyxy boxes exclude them.
        cells = torch.stack([indices, x1 * width, y1 * height, x2 * width - 1, y2 * height - 1], 1)
        return roi_max_pool(features, cells, self.kernel, 1.0)

    def forward_fc(self, pooled: Tensor) -> Tensor:
        """Maps pooled features (R, K, kernel, kernel) to fc7 (R, width)."""
        return self.dropout(self.fc7(self.dropout(self.fc6(pooled.flatten(1)).relu_())).relu_())


class Classifier(nn.Module):
    """An image classifier that pools the whole image as one RoI. At 224 x 224 it is the original VGG16."""

    def __init__(self, backbone: VGG16, layout: VGGConfig, class_count: int) -> None:
        super().__init__()
        self.body = RegionBody(backbone, layout)
        self.fc8 = init_normal(nn.Linear(layout.width, class_count))

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns logits (B, C)."""
        return self.forward_from(self.body.trunk(inputs), DEPTH)

    def forward_from(self, features: Tensor, depth: int) -> Tensor:
        """Maps the output of `depth` convolutions to logits (B, C)."""
        pooled = adaptive_max_pool2d(self.body.trunk.forward_layers(features, depth), self.body.kernel)
        return self.fc8(self.body.forward_fc(pooled)).float()


class MSCNetwork(nn.Module):
    """MICL Figure 2."""

    def __init__(
        self, backbone: VGG16, layout: VGGConfig, class_count: int, class_softmax: bool = False
    ) -> None:
        super().__init__()
        self.body = RegionBody(backbone, layout)
        self.head = MSCHead(layout.width, class_count, class_softmax)
        init_normal(self.head.saliency)
        init_normal(self.head.classification)

    def init_from_classifier(self, classifier: Classifier, copy_head: bool = True) -> None:
        self.body.load_state_dict(classifier.body.state_dict())
        if copy_head:
            self.head.classification.load_state_dict(classifier.fc8.state_dict())

    def forward(self, inputs: ImageBatch, rois: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Returns each image's log-odds of p(c; r) and log h(c; r), both (C, R)."""
        return list(map(self.head, self.body(inputs, rois).split([len(boxes) for boxes in rois])))


class FastRCNN(nn.Module):
    """The detector of Girshick (2015)."""

    def __init__(self, backbone: VGG16, layout: VGGConfig, class_count: int) -> None:
        super().__init__()
        self.body = RegionBody(backbone, layout)
        self.scores = init_normal(nn.Linear(layout.width, 1 + class_count))
        self.offsets = init_normal(nn.Linear(layout.width, 4 * class_count), std=0.001)

    def forward(self, inputs: ImageBatch, rois: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.forward_heads(self.body(inputs, rois))

    def forward_heads(self, fc7: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits (R, 1 + C), where column 0 is the background, and box offsets (R, C, 4)."""
        return self.scores(fc7).float(), self.offsets(fc7).float().unflatten(1, (-1, 4))
