"""A frozen backbone and a dense head: the complete model of the `fast` and `best` recipes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from PIL import Image
from torch import Tensor, nn

from micl.backbones.frozen import Encoder, FrozenBackbone, resize_to_square
from micl.config.components import Partial
from micl.models.custom_head import build_dense_head
from micl.models.dense_head import BoxVoting, DenseHead, DenseHeadConfig
from micl.models.tiling import crop_tiles
from micl.ops.nms import ClusterNMS
from micl.ops.tiles import count_tiles, merge_tile_boxes
from micl.structures import Detections
from micl.utils.devices import TrainerConfig

MIN_SCORE = 1e-5

PaddedDetections = tuple[Tensor, Tensor, Tensor]
"""The boxes (B, D, 4) in cells, scores (B, D) and labels (B, D) of B tiles. Padding has the score 0."""


@dataclass(frozen=True)
class FrozenArchitecture:
    backbone: FrozenBackbone
    layout: DenseHeadConfig
    fusion: BoxVoting
    suppression: ClusterNMS
    head: Partial | None = None
    """A user's module, which replaces the MLP of `layout`."""

    def build(self, class_count: int) -> "FrozenDetector":
        encoder = self.backbone.build(pretrained=False)
        head = build_dense_head(self.layout, self.head, encoder.channels, encoder.side, class_count)
        return FrozenDetector(self, encoder, head)


class FrozenDetector(nn.Module):
    def __init__(self, architecture: FrozenArchitecture, encoder: Encoder, head: DenseHead) -> None:
        super().__init__()
        self.size = architecture.backbone.size
        self.box_voting, self.nms = architecture.fusion, architecture.suppression
        self.encoder, self.head, self.token_dtype = encoder, head, torch.float32

    def place(self, trainer_config: TrainerConfig) -> None:
        self.encoder.place(trainer_config.device, trainer_config.frozen_dtype)
        self.token_dtype = trainer_config.token_dtype
        self.head.to(trainer_config.device)

    def forward(self, pixels: Tensor) -> PaddedDetections:
        """`pixels` are tiles (B, 3, size, size) uint8."""
        return self.detect_tokens(self.encoder(pixels).to(self.token_dtype))

    def detect_tokens(self, tokens: Tensor) -> PaddedDetections:
        """`tokens` are the encoder's output for B tiles."""
        return self.nms(*self.box_voting(self.head, self.head(tokens[:, 1:])))

    def detect(self, images: Sequence[Image.Image]) -> list[Detections]:
        pixels = resize_to_square(chain.from_iterable(map(crop_tiles, images)), self.size)
        # The caller's batch size bounds the activation memory, however many tiles an image has.
        batches = (self(batch.to(self.head.centers.device)) for batch in pixels.split(len(images)))
        return self.postprocess(batches, [image.size for image in images])

    def postprocess(
        self, batches: Iterable[PaddedDetections], sizes: Sequence[tuple[int, int]]
    ) -> list[Detections]:
        """Returns the detections of images of `sizes`. `batches` cover all of their tiles, in order."""
        side, tile_counts = self.head.side, [count_tiles(size) for size in sizes]
        columns = (torch.cat(column).cpu().split(tile_counts) for column in zip(*batches, strict=True))
        results = []
        for boxes, scores, labels, size in zip(*columns, sizes, strict=True):
            if len(boxes) > 1:
                results.append(Detections(*self.merge_tiles(boxes, scores, labels, torch.tensor(size))))
            else:
                detections = Detections(boxes[0], scores[0], labels[0])[scores[0] > MIN_SCORE]
                results.append(detections.rescale((side, side), size).clip(size))
        return results

    def merge_tiles(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Maps the `PaddedDetections` of one image's tiles to its boxes in pixels, scores and labels."""
        return merge_tile_boxes(boxes / self.head.side, scores, labels, size, MIN_SCORE)
