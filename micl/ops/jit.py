"""Compilation and multithreaded execution of numba kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import torch


def compile_kernel(function: Callable[..., Any], reassociate: bool = False) -> Any:
    """Returns `function` as a numba kernel that compiles on first use and preserves infinities and NaNs.

    `reassociate` allows floating-point reassociation, so that reduction loops can be vectorized.
    """
    fastmath = {"contract", "reassoc"} if reassociate else {"contract"}
    jit = partial(numba.njit, function, nogil=True, error_model="numpy", fastmath=fastmath)
    try:
        return jit(cache=True)
    except RuntimeError:  # numba has no writable cache directory.
        return jit()


def parallel_for(function: Callable[..., None], task_count: int, *arguments: Any) -> None:
    """Calls `function(start, stop, *arguments)` on one chunk of `range(task_count)` per torch thread.

    The threads are joined before returning, because numba's persistent pool is not safe across a data
    loader's fork.
    """
    thread_count = max(min(torch.get_num_threads(), task_count), 1)
    chunks = [
        (task_count * index // thread_count, task_count * (index + 1) // thread_count)
        for index in range(thread_count)
    ]
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(function, *chunk, *arguments) for chunk in chunks[1:]]
        function(*chunks[0], *arguments)
        for future in futures:
            future.result()
