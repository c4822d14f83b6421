"""Jobs under a real SLURM, which `tests/start-slurm` runs on loopback."""

import csv
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

from micl.cli.main import main
from tests import small_runs

REPOSITORY = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("sbatch"), reason="requires Debian's slurm-wlm and munge"),
]


@pytest.fixture(scope="module", autouse=True)
def slurm_cluster():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(server.getsockname()[1]) for server in (first, second)]
    # pytest's temporary directories exceed the length limit of a Unix socket path.
    with TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        command = [REPOSITORY / "tests/start-slurm", directory, *ports]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemons:
            assert daemons.stdout.readline() == b"ready\n"
            yield


def run_slurm_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def get_job_state(job_id):
    return dict(
        pair.partition("=")[::2] for pair in run_slurm_command("scontrol", "show", "job", job_id).split()
    )


def wait_until(condition, log_file):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, log_file.read_text()
        time.sleep(0.2)


def test_two_rank_sbatch_job_is_signaled_requeued_and_resumed(tmp_path):
    out, log_file, step_count = tmp_path / "run", tmp_path / "log", 400
    overrides = [
        *small_runs.make_overrides(tmp_path, small_runs.PAPER),
        f"out={out}",
        "curriculum.max_rounds=1",
    ]
    # The first checkpoint shows that training has begun, and leaves most of the stage to be interrupted.
    overrides += [f"initializer.classifier.schedule.min_steps={step_count}", "trainer.checkpoint_seconds=0.5"]
    options = ["--parsable", "--ntasks-per-node=2", "--cpus-per-task=1", f"--output={log_file}"]
    job_id = run_slurm_command("sbatch", *options, REPOSITORY / "tools/train.sbatch", *overrides)
    stage_directory = out / "stages/start/classifier"

    def has_ended():
        return get_job_state(job_id)["JobState"] in ("COMPLETED", "FAILED")

    wait_until(lambda: (stage_directory / "checkpoint.pt").exists() or has_ended(), log_file)
    run_slurm_command("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: get_job_state(job_id)["JobState"] == "PENDING" or has_ended(), log_file)
    assert (stage_directory / "checkpoint.pt").exists(), log_file.read_text()
    saved_step_count = len((stage_directory / "losses.csv").read_text().splitlines()) - 1
    wait_until(has_ended, log_file)

    assert [get_job_state(job_id)[key] for key in ("JobState", "Restarts")] == ["COMPLETED", "1"], (
        log_file.read_text()
    )
    assert f" {step_count - saved_step_count}/{step_count - saved_step_count} " in log_file.read_text()
    with (stage_directory / "losses.csv").open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, step_count + 1))
    assert [entry["count"] for entry in yaml.safe_load((out / "config.yaml").read_text())["ranks"]] == [2]
    assert (out / "metrics.json").exists()


def test_submitit_sweep_over_two_seeds_writes_its_summary_table(tmp_path):
    out, overrides = tmp_path / "sweep", small_runs.make_overrides(tmp_path, small_runs.PAPER)
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=1"]
    assert (
        main(["train", "-m", "seed=0,1", "curriculum.max_rounds=1", *overrides, *launcher, f"out={out}"]) == 0
    )
    task_ids = run_slurm_command("squeue", "--states=all", "--noheader", "--name=micl-train", "--format=%K")
    assert sorted(task_ids.split()) == ["0", "1"]
    assert small_runs.read_outputs(out / "seed=0") != small_runs.read_outputs(out / "seed=1")
    with (out / "sweep.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row["runs"] == "2"
    assert float(row["map_std"]) >= 0
