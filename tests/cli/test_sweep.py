import csv
import json
from pathlib import Path

import pytest
import yaml

from micl.cli.main import main
from micl.commands import boost
from micl.errors import InputError
from tests import small_runs

OPTUNA = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=0"]


@pytest.fixture
def jobs(monkeypatch):
    """The settings of each job. Instead of training, a job scores 10 times its seed, and seed 9 fails."""
    recorded = []

    def run(settings):
        recorded.append(settings)
        if settings.seed == 9:
            raise InputError("Seed 9 is invalid.")
        settings.out.mkdir(parents=True, exist_ok=True)
        metrics = {"map": 10 * settings.seed, "corloc": None, "seconds": 1, "coco": {"ap": -settings.seed}}
        (settings.out / "metrics.json").write_text(json.dumps(metrics))

    monkeypatch.setattr(boost, "run", run)
    return recorded


def run_sweep(output_directory, *arguments):
    return main(["boost", "-m", "class_name=cat", f"out={output_directory}", *arguments])


def read_summary(output_directory):
    with (output_directory / "sweep.csv").open(encoding="utf-8-sig") as file:
        return [
            (row["setting"], row["runs"], row["map_mean"], row["map_std"]) for row in csv.DictReader(file)
        ]


def test_each_combination_gets_a_directory_and_each_setting_its_statistics(jobs, tmp_path, capsys):
    out = tmp_path / "it's ${a}, (1)"
    assert run_sweep(out, "scan.window=[64,64],[68,68]", "seed=range(1,4)", "pool=7") == 0
    settings = ["scan.window=[64,64]", "scan.window=[68,68]"]
    expected = {f"{setting},seed={seed}" for setting in settings for seed in "123"}
    assert {path.name for path in out.glob("*=*")} == expected
    assert {job.pool for job in jobs} == {7}
    assert read_summary(out) == [(setting, "3", "20.00", "10.00") for setting in settings]
    assert "20.00 ± 10.00" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [out]


def test_an_existing_path_is_one_value_and_a_swept_path_is_one_directory(jobs, tmp_path):
    (root := tmp_path / "cats,dogs").mkdir()
    assert run_sweep(tmp_path / "out", f"data.root={root}", "seed_boxes=../a,'b c'") == 0
    assert [(job.data.root, job.seed_boxes) for job in jobs] == [(root, Path("../a")), (root, Path("b c"))]
    assert [job.out.parent for job in jobs] == [tmp_path / "out"] * 2


def test_non_ascii_values_and_globs_are_swept_and_a_long_name_is_shortened(jobs, tmp_path):
    long_name = "犬" * 40
    assert run_sweep(tmp_path, f"class_name=猫,{long_name}", "method=glob(gm*)") == 0
    assert [(job.class_name, job.method.loss.order) for job in jobs] == [("猫", 5), (long_name, 5)]


def test_a_failed_job_is_named_and_the_others_run(jobs, tmp_path, capsys):
    assert run_sweep(tmp_path, "seed=9,1") == 2
    assert "seed=9: Seed 9 is invalid." in capsys.readouterr().err
    assert read_summary(tmp_path) == [("all", "1", "10.00", "")]


def test_a_sweep_replaces_its_own_summary_but_no_other_file(jobs, tmp_path, capsys):
    assert run_sweep(tmp_path, "seed=1,2") == run_sweep(tmp_path, "seed=2,4") == 0
    assert read_summary(tmp_path) == [("all", "2", "30.00", "14.14")]
    (tmp_path / "sweep.csv").write_text("image,tags\n")
    assert run_sweep(tmp_path, "seed=1,2") == 2
    assert "sweep.csv is not the table of a sweep" in capsys.readouterr().err
    assert ((tmp_path / "sweep.csv").read_text(), len(jobs)) == ("image,tags\n", 4)


@pytest.mark.parametrize(
    ("arguments", "select_best"),
    [([], max), (["hydra.sweeper.direction=minimize"], min), (["optimized_metric=coco.ap"], min)],
)
def test_optuna_maximizes_the_chosen_metric_by_default(jobs, tmp_path, arguments, select_best):
    search = ["hydra.sweeper.n_trials=4", "seed=range(1,8)", "scan.nms=interval(0.1,0.5)"]
    assert run_sweep(tmp_path, *OPTUNA, *search, "seed_boxes=choice('a b')", *arguments) == 0
    assert len({job.scan.nms for job in jobs}) == len(read_summary(tmp_path)) == 4
    assert len(seeds := {job.seed for job in jobs}) > 1
    assert {job.seed_boxes for job in jobs} == {Path("a b")}
    results = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert results["best_params"]["seed"] == select_best(seeds)


@pytest.mark.parametrize("sweeper", ["basic", "optuna"])
def test_a_config_file_can_define_the_sweep(jobs, tmp_path, sweeper):
    hydra = {"sweeper": {"params": {"seed": "1,2"}} | ({"n_trials": 2} if sweeper == "optuna" else {})}
    config = {"defaults": ["boost", "_self_", {"override hydra/sweeper": sweeper}], "hydra": hydra}
    (tmp_path / "search.yaml").write_text(yaml.safe_dump(config | {"out": str(tmp_path / "runs")}))
    assert main(["boost", "-m", "-cd", str(tmp_path), "-cn", "search", "class_name=cat"]) == 0
    assert len(jobs) == 2
    assert {job.out for job in jobs} <= {tmp_path / "runs/seed=1", tmp_path / "runs/seed=2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["seed=choice(9)"], "Seed 9 is invalid"), (["seed=1,2", "optimized_metric=mAP"], "Did you mean 'map'")],
)
def test_a_trial_without_an_objective_value_stops_the_search(jobs, tmp_path, capsys, arguments, message):
    assert run_sweep(tmp_path, *OPTUNA, "hydra.sweeper.n_jobs=1", *arguments) == 2
    assert message in capsys.readouterr().err
    assert len(jobs) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=1"], "several values"),
        (["seed=1,2", "out="], "'out' is not set"),
        (["seed=1,two"], "seed=two"),
        (["scan.nms=interval(0,1)"], "requires a sweeper plugin"),
        ([*OPTUNA, "scan.mns=interval(0,1)"], "Did you mean 'scan.nms'"),
        (["seed=1,2", "hydra/launcher=absent"], "submitit_slurm"),
        (["seed=1,2", "hydra/launcher=submitit_slurm", "hydra.launcher.nods=2"], "hydra.launcher.nods"),
    ],
)
def test_an_invalid_sweep_is_reported_before_any_job_starts(jobs, tmp_path, capsys, arguments, message):
    assert run_sweep(tmp_path, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not jobs


@pytest.mark.slow
def test_optuna_trains_through_submitit_and_a_replay_repeats_a_trial(tmp_path):
    arguments = [*small_runs.make_overrides(tmp_path, small_runs.PAPER), "curriculum.max_rounds=1"]
    search = [*OPTUNA, "hydra.sweeper.n_trials=1", "curriculum.pairing.blend=interval(0,0.5)"]
    out = tmp_path / "search"
    assert main(["train", "-m", "hydra/launcher=submitit_local", *search, *arguments, f"out={out}"]) == 0
    (run,) = out.glob("curriculum.pairing.blend=*")
    results = yaml.safe_load((out / "optimization_results.yaml").read_text())
    assert results["best_value"] == json.loads((run / "metrics.json").read_text())["map"]
    assert main(["train", "--config-dir", str(run), "--config-name", "config", f"out={tmp_path}/replay"]) == 0
    assert (tmp_path / "replay/detections.json").read_bytes() == (run / "detections.json").read_bytes()
