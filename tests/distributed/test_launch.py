"""Several CPU ranks over gloo, against a single rank."""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.loggers import CSVLogger
from torch.utils._python_dispatch import TorchDispatchMode

from micl.config.components import Partial
from micl.distributed import collectives
from micl.distributed.launch import launch
from micl.distributed.memory import track_peak_memory
from micl.distributed.sharding import sharded_map
from micl.engine.tracking import track_run
from micl.errors import InputError
from micl.utils.devices import TrainerConfig
from tests import toy_stage as toy

REPOSITORY = Path(__file__).parents[2]
IMPORT_STATEMENT = "from tests.distributed.test_launch import *"
BATCH_CASES = [(2, 1), (15, 1), (4, 3)]
"""Pairs of batch size and `accumulate_grad_batches`."""


class ScalarReadCounter(TorchDispatchMode):
    """Counts the scalars read from tensors. On a GPU, each read would synchronize the host."""

    read_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.read_count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **kwargs or {})


class RankBufferModule(toy.ToyModule):
    def on_train_start(self):
        self.network.register_buffer("statistic", torch.tensor(collectives.get_rank() + 1.0))


def measure_remote_allocation():
    """Returns the growth, in MB, of the peak memory that rank 0 reports while rank 1 allocates 100 MB."""
    with track_peak_memory() as get_peak:
        initial_peak = collectives.run_on_rank_zero(get_peak)
        allocation = torch.ones(100_000_000 if collectives.get_rank() == 1 else 0, dtype=torch.uint8)
        deadline = time.monotonic() + 20
        while collectives.run_on_rank_zero(
            lambda: get_peak() - initial_peak < 80 and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        del allocation
        return collectives.run_on_rank_zero(get_peak) - initial_peak


def write_rank_report(directory):
    """Collects the results for several tests in one launch, since starting ranks takes seconds."""
    report = {"resumed_steps": len(toy.train_stage(toy.make_stage(directory / "resumed")).gradients)}
    for batch_size, accumulation in BATCH_CASES:
        stage = toy.make_stage(directory / str(batch_size), accumulate_grad_batches=accumulation)
        module = toy.train_stage(stage, toy.make_schedule(batch_size))
        report[batch_size] = torch.stack(module.gradients), module.loaded_indices
    report["map"] = sharded_map(
        "map", lambda items: [(item, collectives.get_rank()) for item in items], range(toy.IMAGE_COUNT), 2
    )
    report["read_counts"] = []
    for steps in (4, 12):
        with ScalarReadCounter() as counter, pytest.MonkeyPatch.context() as patch:
            patch.setattr("micl.engine.callbacks.FLUSH_INTERVAL_SECONDS", math.inf)  # A flush reads a scalar.
            stage = toy.make_stage(directory / f"reads{steps}")
            toy.train_stage(stage, toy.make_schedule(steps=steps, optimizer="sgd"))
        report["read_counts"].append(counter.read_count)
    with track_run(Partial(CSVLogger), Partial(LearningRateMonitor), directory, {}) as tracker:
        module = toy.train_stage(toy.make_stage(directory, tracker=tracker), module_class=RankBufferModule)
        report["buffer"] = float(module.network.statistic)
        report["loss"] = float(module.trainer.callback_metrics["loss/all"])
    with pytest.raises(FileNotFoundError):
        collectives.run_on_rank_zero((directory / "missing").read_bytes)
    report["memory"] = measure_remote_allocation()
    (directory / f"rank{collectives.get_rank()}.pickle").write_bytes(pickle.dumps(report))


def run_nodes(directory, command_prefixes, environments):
    job = f"partial(write_rank_report, Path({str(directory)!r}))"
    script = f"{IMPORT_STATEMENT}; launch(TrainerConfig('cpu', num_nodes=2), {job})"
    processes = [
        subprocess.Popen([*prefix, sys.executable, "-c", script], cwd=REPOSITORY, env=os.environ | env)
        for prefix, env in zip(command_prefixes, environments, strict=True)
    ]
    assert [process.wait(600) for process in processes] == [0] * len(processes)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch_three_ranks(directory):
    launch(TrainerConfig("cpu", 3), partial(write_rank_report, directory))


def launch_two_nodes(directory):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    run_nodes(directory, [[], []], [master | {"NODE_RANK": node_rank} for node_rank in "01"])


def launch_with_torchrun(directory):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    run_nodes(directory, [[*torchrun, f"--node-rank={node_rank}"] for node_rank in "01"], [{}, {}])


@pytest.fixture(
    scope="module",
    params=[
        launch_three_ranks,
        pytest.param(launch_two_nodes, marks=pytest.mark.slow),
        pytest.param(launch_with_torchrun, marks=pytest.mark.slow),
    ],
)
def job_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    toy.interrupt_stage(toy.make_stage(directory / "resumed"))
    request.param(directory)
    return directory


@pytest.fixture
def reports(job_directory):
    paths = sorted(job_directory.glob("rank*.pickle"))
    assert len(paths) >= 2
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.mark.parametrize(("batch_size", "accumulation"), BATCH_CASES)
def test_every_step_has_the_gradients_and_images_of_a_single_rank(
    reports, batch_size, accumulation, tmp_path
):
    stage = toy.make_stage(tmp_path, accumulate_grad_batches=accumulation)
    reference = toy.train_stage(stage, toy.make_schedule(batch_size).scale_to_world_size(len(reports)))
    for report in reports:
        torch.testing.assert_close(report[batch_size][0], torch.stack(reference.gradients))
    batches = list(zip(*(report[batch_size][1] for report in reports), strict=True))
    global_batches = [sorted(index for shard in shards for index in shard) for shards in batches]
    assert global_batches == list(map(sorted, reference.loaded_indices))
    if batch_size == 2:  # Some batch has one shard with positives and one without.
        assert any(len({bool(toy.POSITIVES[shard].any()) for shard in shards}) == 2 for shards in batches)


def test_checkpoint_of_one_rank_resumes_on_several(job_directory, reports, tmp_path):
    toy.train_stage(reference := toy.make_stage(tmp_path))
    assert reports[0]["resumed_steps"] == 12 - 5
    resumed_weights = toy.read_weights(toy.make_stage(job_directory / "resumed"))
    torch.testing.assert_close(resumed_weights, toy.read_weights(reference))


def test_sharded_map_returns_each_of_an_odd_number_of_items_once_in_order(reports):
    for report in reports:
        assert [item for item, _ in report["map"]] == list(range(toy.IMAGE_COUNT))
        assert {rank for _, rank in report["map"]} == set(range(len(reports)))


def test_scalar_reads_do_not_grow_with_the_step_count(reports):
    for report in reports:
        assert report["read_counts"][0] == report["read_counts"][1]


def test_ranks_share_one_logger_run_and_callbacks_see_the_global_loss(job_directory, reports):
    assert len(list(job_directory.glob("logs/**/metrics.csv"))) == 1
    last_loss = float(toy.read_loss_rows(toy.make_stage(job_directory))[-1]["loss/all"])
    assert [report["loss"] for report in reports] == pytest.approx([last_loss] * len(reports), rel=1e-4)


def test_every_rank_ends_with_the_buffers_of_rank_zero(reports):
    assert {report["buffer"] for report in reports} == {1}


def test_peak_memory_includes_other_ranks(reports):
    assert reports[0]["memory"] >= 80


def test_single_rank_runs_in_the_calling_process():
    process_ids = []
    launch(TrainerConfig("cpu", 1), lambda: process_ids.append(os.getpid()))
    assert process_ids == [os.getpid()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "error_type", "message"),
    [
        (lambda: TrainerConfig("cpu", (0, 1)), InputError, r"^trainer\.devices"),
        (lambda: 1 / 0, RuntimeError, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), InputError, "signal 9"),
    ],
    ids=["input error", "bug", "killed"],
)
def test_failure_of_one_rank_is_raised_while_the_other_waits(fail, error_type, message):
    with pytest.raises(error_type, match=message):
        launch(
            TrainerConfig("cpu", 2), lambda: fail() if collectives.get_rank() == 1 else collectives.barrier()
        )


@pytest.mark.slow
def test_training_collective_times_out_but_a_longer_task_on_rank_zero_does_not(tmp_path):
    def hang_rank_one():
        collectives.run_on_rank_zero(lambda: time.sleep(8))
        (tmp_path / f"waited{collectives.get_rank()}").touch()
        if collectives.get_rank() == 1:
            time.sleep(600)
        collectives.all_reduce_sum(torch.ones(1))

    with pytest.raises(RuntimeError, match="Timed out waiting 5000ms"):
        launch(TrainerConfig("cpu", 2, collective_timeout_seconds=5), hang_rank_one)
    assert (tmp_path / "waited1").exists()


class RankDependentConfig(TrainerConfig):
    @property
    def frozen_dtype(self):
        return (torch.int16, torch.float32)[int(os.environ["LOCAL_RANK"])]


@pytest.mark.slow
def test_ranks_that_would_cache_features_in_different_dtypes_are_rejected():
    with pytest.raises(InputError, match=r"different dtypes \(torch.float32, torch.int16\)"):
        launch(RankDependentConfig("cpu", 2), int)


class StartMarkerModule(toy.ToyModule):
    def on_train_start(self):
        (self.stage.root / "started").touch()


def train_until_signaled(directory):
    stage = toy.make_stage(directory, checkpoint_seconds=1e9)
    toy.train_stage(stage, toy.make_schedule(steps=10**7), module_class=StartMarkerModule)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_rank_outlives_a_signaled_launcher_and_sigterm_leaves_a_checkpoint(tmp_path, signal_number):
    job = f"partial(train_until_signaled, Path({str(tmp_path)!r}))"
    command = [sys.executable, "-c", f"{IMPORT_STATEMENT}; launch(TrainerConfig('cpu', 2), {job})"]
    with psutil.Popen(command, cwd=REPOSITORY, env=os.environ | {"TMPDIR": str(tmp_path)}) as launcher:
        while launcher.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        workers = launcher.children()
        launcher.send_signal(signal_number)
        assert launcher.wait(120) == -signal_number
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert len(workers) == 2
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []
    assert toy.make_stage(tmp_path).checkpoint_path.exists() == (signal_number == signal.SIGTERM)
