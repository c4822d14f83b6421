"""Complete runs that are killed, or whose cache is truncated, against an uninterrupted run."""

import multiprocessing
import random
import shutil
import signal
import time

import pytest

from micl.commands import dispatch
from tests import small_runs

pytestmark = pytest.mark.slow

KILL_COUNT = 20
PRELOADED_MODULES = [
    "micl.commands.train",
    "micl.config.composition",
    "micl.engine.trainer",
    "micl.report.page",
    "numba",
    "timm",
]


def run_training(overrides, timeout=None):
    """Returns whether the run completed before SIGKILL. Imports are preloaded, so the kill hits real work."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=dispatch.run_command, args=("train", overrides, {}))
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    overrides = [*small_runs.make_overrides(directory, small_runs.FAST), "trainer.checkpoint_seconds=0"]
    run_training([*overrides, f"out={directory / 'run'}"])
    return directory, overrides, small_runs.read_outputs(directory / "run")


def test_truncated_cache_is_rebuilt_and_gives_the_same_outputs(reference_run, tmp_path):
    directory, overrides, expected = reference_run
    entries = {path: path.read_bytes() for path in sorted(directory.glob("store/*/*/*.npy"))}
    for path, content in entries.items():
        path.write_bytes(content[: random.Random(path.name).randrange(len(content))])
    run_training([*overrides, f"out={tmp_path}"])
    assert entries
    assert {path: path.read_bytes() for path in entries} == entries
    assert small_runs.read_outputs(tmp_path) == expected


def test_sigkill_at_twenty_random_times_gives_the_uninterrupted_outputs(reference_run, tmp_path):
    _, overrides, expected = reference_run
    overrides = [*overrides, f"out={tmp_path / 'run'}", f"store.root={tmp_path / 'store'}"]
    start_time = time.monotonic()
    run_training(overrides)
    max_timeout, generator, kill_count = 0.7 * (time.monotonic() - start_time), random.Random(0), 0
    # A run that completes before the last kill is checked, and another starts with an empty cache.
    while kill_count < KILL_COUNT:
        shutil.rmtree(tmp_path)
        while not run_training(
            overrides, generator.uniform(0, max_timeout) if kill_count < KILL_COUNT else None
        ):
            kill_count += 1
        assert small_runs.read_outputs(tmp_path / "run") == expected
