"""`micl train`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from micl.data.noise import add_false_tags
from micl.inference.predictor import Predictor
from micl.losses.bags import BagCriterion
from micl.pipelines.base import Pipeline
from micl.pipelines.curriculum import Curriculum
from micl.pipelines.roles import Detector, Initializer, Segmenter
from micl.proposals.proposer import Proposer
from micl.runs.inputs import RunInputs
from micl.runs.runner import RunSettings, execute_run


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    """Only `pipeline` is executed. It refers to the components beside it by interpolation."""

    pipeline: Pipeline
    initializer: Initializer | None = None
    segmenter: Segmenter | None = None
    detector: Detector | None = None
    curriculum: Curriculum | None = None
    backbone: Any = None
    loss: BagCriterion | None = None
    """The bag loss of the initializer."""
    proposer: Proposer | None = None
    false_tags: Annotated[float, Field(ge=0, lt=1)] = 0
    """For benchmarks: adds wrong tags until they are this fraction of all positive tags."""

    def read_inputs(self) -> RunInputs:
        inputs = RunInputs.read(self.data)
        if not self.false_tags:
            return inputs
        return replace(inputs, training=add_false_tags(inputs.training, self.false_tags, self.seed))

    def create_pipeline(self, inputs: RunInputs) -> Pipeline:
        return self.pipeline


def run(settings: Settings) -> Predictor | None:
    return execute_run(settings)
