"""The interface between a run and a training method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from micl.engine.stage import RunContext
from micl.inference.model_directory import Architecture
from micl.pipelines.stage_cache import StageCache
from micl.structures import Detections, Photo, Round

DetectFunction = Callable[[Sequence[Photo]], list[Detections]]
"""Returns the detections of all classes for each image. It is called on every rank."""

RoundHook = Callable[[int, DetectFunction], None]
"""Takes a one-based round number and that round's detector. It returns nothing, so validation metrics cannot
affect training."""


@dataclass(frozen=True)
class PipelineResult:
    """What a run needs to write its model, metrics and report."""

    backbone: str
    """The name of the feature extractor, which the report prints beside the metrics."""
    architecture: Architecture
    network: Any
    detect: DetectFunction
    pseudo_labels: Sequence[Detections]
    """For each training image, the final boxes of its tagged classes."""
    rounds: Sequence[Round] = ()
    suspects: Sequence[tuple[int, int, float]] = ()
    """(image index, class index, confidence) of each tag that is probably wrong, lowest confidence first."""


class Pipeline(Protocol):
    """A method that trains a detector from tagged images. Its methods run on every rank."""

    @property
    def stage_names(self) -> Sequence[str]:
        """The values that `until` accepts."""

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        """Downloads weights and fills the cache for `images`, the training and the evaluation images."""

    def run(self, stages: StageCache, on_round_end: RoundHook) -> PipelineResult:
        """Trains on `stages.context.data`. It is called again to resume, and must skip finished stages."""
