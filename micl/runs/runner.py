"""Executes a pipeline in a run directory. `train` and `boost` share it."""

import json
import shutil
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from micl.data.cache import ArrayCache
from micl.data.source import Source
from micl.distributed import collectives
from micl.distributed.launch import launch
from micl.distributed.memory import track_peak_memory
from micl.engine.stage import RunContext
from micl.engine.tracking import CallbacksConfig, LoggerConfig, Tracker, track_run
from micl.errors import InputError, make_unknown_name_error
from micl.evaluation.metrics import score_detections
from micl.inference.predictor import Predictor
from micl.pipelines.base import DetectFunction, Pipeline
from micl.pipelines.stage_cache import StageCache, StopAfterStage
from micl.runs.artifacts import REPORT_FILE, print_summary, write_run_artifacts
from micl.runs.directory import CONFIG_FILE, METRICS_FILE, lock_run_directory
from micl.runs.inputs import RunInputs
from micl.utils import progress
from micl.utils.devices import TrainerConfig

FAST_DEV_RUN_DIRECTORY = ".fast_dev_run"
"""`trainer.fast_dev_run` writes to this subdirectory of `out`, so no real run reuses its stages."""


@dataclass(frozen=True, kw_only=True)
class RunSettings(ABC):
    """The config keys of every command that trains."""

    data: Source
    out: Path
    """The run directory. The same command resumes the run in it."""
    seed: int
    """On the same CPU and world size, the same seed gives the same bytes."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    store: ArrayCache = field(default_factory=ArrayCache)
    logger: LoggerConfig = None
    callbacks: CallbacksConfig = None
    from_: Path | None = None
    """A run whose stages are copied for as long as the data, the seed and the configs match."""
    until: str | None = None
    """The stage to stop after, such as `start` or `round1/detector`."""

    def __post_init__(self) -> None:
        if self.from_ is not None and not (self.from_ / CONFIG_FILE).is_file():
            raise InputError(
                f"from={self.from_} has no {CONFIG_FILE}. Set it to the `out` of an earlier run."
            )

    @abstractmethod
    def read_inputs(self) -> RunInputs:
        """Reads and checks the data set. It is called on rank 0 only."""

    @abstractmethod
    def create_pipeline(self, inputs: RunInputs) -> Pipeline: ...

    def hash_training_files(self, inputs: RunInputs) -> list[str]:
        """Returns the hash of every file that training reads. A resume requires the same hashes."""
        return inputs.training_hashes

    def create_context(self, inputs: RunInputs) -> RunContext:
        return RunContext(inputs.training, self.seed, self.trainer, self.store, inputs.image_hashes)


def execute_run(settings: RunSettings) -> Predictor | None:
    """Starts or resumes the run on all ranks. Returns its detector, or None if `until` stopped it."""
    if settings.trainer.fast_dev_run:
        settings = replace(settings, out=settings.out / FAST_DEV_RUN_DIRECTORY)
    launch(settings.trainer, partial(_execute_on_rank, settings))
    if not (settings.out / METRICS_FILE).exists():
        return None
    print_summary(_read_metrics(settings.out), settings.out / REPORT_FILE)
    return Predictor.load(settings.out, settings.trainer, allow_custom_code=True)


def _execute_on_rank(settings: RunSettings) -> None:
    start_time, out = time.monotonic(), settings.out
    with track_peak_memory() as get_peak_memory:
        inputs = collectives.run_on_rank_zero(settings.read_inputs)
        pipeline = settings.create_pipeline(inputs)
        if settings.until is not None and settings.until not in pipeline.stage_names:
            raise make_unknown_name_error("stage", settings.until, pipeline.stage_names)
        collectives.run_on_rank_zero(lambda: _remove_fast_dev_run(settings))
        training_hashes = settings.hash_training_files(inputs)
        with lock_run_directory(
            out, settings, inputs.training, training_hashes, inputs.scoring_hash
        ) as config:
            if collectives.run_on_rank_zero((out / METRICS_FILE).exists):
                return
            with track_run(settings.logger, settings.callbacks, out, config) as tracker:
                context = replace(settings.create_context(inputs), tracker=tracker)
                pipeline.prepare(context, inputs.images)
                stages = StageCache(context, out, settings.from_, settings.until)
                try:
                    result = pipeline.run(stages, partial(_log_validation_map, tracker, inputs))
                except StopAfterStage:
                    progress.log_info(
                        f"Stopped after {settings.until}. To resume, run again without `until`."
                    )
                    return
                write_run_artifacts(out, inputs, result, start_time, get_peak_memory)
                collectives.run_on_rank_zero(lambda: tracker.log_metrics({"final": _read_metrics(out)}))


def _remove_fast_dev_run(settings: RunSettings) -> None:
    directory = settings.out if settings.trainer.fast_dev_run else settings.out / FAST_DEV_RUN_DIRECTORY
    if directory.is_dir():
        shutil.rmtree(directory)


def _log_validation_map(
    tracker: Tracker, inputs: RunInputs, round_number: int, detect: DetectFunction
) -> None:
    """Scores a round's detector on the evaluation images. That costs a pass, so it needs a logger."""
    if tracker.enabled and inputs.evaluation and inputs.evaluation_ground_truth is not None:
        detections, classes = detect(inputs.evaluation.photos), inputs.evaluation.classes
        metrics = score_detections(
            detections, inputs.evaluation_ground_truth, classes, inputs.eleven_point, False
        )
        tracker.log_metrics({"validation/map": metrics["map"]}, round_number)


def _read_metrics(directory: Path) -> dict[str, Any]:
    return json.loads((directory / METRICS_FILE).read_bytes())
