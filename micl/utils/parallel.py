"""An ordered map over a thread pool, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
MAX_THREADS = 8
"""More workers would mostly wait for the GIL, so further cores become intra-op threads of each worker."""


def thread_map(
    function: Callable[[T], R], items: Sequence[T], threads: int | None = None
) -> Generator[R, None, None]:
    """Yields `function(item)` for each item, in order, and computes at most two results per thread ahead.

    One image per core is faster than intra-op parallelism within one image, as it needs no barriers.
    """
    core_count = torch.get_num_threads()
    worker_count = min(threads or core_count, len(items), MAX_THREADS)
    if worker_count <= 1:
        yield from map(function, items)
        return
    intra_op_threads = max(1, core_count // worker_count)
    executor = ThreadPoolExecutor(
        worker_count, initializer=torch.set_num_threads, initargs=(intra_op_threads,)
    )
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)


def split_batches(items: Sequence[T], batch_size: int) -> list[Sequence[T]]:
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
