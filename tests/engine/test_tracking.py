"""Loggers and callbacks across stages and resumes. W&B and MLflow stay offline, with telemetry disabled."""

import csv
import json
import struct
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, Logger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import micl
from micl.commands import dispatch
from micl.config.components import Partial
from micl.engine.tracking import Tracker, flatten_scalars, track_run
from micl.errors import InputError
from tests import small_runs
from tests import toy_stage as toy

STAGE_NAMES = ("start/classifier", "round1/detector")
OFFLINE_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_CONSOLE": "off",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture(autouse=True)
def offline_environment(tmp_path, monkeypatch):
    for name, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # MLflow sets it, and this restores it.
    monkeypatch.chdir(tmp_path)


class LoggedRuns(NamedTuple):
    run_ids: set[str]
    points: list[tuple[str, int, float]]
    """The name, step and value of each logged scalar."""

    def get_curves(self):
        curves = defaultdict(list)
        # Files that were created within one second are not listed in the order of their creation.
        for name, step, value in sorted(self.points, key=lambda point: point[1] or 0):
            curves[name].append((step, value))
        return curves


def read_csv_runs(directory):
    paths, points = list(directory.rglob("metrics.csv")), []
    with paths[0].open() as file:
        for row in csv.DictReader(file):
            step = int(row.pop("step"))
            points += [(name, step, float(value)) for name, value in row.items() if value]
    return LoggedRuns(set(map(str, paths)), points)


def read_tensorboard_runs(directory):
    run_directories = {str(path.parent) for path in directory.rglob("events.out.tfevents.*")}
    events = EventAccumulator(min(run_directories)).Reload()
    points = [
        (name, item.step, item.value) for name in events.Tags()["scalars"] for item in events.Scalars(name)
    ]
    return LoggedRuns(run_directories, points)


def read_mlflow_runs(directory):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{quote(str(directory))}/mlflow.db")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert runs[0].info.status == "FINISHED"
    assert runs[0].data.params["seed"] == "0"
    history = [
        item for name in runs[0].data.metrics for item in client.get_metric_history(runs[0].info.run_id, name)
    ]
    points = [(item.key, item.step, item.value) for item in history]
    return LoggedRuns({run.info.run_id for run in runs}, points)


def read_wandb_records(path):
    """Parses a `.wandb` file: a 7-byte header, then protobuf records in the LevelDB log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), 7, b""
    while offset < len(content):
        if (block_remainder := -offset % 32768) < 7:
            offset += block_remainder
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        payload, offset = payload + content[offset + 7 : offset + 7 + length], offset + 7 + length
        if chunk_type in (1, 4):  # A whole record, or its last chunk.
            yield Record.FromString(payload)
            payload = b""


def read_wandb_runs(directory):
    paths = sorted(directory.glob("wandb/offline-run-*/*.wandb"))
    records, points = [record for path in paths for record in read_wandb_records(path)], []
    for record in records:
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        step = row.pop("trainer/global_step", None)
        points += [(name, step, value) for name, value in row.items() if not name.startswith("_")]
    return LoggedRuns({record.run.run_id for record in records if record.HasField("run")}, points)


READERS = {
    "csv": read_csv_runs,
    "tensorboard": read_tensorboard_runs,
    "wandb": read_wandb_runs,
    "mlflow": read_mlflow_runs,
}


def run_toy_pipeline(directory, logger=None, callbacks=None, interrupt=None, **trainer_keys):
    """Trains two stages. `interrupt` is the (stage index, step) at which Ctrl-C arrives."""
    with track_run(logger, callbacks, directory, {"seed": 0, "interrupt": str(interrupt)}) as tracker:
        for index, name in enumerate(STAGE_NAMES):
            stage = toy.make_stage(directory / "stages", name, tracker=tracker, **trainer_keys)
            if interrupt and interrupt[0] == index:
                toy.interrupt_stage(stage, step=interrupt[1])
                raise KeyboardInterrupt
            toy.train_stage(stage)
            tracker.log_metrics({"validation/map": 10.0 + index}, index)
        tracker.log_metrics({"final": {"map": 42.0, "ap": {"猫": 1.0, "犬": 2.0, "..": 3.0}, "name": "a"}}, 0)
        return tracker


def assert_curves_equal_the_loss_files(curves, run_directory):
    paths = list(run_directory.glob("stages/**/losses.csv"))
    assert len(paths) >= 2
    for path in paths:
        with path.open() as file:
            rows = list(csv.DictReader(file))
        for name in rows[0].keys() - {"step", "photos"}:
            expected = [(int(row["step"]), pytest.approx(float(row[name]))) for row in rows]
            assert curves[f"{path.parent.relative_to(run_directory / 'stages')}/{name}"] == expected


@pytest.mark.parametrize("name", READERS)
def test_logger_holds_one_run_with_every_curve_once_across_resumes(tmp_path, name):
    if name in ("wandb", "mlflow"):
        pytest.importorskip(name)
    directory = tmp_path / "run é%2F?"
    logger = dispatch.load_settings("train", [f"logger={name}", "out=run"], {}).logger
    for interrupt in (0, 4), (1, 2), (1, 7):
        with pytest.raises(KeyboardInterrupt):
            run_toy_pipeline(directory, logger, interrupt=interrupt)
        time.sleep(name == "wandb")  # It names a session's directory by the second in which it starts.
    (directory / "stages/round1/detector/checkpoint.pt").unlink()  # As after SIGKILL, logged steps repeat.
    run_toy_pipeline(directory, logger)

    runs = READERS[name](directory / "logs")
    curves = runs.get_curves()
    assert len(runs.run_ids) == 1
    assert_curves_equal_the_loss_files(curves, directory)
    assert (curves["validation/map"], curves["final/map"]) == ([(0, 10), (1, 11)], [(0, 42)])
    assert sorted(value for key, _, value in runs.points if key.startswith("final/ap/")) == [1, 2, 3]
    assert {path.name for path in tmp_path.iterdir()} <= {directory.name, "wandb-home"}


@pytest.mark.slow
def test_wandb_and_mlflow_each_hold_one_run_of_a_resumed_two_rank_job(tmp_path):
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    directory = tmp_path / "run"
    overrides = [
        *small_runs.make_overrides(tmp_path, small_runs.FAST),
        "logger=[wandb,mlflow]",
        "curriculum.max_rounds=1",
    ]
    micl.train(*overrides, "until=start", out=directory)
    micl.train(*overrides, "trainer.devices=2", "callbacks=lr_monitor", out=directory)
    final_map = json.loads((directory / "metrics.json").read_bytes())["map"]
    for name in "wandb", "mlflow":
        runs = READERS[name](directory / "logs")
        assert len(runs.run_ids) == 1
        assert_curves_equal_the_loss_files(runs.get_curves(), directory)
        assert [value for _, value in runs.get_curves()["final/map"]] == [pytest.approx(final_map)]


class RecordingLogger(Logger):
    name, version = "recording", 0

    def __init__(self):
        super().__init__()
        self.names, self.hyperparameters, self.statuses = set(), [], []

    def log_metrics(self, metrics, step=None):
        self.names |= metrics.keys()

    def log_hyperparams(self, params):
        self.hyperparameters.append(params)

    def finalize(self, status):
        self.statuses.append(status)


def test_several_loggers_receive_the_metrics_and_are_finalized_once(tmp_path):
    instance = RecordingLogger()
    tracker = run_toy_pipeline(tmp_path, [instance, Partial(CSVLogger)])
    assert tracker.enabled
    assert instance.names == read_csv_runs(tmp_path / "logs").get_curves().keys()
    assert (instance.hyperparameters, instance.statuses) == ([{"seed": 0, "interrupt": "None"}], ["success"])


def test_run_without_a_logger_writes_no_log_directory(tmp_path):
    assert not run_toy_pipeline(tmp_path / "run", {"csv": None}).enabled
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["stages"]


class StepRecorder(pl.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append([module.stage.name, trainer.global_step])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("keeps_checkpoint", [True, False])
@pytest.mark.parametrize("interrupt", [(0, 4), (0, 11), (1, 0), (1, 11)])
def test_callback_state_spans_the_stages_and_survives_a_resume(tmp_path, interrupt, keeps_checkpoint):
    with suppress(KeyboardInterrupt):
        run_toy_pipeline(tmp_path, callbacks={"recorder": Partial(StepRecorder)}, interrupt=interrupt)
    if not keeps_checkpoint:
        next(tmp_path.rglob("checkpoint.pt")).unlink()
    run_toy_pipeline(tmp_path, callbacks=[recorder := StepRecorder()])
    assert recorder.steps == [[name, step] for name in STAGE_NAMES for step in range(1, 13)]


class GradientNormLogger(pl.Callback):
    def __init__(self):
        self.losses = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.log("gradient_norm", module.network[0].weight.grad.norm())

    def on_train_batch_end(self, trainer, module, *_):
        metrics = trainer.callback_metrics
        assert metrics["gradient_norm"] > 0
        assert torch.isclose(metrics["loss"], metrics["loss/all"] + metrics["loss/positive"])
        self.losses.append(float(metrics["loss/all"]))


@pytest.mark.parametrize("logger", [None, Partial(CSVLogger)], ids=["no logger", "csv"])
def test_callbacks_log_and_read_metrics_and_monitor_the_lr_across_a_resume(tmp_path, logger):
    callbacks = [reader := GradientNormLogger(), LearningRateMonitor("step")]
    with suppress(KeyboardInterrupt):
        run_toy_pipeline(tmp_path, logger, callbacks, interrupt=(0, 7), log_every_n_steps=4)
    run_toy_pipeline(tmp_path, logger, callbacks, log_every_n_steps=4)

    stage = toy.make_stage(tmp_path / "stages", STAGE_NAMES[0])
    assert reader.losses[:12] == pytest.approx(
        [float(row["loss/all"]) for row in toy.read_loss_rows(stage)], 1e-4
    )
    prefix = f"{stage.name}/" if logger else ""
    curves = (read_csv_runs(tmp_path) if logger else read_tensorboard_runs(stage.directory)).get_curves()
    expected = [
        (step, pytest.approx(0.01 * toy.make_schedule().get_lr_factor(step, 12))) for step in (3, 7, 11)
    ]
    assert curves[f"{prefix}lr-AdamW"] == expected
    assert [step for step, _ in curves[f"{prefix}gradient_norm"]] == [3, 7, 11]


def test_lightnings_model_checkpoint_saves_the_network(tmp_path):
    callback = ModelCheckpoint(tmp_path / "snapshots", every_n_train_steps=6, save_top_k=-1)
    module = toy.train_stage(toy.make_stage(tmp_path, tracker=Tracker([callback])))
    saved = torch.load(tmp_path / "snapshots/epoch=0-step=12.ckpt")["state_dict"]
    torch.testing.assert_close(saved, module.state_dict())


def test_callback_state_that_could_not_be_loaded_is_rejected_when_it_is_saved(tmp_path):
    class PathState(pl.Callback):
        def state_dict(self):
            return {"path": Path("a")}

    with pytest.raises(InputError, match=r"PathState\.state_dict"):
        run_toy_pipeline(tmp_path, callbacks=PathState())


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"logger": Partial(StepRecorder)}, "StepRecorder is not a subclass of Logger"),
        ({"callbacks": Partial(CSVLogger)}, "CSVLogger is not a subclass of Callback"),
        ({"callbacks": Partial(pl.callbacks.EarlyStopping)}, "EarlyStopping cannot be constructed.*monitor"),
    ],
)
def test_invalid_logger_or_callback_is_rejected_before_training(tmp_path, components, message):
    with pytest.raises(InputError, match=message):
        run_toy_pipeline(tmp_path / "run", **components)
    assert not (tmp_path / "run").exists()


def test_only_numbers_are_logged():
    metrics = {"a": {"b": 1, "c": None}, "d": torch.ones(1), "e": torch.ones(2), "f": "text", "g": [1]}
    assert flatten_scalars(metrics) == {"a/b": 1.0, "d": 1.0}
