"""The configs that micl ships, and the replay of a run's `config.yaml`."""

import json
import pickle
import re
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import CSVLogger

from micl.cli.main import main
from micl.commands import dispatch
from micl.config import components
from micl.config.arguments import CONFIG_DIRECTORY
from micl.errors import InputError
from micl.training.frozen.detector import DenseDetector

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "release/format1.tar.xz"
ROLES = ("initializer", "segmenter", "detector")


class MinimalDetector:
    def __init__(self, margin: float = 0):
        self.margin = margin

    def __getattr__(self, name):
        """Provides the methods of the detector role."""
        if name.startswith("_") or not hasattr(DenseDetector, name):
            raise AttributeError(name)
        return lambda *arguments: None


def load_settings(*arguments, command="train"):
    return dispatch.load_settings(command, ["out=unused", *map(str, arguments)], {})


def write_run_config(directory, settings):
    config = components.to_config(settings) | {
        "format": 2,
        "training_data": "hash",
        "ranks": [],
        "versions": {},
    }
    del config["_target_"]
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return ["--config-dir", directory, "--config-name", "config"]


def test_no_role_interpolates_the_keys_of_a_role():
    paths = [path for role in ROLES for path in (CONFIG_DIRECTORY / role).glob("*.yaml")]
    assert len(paths) >= 6
    assert not [path for path in paths if re.search(rf"[{{:]({'|'.join(ROLES)})[.}}]", path.read_text())]


@pytest.mark.parametrize("recipe", ["fast", "best", "paper"])
def test_the_detector_can_be_replaced_without_changing_the_other_roles(recipe, tmp_path):
    (tmp_path / "detector").mkdir()
    (tmp_path / "detector/mine.yaml").write_text(f"_target_: {__name__}.MinimalDetector\nmargin: 2")
    default = load_settings(f"recipe={recipe}").pipeline
    for arguments in (
        [f"detector._target_={__name__}.MinimalDetector", "detector.margin=2"],
        ["--config-dir", tmp_path, "detector=mine", "+experiment=table5_subset"],
    ):
        pipeline = load_settings(f"recipe={recipe}", *arguments).pipeline
        assert pipeline.detector.margin == 2
        assert (pipeline.initializer, pipeline.segmenter) == (default.initializer, default.segmenter)


def test_a_shipped_experiment_does_not_set_the_keys_of_a_replaced_role(tmp_path):
    (tmp_path / "detector").mkdir()
    (tmp_path / "detector/mine.yaml").write_text(f"_target_: {__name__}.MinimalDetector")
    assert load_settings("-cd", tmp_path, "detector=mine", "+experiment=paper_tiny").detector.margin == 0


def test_the_collages_of_the_detector_reach_the_splitter(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/off.yaml").write_text("# @package _global_\ndetector: {collages: {share: 0}}")
    for arguments in ["detector.collages.share=0"], ["-cd", tmp_path, "+experiment=off"]:
        pipeline = load_settings(*arguments).pipeline
        assert pipeline.segmenter.splitter.collages == pipeline.detector.collages
        assert pipeline.detector.collages.share == 0


@pytest.mark.parametrize("key", ["curriculum.policy", "curriculum/policy"])
def test_a_nested_group_is_selected_in_a_command_that_extends_another(key):
    assert type(load_settings(f"{key}=random", command="demo").curriculum.policy).__name__ == "RandomSubset"


@pytest.mark.parametrize("key", ["loss", "method.loss", "loss@method.loss"])
def test_the_loss_group_selects_the_loss_of_a_boosting_method(key):
    assert load_settings("class_name=cat", f"{key}=generalized_mean", command="boost").method.loss.order == 5


def test_loggers_are_selected_as_a_list_or_disabled():
    loggers = load_settings(
        "logger=[csv,wandb]", "logger.wandb.save_dir=a,b", "+logger.wandb.entity=me"
    ).logger
    assert list(loggers) == ["csv", "wandb"]
    assert (loggers["wandb"].keywords["save_dir"], loggers["wandb"].keywords["entity"]) == ("a,b", "me")
    assert load_settings("logger=csv", "logger=false").logger is None


def test_lightning_and_torch_objects_are_passed_from_python_and_recorded(tmp_path):
    callback, logger = EarlyStopping("loss", patience=2), CSVLogger(tmp_path)
    optimizer = {"segmenter.schedule.optimizer": partial(torch.optim.RMSprop, alpha=0.5)}
    keywords = {"out": "unused", "callbacks": [callback], "logger": logger} | optimizer
    settings = dispatch.load_settings("train", [], keywords)
    assert settings.callbacks[0] is callback and settings.logger is logger
    recorded = yaml.safe_load(yaml.safe_dump(components.to_config(pickle.loads(pickle.dumps(settings)))))
    assert recorded["callbacks"][0]["patience"] == 2
    assert recorded["pipeline"]["segmenter"]["schedule"]["optimizer"]["alpha"] == 0.5


def test_experiments_stack_in_a_list_and_a_second_override_is_an_error():
    settings = load_settings("+experiment=[paper_tiny, table4_ssg]")
    assert (settings.backbone.width, type(settings.curriculum.policy).__name__) == (2, "SegmenterOnly")
    with pytest.raises(InputError, match=r"experiment=\[paper_tiny,table4_ssg\]"):
        load_settings("+experiment=paper_tiny", "+experiment=table4_ssg")


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("fast", ["backbone.size=224", "detector.collages.share=0", "loss.min_confidence=0.3"]),
        ("fast", ["loss=bce", "curriculum.policy=random", "logger=csv", "+experiment=table5_subset"]),
        ("best", ["backbone.size=224", "detector.collages.share=0"]),
        ("paper", ["backbone.cached=true", "proposer=quality", "loss=confidence_rated"]),
    ],
)
def test_overrides_have_the_same_effect_on_a_replay_as_on_the_original_command(recipe, overrides, tmp_path):
    original = [f"recipe={recipe}", "seed=4", r"data.root=/a ${b} \${c", "data.eval_split=${seed}"]
    replay = write_run_config(tmp_path, settings := load_settings(*original))
    assert load_settings(*replay, "out=new") == replace(settings, out=Path("new"))
    assert load_settings(*replay, *overrides) == load_settings(*original, *overrides)


@pytest.mark.parametrize("run", ["frozen", "vgg16", "boosted"])
def test_a_run_of_format_1_replays_as_the_command_that_wrote_it(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        command, *original = json.load(archive.extractfile("commands.json"))[run]
        Path("config.yaml").write_bytes(archive.extractfile(f"{run}/config.yaml").read())
    overrides = ["data.root=scenes", "store.root=cache", "trainer.accelerator=cpu", "trainer.precision=32"]
    overrides += {"frozen": ["backbone.size=98"], "vgg16": ["backbone.width=4"], "boosted": []}[run]
    overrides.append("out=.")  # The original command then keeps the defaults of format 1.
    replayed = load_settings("-cd", ".", "-cn", "config", *overrides, command=command)
    assert replayed == load_settings(*original, *overrides, command=command)


def test_a_run_of_format_1_keeps_the_defaults_that_the_user_does_not_set(tmp_path):
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        stored = yaml.safe_load(archive.extractfile("vgg16-stopped/config.yaml"))
    stored["detector"]["rcnn"]["schedule"] |= {"rate": 0.123, "weight_decay": 0.456}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "experiment").mkdir()
    overlay = "# @package _global_\ndetector: {rcnn: {schedule: {lr: 0.5}}}"
    (tmp_path / "experiment/mine.yaml").write_text(overlay)
    for arguments, expected_lr in (
        (["+experiment=paper_tiny", "detector=fast_rcnn"], 0.123),
        (["+experiment=paper_tiny", "detector.rcnn.schedule.lr=0.5"], 0.5),
        (["-cd", tmp_path, "+experiment=[paper_tiny,mine]"], 0.5),
    ):
        schedule = load_settings(*arguments, f"out={tmp_path}").pipeline.detector.rcnn.schedule
        assert (schedule.lr, schedule.weight_decay) == (expected_lr, 0.456)


def test_the_output_of_cfg_is_a_primary_config(tmp_path, capsys):
    assert main(["train", "recipe=best", "--cfg", "job"]) == 0
    (tmp_path / "saved.yaml").write_text(capsys.readouterr().out)
    replayed = load_settings("-cd", tmp_path, "-cn", "saved", "backbone.size=224")
    assert replayed == load_settings("recipe=best", "backbone.size=224")
