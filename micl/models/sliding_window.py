"""The boosted detector: stumps on gradient histograms, evaluated at every position and scale of an image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn.functional import softsign
from torchvision.ops import nms

from micl.boosting.features import MAX_WINDOW_PIXELS, accumulate_scores, initialize_scores
from micl.boosting.integrals import CELL_SIZE, ORIENTATION_COUNT, IntegralImages, OctaveImages
from micl.boosting.stumps import Stumps
from micl.errors import InputError
from micl.structures import Detections

PRE_NMS_TOP_K = 1000
POST_NMS_TOP_K = 100


@dataclass(frozen=True)
class SlidingWindowConfig:
    window: tuple[PositiveInt, PositiveInt] = (68, 68)
    """(width, height) in pixels. It sets the aspect ratio of the boxes and the minimum object size."""
    scales_per_octave: Annotated[int, Field(ge=1, le=40)] = 10
    max_pixels: PositiveInt = 250_000
    """Larger images are downscaled to this area, or up to 8 times as much if they are longer than 2:1."""
    nms: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The IoU threshold of NMS."""

    def __post_init__(self) -> None:
        width, height = self.window
        if (
            width % CELL_SIZE
            or height % CELL_SIZE
            or width * height > min(MAX_WINDOW_PIXELS, self.max_pixels)
        ):
            raise InputError(
                f"scan.window=[{width},{height}]: each side must be a multiple of {CELL_SIZE}, and the area "
                f"at most {min(MAX_WINDOW_PIXELS, self.max_pixels):,} pixels. Try [68,68] or [64,128]."
            )

    def build_pyramid(self, image: Image.Image) -> IntegralImages:
        return OctaveImages(image, self.max_pixels).build_pyramid(self.window, self.scales_per_octave)

    def select_detections(self, pyramid: IntegralImages, logits: np.ndarray) -> Detections:
        """Returns the windows that remain after NMS, by descending score.

        `logits` has one entry per position.
        """
        min_logit = (
            np.partition(logits, -PRE_NMS_TOP_K)[-PRE_NMS_TOP_K] if len(logits) > PRE_NMS_TOP_K else -np.inf
        )
        positions = np.flatnonzero(logits >= max(min_logit, np.finfo(np.float32).min))
        positions = positions[np.argsort(-logits[positions], kind="stable")[:PRE_NMS_TOP_K]]
        boxes = torch.from_numpy(pyramid.get_boxes(positions, self.window))
        scores = torch.from_numpy(logits[positions])
        keep = nms(boxes, scores, self.nms)[:POST_NMS_TOP_K]
        # A sigmoid would round every logit above 17 to 1, and lose their order.
        return Detections(boxes[keep], (1 + softsign(scores[keep])) / 2, torch.zeros_like(keep))


@dataclass(frozen=True)
class SlidingWindowArchitecture:
    scan: SlidingWindowConfig
    stumps: PositiveInt

    def build(self, class_count: int) -> "WindowDetector":
        return WindowDetector(self.scan, np.zeros((1, 5), np.int64), Stumps.zeros(self.stumps, 0.0))


class WindowDetector(nn.Module):
    """A single-class sliding-window detector. It always runs on the CPU."""

    features: torch.Tensor
    thresholds: torch.Tensor
    steps: torch.Tensor
    intercept: torch.Tensor

    def __init__(self, scan: SlidingWindowConfig, features: np.ndarray, stumps: Stumps) -> None:
        """Stores `stumps` and the rows of `features` (D, 5) that they use."""
        super().__init__()
        self.architecture = SlidingWindowArchitecture(scan, len(stumps))
        self.register_buffer("features", torch.tensor(features[stumps.features]))
        self.register_buffer("thresholds", torch.tensor(stumps.thresholds))
        self.register_buffer("steps", torch.tensor(stumps.steps))
        self.register_buffer("intercept", torch.tensor(float(stumps.intercept)))
        self.register_load_state_dict_post_hook(WindowDetector._validate_features)

    def _validate_features(self, _: Any) -> None:
        """Rejects out-of-range features in a loaded state dict, because the scan has no bounds checks."""
        cells = [side // CELL_SIZE for side in self.architecture.scan.window]
        if (self.features < 0).any() or (
            self.features > torch.tensor([ORIENTATION_COUNT - 1, *cells, *cells])
        ).any():
            raise ValueError("a feature lies outside the window")

    def place(self, trainer_config: Any) -> None:
        """Does nothing, because the scan runs on the CPU."""

    def detect(self, images: Sequence[Image.Image]) -> list[Detections]:
        pyramids = map(self.architecture.scan.build_pyramid, images)
        return [next(self.detect_staged(pyramid, [len(self.steps)])) for pyramid in pyramids]

    def detect_staged(self, pyramid: IntegralImages, stump_counts: Sequence[int]) -> Iterator[Detections]:
        """Yields the detections of the first n stumps, for each n in the ascending `stump_counts`."""
        config = self.architecture.scan
        stumps = Stumps(
            np.arange(len(self.steps)), self.thresholds.numpy(), self.steps.numpy(), self.intercept.item()
        )
        logits = initialize_scores(pyramid, config.window, stumps.intercept)
        for start, stop in zip([0, *stump_counts], stump_counts, strict=False):
            accumulate_scores(pyramid, config.window, self.features.numpy(), stumps[start:stop], logits)
            yield config.select_detections(pyramid, logits)
