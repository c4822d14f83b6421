from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml

from micl.distributed import collectives
from micl.engine.schedule import Schedule
from micl.errors import InputError
from micl.runs.directory import lock_run_directory
from micl.utils.devices import TrainerConfig
from tests import toy_stage as toy


@dataclass(frozen=True)
class Detector:
    schedule: Schedule


@dataclass(frozen=True)
class Settings:
    detector: Detector
    out: Path = Path("run")
    trainer: TrainerConfig = TrainerConfig("cpu")  # noqa: RUF009


SETTINGS = Settings(Detector(toy.make_schedule(batch_size=2, steps=12, optimizer="sgd")))
DATA = toy.make_stage(Path()).context.data


def open_run(directory, settings=SETTINGS, data=DATA, hashes=("a",), scoring="val"):
    with lock_run_directory(directory, settings, data, hashes, scoring):
        return yaml.safe_load((directory / "config.yaml").read_text())


def test_a_run_may_move_and_change_its_trainer_config(tmp_path):
    open_run(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b")
    config = open_run(tmp_path / "b", replace(SETTINGS, out=Path("b"), trainer=TrainerConfig("cpu", 2)))
    assert config["trainer"]["devices"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"settings": Settings(Detector(toy.make_schedule(3)))},
            r"detector\.schedule\.optimizer is sgd there",
        ),
        (
            {"settings": replace(SETTINGS, trainer=TrainerConfig("cpu", gradient_clip_val=1))},
            "gradient_clip_val",
        ),
        ({"hashes": ("b",)}, "other images or tags"),
        ({"data": replace(DATA, tags=1 - DATA.tags)}, "other images or tags"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(tmp_path, change, message):
    before = open_run(tmp_path)
    with pytest.raises(InputError, match=message):
        open_run(tmp_path, **change)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text()) == before


def test_evaluation_data_may_change_until_the_run_has_finished(tmp_path):
    open_run(tmp_path)
    open_run(tmp_path, scoring="test")
    (tmp_path / "metrics.json").touch()
    open_run(tmp_path, scoring="test")
    with pytest.raises(InputError, match="scored on other"):
        open_run(tmp_path)


def test_a_finished_run_without_a_scoring_hash_opens(tmp_path):
    config = open_run(tmp_path)
    older = {key: value for key, value in config.items() if key != "scoring_data"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(older))
    (tmp_path / "metrics.json").touch()
    assert open_run(tmp_path) == older


def test_a_second_job_is_refused_until_the_first_has_ended(tmp_path):
    with (
        lock_run_directory(tmp_path, SETTINGS, DATA, ("a",), "val"),
        pytest.raises(InputError, match="Another job"),
    ):
        open_run(tmp_path)
    assert len(open_run(tmp_path)["ranks"]) == 1


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml"])
@pytest.mark.parametrize("text", ["", "a: 1", "{"])
def test_a_directory_of_other_files_is_not_modified(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="Choose another `out`"):
        open_run(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, text)]


def test_each_world_size_is_recorded_with_the_schedules_that_it_scaled(tmp_path, monkeypatch):
    open_run(tmp_path)
    monkeypatch.setattr(collectives, "get_world_size", lambda: 8)
    monkeypatch.setattr(collectives, "run_on_rank_zero", lambda action: action())
    open_run(tmp_path)
    scaled = {"detector.schedule": {"batch": 8, "lr": 0.04, "min_steps": 3, "warmup": True}}
    history = open_run(tmp_path)["ranks"]
    assert [(entry["count"], entry["scaled"]) for entry in history] == [(1, {}), (8, scaled)]
    assert history[0]["device"].lower().startswith("cpu")


def test_temporary_files_of_a_killed_job_are_removed(tmp_path):
    open_run(tmp_path)
    (tmp_path / ".partial-0.pt").touch()
    open_run(tmp_path)
    assert not (tmp_path / ".partial-0.pt").exists()
