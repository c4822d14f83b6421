import gc
import mmap
import multiprocessing
import subprocess
import sys
import time

import numpy as np
import pytest

from micl.distributed.memory import track_peak_memory

BYTE_COUNT = 100_000_000


def test_peak_remains_after_the_memory_is_freed():
    gc.collect()
    with track_peak_memory() as get_peak:
        initial_peak = get_peak()
        # A new mapping, since the allocator could reuse pages that earlier tests left resident.
        allocation = np.frombuffer(mmap.mmap(-1, BYTE_COUNT, mmap.MAP_PRIVATE), np.uint8)
        allocation[:] = 1
        allocated_peak = get_peak()
        del allocation
        assert get_peak() >= allocated_peak == pytest.approx(initial_peak + 100, abs=20)


def test_peak_includes_a_child_process():
    script = f"allocation = b'x' * {BYTE_COUNT}; input()"
    with track_peak_memory() as get_peak:
        initial_peak, deadline = get_peak(), time.monotonic() + 30
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as child:
            while get_peak() < initial_peak + 90 and time.monotonic() < deadline:
                time.sleep(0.2)
            child.communicate(b"\n")
        assert get_peak() >= initial_peak + 90


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports file-backed memory separately")
def test_peak_excludes_a_mapped_file(tmp_path):
    np.save(tmp_path / "entry.npy", np.ones(BYTE_COUNT, np.uint8))
    with track_peak_memory() as get_peak:
        initial_peak = get_peak()
        mapped = np.load(tmp_path / "entry.npy", mmap_mode="c")
        assert mapped.max() == 1
        assert get_peak() < initial_peak + 20


@pytest.mark.skipif(sys.platform != "linux", reason="DataLoader workers are forked only on Linux")
def test_peak_counts_the_pages_that_a_forked_worker_shares_once():
    context = multiprocessing.get_context("fork")
    stop_event = context.Event()
    with track_peak_memory() as get_peak:
        initial_peak = get_peak()
        (worker := context.Process(target=stop_event.wait)).start()
        time.sleep(1.5)  # Longer than the interval between scans of the process table.
        stop_event.set()
        worker.join()
        assert get_peak() < initial_peak + 20
