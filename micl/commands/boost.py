"""`micl boost`."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from micl.boosting.bag_sampler import BagSampler
from micl.boosting.gradient_boosting import GradientBoosting
from micl.data.cache import hash_file
from micl.data.one_class import OneClass
from micl.data.seed_boxes import read_seed_boxes
from micl.errors import InputError
from micl.inference.predictor import Predictor
from micl.models.sliding_window import SlidingWindowConfig
from micl.pipelines.boosting import BoostingMethod, BoostingPipeline, NegativeSampler
from micl.proposals.proposer import Proposer
from micl.runs.inputs import RunInputs
from micl.runs.runner import RunSettings, execute_run
from micl.utils.devices import TrainerConfig


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    seed: NonNegativeInt
    class_name: str
    """The one class to detect."""
    method: BoostingMethod
    seed_boxes: Path | None
    """A COCO file of boxes in training images. Without it, training reads no box."""
    pool: PositiveInt
    """The number of random features that are computed for each window."""
    scan: SlidingWindowConfig
    bags: BagSampler
    negatives: NegativeSampler
    descent: GradientBoosting
    proposer: Proposer
    trainer: TrainerConfig = field(default_factory=lambda: TrainerConfig("cpu"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method.supervised_boxes and self.seed_boxes is None:
            raise InputError("method=logitboost is the supervised baseline, and needs seed_boxes=FILE.")

    def read_inputs(self) -> RunInputs:
        return RunInputs.read(OneClass(self.data, self.class_name))

    def create_pipeline(self, inputs: RunInputs) -> BoostingPipeline:
        return BoostingPipeline(
            self.method,
            read_seed_boxes(self.seed_boxes, inputs.training) if self.seed_boxes else [],
            self.scan,
            self.bags,
            self.negatives,
            self.descent,
            self.pool,
            self.proposer,
        )

    def hash_training_files(self, inputs: RunInputs) -> list[str]:
        return inputs.training_hashes + ([hash_file(self.seed_boxes)] if self.seed_boxes else [])


def run(settings: Settings) -> Predictor | None:
    return execute_run(settings)
