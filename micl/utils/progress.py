"""Log messages and progress bars, written to standard error by rank 0 only."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from rich import progress
from rich.console import Console

T = TypeVar("T")
LOG_INTERVAL_SECONDS = 60


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def log_info(message: str) -> None:
    if is_rank_zero():
        Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1)`. Output that is not a terminal gets one line per minute instead of a bar.

    A `total` of 0 disables the output.
    """
    console = Console(stderr=True)
    display = progress.Progress(
        progress.TextColumn("{task.description:<24}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        disable=not is_rank_zero() or total == 0,
        refresh_per_second=2,
    )
    task_id = display.add_task(description, total=total)
    logs_lines, last_log_time = not (console.is_terminal or display.disable), time.monotonic()

    def advance(count: int = 1) -> None:
        nonlocal last_log_time
        display.advance(task_id, count)
        if logs_lines and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time, task = time.monotonic(), display.tasks[0]
            remaining = (
                "" if task.time_remaining is None else f", {timedelta(seconds=task.time_remaining)} left"
            )
            log_info(f"{description}: {task.completed:.0f}/{total}{remaining}")

    with nullcontext() if display.disable else display:
        yield advance


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yields `items` while showing a progress bar."""
    with progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance()
