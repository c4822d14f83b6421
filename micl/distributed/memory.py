"""The peak memory of a run: all its processes, excluding the cache files that they memory-map."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

import psutil
from torch.distributed import DistError, Store

from micl.distributed import collectives

SAMPLE_INTERVAL_SECONDS = 0.05
SAMPLES_PER_PROCESS_SCAN = 20
"""Listing a process's children reads the whole process table, so it runs less often."""

_stores: list[Store] = []


@contextmanager
def track_peak_memory() -> Iterator[Callable[[], float]]:
    """Yields a function that returns the sum of the ranks' peaks so far, in MB. It is not a collective."""
    with _sample_memory(lambda _: None) as get_local_peak:

        def get_peak_megabytes() -> float:
            other_ranks = set(range(collectives.get_world_size())) - {collectives.get_rank()}
            keys = [f"memory/{name}" for name in (*other_ranks, "launchers")]
            remote_bytes = sum(int(store.get(key)) for store in _stores for key in keys)
            return round((get_local_peak() + remote_bytes + _get_shared_library_bytes()) / 1e6, 1)

        yield get_peak_megabytes


@contextmanager
def share_peak_memory(store: Store, include_parent: bool) -> Iterator[None]:
    """Publishes this rank's peak in `store`. With `include_parent`, it also reports the node's launcher."""
    store.add("memory/launchers", get_private_bytes([psutil.Process().parent()]) if include_parent else 0)

    def publish_peak(peak_bytes: int) -> None:
        with suppress(DistError):  # The store closes when rank 0 fails, which the main thread reports.
            store.set(f"memory/{collectives.get_rank()}", str(peak_bytes))

    _stores.append(store)
    try:
        with _sample_memory(publish_peak):
            yield
    finally:
        _stores.pop()


@contextmanager
def _sample_memory(on_new_peak: Callable[[int], None]) -> Iterator[Callable[[], int]]:
    """Samples this process tree in a thread. Yields a function that samples now and returns the peak."""
    process, stop_event = psutil.Process(), threading.Event()
    processes, peak_bytes = [process], 0

    def update_peak() -> int:
        nonlocal peak_bytes
        if (current_bytes := get_private_bytes(processes)) > peak_bytes:
            peak_bytes = current_bytes
            on_new_peak(peak_bytes)
        return peak_bytes

    def sample_until_stopped() -> None:
        for sample_index in count():
            if stop_event.wait(SAMPLE_INTERVAL_SECONDS):
                return
            if sample_index % SAMPLES_PER_PROCESS_SCAN == 0:
                processes[1:] = [child for child in process.children(recursive=True) if not _is_fork(child)]
            update_peak()

    update_peak()
    thread = threading.Thread(target=sample_until_stopped, daemon=True)
    thread.start()
    try:
        yield update_peak
    finally:
        stop_event.set()
        thread.join()


def _is_fork(child: psutil.Process) -> bool:
    """A forked DataLoader worker reports its parent's copy-on-write pages as its own resident memory."""
    try:
        return child.cmdline() == psutil.Process().cmdline()
    except psutil.Error:
        return False


def get_private_bytes(processes: Iterable[psutil.Process]) -> int:
    """Returns the resident bytes that are not file-backed. Only Linux reports them separately."""
    total_bytes = 0
    for process in processes:
        with suppress(psutil.Error):
            info = process.memory_info()
            total_bytes += info.rss - (info.shared if psutil.LINUX else 0)
    return total_bytes


def _get_shared_library_bytes() -> int:
    """Returns the resident size of shared libraries. It only grows and is shared, so it is counted once."""
    mappings = psutil.Process().memory_maps() if psutil.LINUX else []
    return sum(item.rss - item.anonymous for item in mappings if ".so" in item.path.rpartition("/")[2])
