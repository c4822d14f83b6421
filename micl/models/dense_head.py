"""The dense detection head, in which every patch predicts class logits and a box, and box voting.

A token encodes its position within its object, so the head processes each token independently. It can
therefore train on a few patches per image, and cannot mistake the outline of a group for that of an object.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import gelu, logsigmoid, pad

from micl.models.patch_heads import PRIOR_LOGIT, Standardize, build_zero_linear
from micl.ops.boxes import compute_cell_centers, iou

REGRESSION_CHANNELS = 8
"""Four edge distances and their four uncertainties."""
VOTING_FRACTION = 0.55
"""Only this fraction of the patches, those with the highest logits, vote. That halves the cost."""
MIN_BOX_SIDE = 0.3
"""The lower bound on a box's width and height in the score, in cells."""
EPSILON = 1e-30


@dataclass(frozen=True)
class DenseOutput:
    """The head's predictions for patches (...)."""

    features: Tensor
    """(..., D): the input of the head's `classify` layer."""
    logits: Tensor
    """(..., C)"""
    log_ltrb: Tensor
    """(..., 4): log(1 + the distance, in cells, to the object's left, top, right and bottom edges)."""
    log_scale: Tensor
    """(..., 4): the log of the expected absolute error of each distance."""

    def decode_boxes(self, centers: Tensor) -> Tensor:
        """Returns the xyxy boxes (..., 4), in cells, of the patches at `centers` (..., 2)."""
        distances = self.log_ltrb.exp() - 1
        return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)


@dataclass(frozen=True)
class DenseHeadConfig:
    width: PositiveInt
    """The number of hidden channels."""
    blocks: NonNegativeInt
    """The number of residual blocks."""


class DenseHead(nn.Module):
    """Standardizes the tokens and decodes the regression. A subclass supplies the trainable layers."""

    centers: Tensor
    classify: nn.Module
    """Maps `DenseOutput.features` to class logits, up to a constant. RoI saliency differentiates it."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("centers", compute_cell_centers(side), persistent=False)
        self.standardize = Standardize(channels)

    def run_layers(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Maps standardized `features` to the input of `classify`, the logits and the raw regression."""
        raise NotImplementedError

    def forward(self, patches: Tensor) -> DenseOutput:
        """`patches` are tokens (B, N, channels + 1)."""
        hidden, logits, regression = self.run_layers(self.standardize(patches))
        log_ltrb, relative_log_scale = regression.float().chunk(2, -1)
        log_ltrb = (log_ltrb + math.log(max(2, self.side / 6))).clamp(max=math.log(2 * self.side))
        log_scale = relative_log_scale.clamp(-6, 6) + log_ltrb.detach() - 1
        return DenseOutput(hidden, logits.float(), log_ltrb, log_scale)


class MLPHead(DenseHead):
    """The default head: a residual MLP."""

    def __init__(self, config: DenseHeadConfig, channels: int, side: int, class_count: int) -> None:
        super().__init__(channels, side)
        width = config.width
        self.reduce = nn.Linear(channels, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width))
            for _ in range(config.blocks)
        )
        self.classify = build_zero_linear(width, class_count, PRIOR_LOGIT)
        self.locate = build_zero_linear(width, REGRESSION_CHANNELS)

    def run_layers(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.reduce(features)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        hidden = gelu(hidden)
        return hidden, self.classify(hidden), self.locate(hidden)


@dataclass(frozen=True)
class BoxVoting:
    """Fuses the boxes that the patches predict, by mean shift, and scores the results."""

    candidates: PositiveInt
    """The number of boxes from which mean shift starts."""
    steps: PositiveInt
    """The number of mean shift iterations."""
    overlap: Annotated[float, Field(ge=0, lt=1)]
    """The IoU with a candidate above which a vote contributes to it."""
    precision_power: NonNegativeFloat
    """A vote's edge is weighted by its expected error raised to minus this power."""
    support_power: NonNegativeFloat
    """The exponent, in the score, of the vote weight per cell of the box."""
    size_power: NonNegativeFloat
    """The exponent, in the score, of the box's fraction of the image."""
    doubt_power: NonNegativeFloat
    """The score is divided by the expected edge error, relative to the box's sides, raised to this power."""

    def __call__(
        self, head: DenseHead, output: DenseOutput, class_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Maps `output`, for all patches of B images, to boxes (B, R, 4) in cells and scores (B, R, C).

        A score is the votes' mean class probability times the three factors above, passed through tanh.
        The classes for which `class_mask` (B, C) is False are excluded.
        """
        side, votes = head.side, output.decode_boxes(head.centers).clamp(0, head.side)
        logits = (
            output.logits if class_mask is None else output.logits.masked_fill(~class_mask[:, None], -1e4)
        )
        objectness = logits.amax(-1)
        candidates = self._select_candidates(objectness, side)
        voting = objectness.topk(math.ceil(VOTING_FRACTION * side**2)).indices
        probabilities = logsigmoid(_gather_rows(logits, voting)).exp()
        class_affinity = logsigmoid(_gather_rows(logits, candidates)).softmax(-1) @ probabilities.mT + 1e-12
        boxes, votes = _gather_rows(votes, candidates), _gather_rows(votes, voting)
        log_scale = _gather_rows(output.log_scale, voting)
        precision = (-self.precision_power * log_scale).exp()
        for _ in range(self.steps):
            excess_iou = (iou(boxes[:, :, None], votes[:, None]) - self.overlap).clamp(min=0)
            weights = excess_iou.square() * class_affinity
            total_precision = (weights @ precision).clamp(min=EPSILON)
            means = weights @ (precision * votes) / total_precision
            boxes = torch.where(total_precision > EPSILON, means, boxes)

        sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=MIN_BOX_SIDE)
        total_weight, areas = (
            weights.sum(-1, keepdim=True).clamp(min=EPSILON),
            sides[..., :1] * sides[..., 1:],
        )
        errors = weights @ (precision * log_scale.exp()) / total_precision
        uncertainty = (errors / sides.repeat(1, 1, 2)).sum(-1, keepdim=True).clamp(min=EPSILON)
        support = total_weight / (1 - self.overlap) ** 2 / areas
        quality = (
            support**self.support_power * (areas / side**2) ** self.size_power / uncertainty**self.doubt_power
        )
        return boxes, (weights @ probabilities / total_weight * quality).tanh()

    def _select_candidates(self, objectness: Tensor, side: int) -> Tensor:
        """Returns the indices (B, R) of the patches with the highest `objectness` (B, side²).

        Each 2 x 2 block gives at most one, so that a single large object cannot take all candidates.
        """
        block_side, padding = (side + 1) // 2, side % 2
        grid = pad(objectness.unflatten(1, (side, side)), (0, padding, 0, padding), value=-1e9)
        blocks = grid.reshape(-1, block_side, 2, block_side, 2).transpose(2, 3).reshape(-1, block_side**2, 4)
        maxima, corner = blocks.max(-1)
        block = maxima.topk(min(self.candidates, block_side**2)).indices
        corner = corner.gather(1, block)
        return (block // block_side * 2 + corner // 2) * side + block % block_side * 2 + corner % 2


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Selects the rows `indices` (B, R) of `values` (B, N, D)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
