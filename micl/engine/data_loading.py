"""Loads a stage's batches: inline, in DataLoader worker processes, or in threads."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from micl.distributed.signals import STOP_SIGNALS
from micl.errors import InputError
from micl.utils.devices import TrainerConfig
from micl.utils.parallel import MAX_THREADS, thread_map

Prefetch = Literal["threads", "processes", "none"]
MIN_WORKERS = 2


@dataclass(frozen=True)
class LoadedBatch:
    """A batch, or the user-facing error that loading it raised.

    DataLoader would replace the message of an error from a worker with a traceback.
    """

    content: Any
    error: Exception | None = None

    def pin_memory(self) -> "LoadedBatch":
        return replace(self, content=map_tensors(self.content, _pin_tensor))

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.content


class BatchDataset(Dataset[LoadedBatch]):
    def __init__(self, load_batch: Callable[[int], Any]) -> None:
        self.load_batch = load_batch

    def __getitem__(self, batch_index: int) -> LoadedBatch:
        try:
            return LoadedBatch(self.load_batch(batch_index))
        except (InputError, OSError) as error:
            return LoadedBatch(None, error)


@contextmanager
def open_loader(
    load_batch: Callable[[int], Any], batch_indices: range, config: TrainerConfig, prefetch: Prefetch
) -> Iterator[Iterable[LoadedBatch]]:
    """Yields an iterable of `load_batch(index)` for each of `batch_indices`, pinned if the device is CUDA."""
    dataset, worker_count = BatchDataset(load_batch), _get_worker_count(config, prefetch)
    if config.cuda and prefetch == "threads" and worker_count:
        # A forked worker cannot read tensors that are resident on the GPU.
        def load_pinned(batch_index: int) -> LoadedBatch:
            with torch.cuda.device(config.device):  # A new thread's current device is GPU 0.
                return dataset[batch_index].pin_memory()

        with closing(thread_map(load_pinned, batch_indices, worker_count)) as batches:
            yield batches
    else:
        yield DataLoader(
            dataset,
            batch_size=None,
            sampler=batch_indices,
            num_workers=worker_count,
            pin_memory=config.cuda,
            worker_init_fn=_ignore_stop_signals,
            multiprocessing_context="fork" if worker_count else None,
        )


def _get_worker_count(config: TrainerConfig, prefetch: Prefetch) -> int:
    if prefetch == "none" or (sys.platform != "linux" and not (config.cuda and prefetch == "threads")):
        return 0  # Worker processes inherit the module through fork, which is safe only on Linux.
    if config.num_workers != "auto":
        return config.num_workers
    # Training on the CPU leaves no core idle.
    return min(max(MIN_WORKERS, torch.get_num_threads()), MAX_THREADS) if config.cuda else 0


def _ignore_stop_signals(_: int) -> None:
    """SLURM signals every process of a job, and the workers must outlive the step that is checkpointed."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


def _pin_tensor(tensor: Tensor) -> Tensor:
    """Copies `tensor` to pinned memory. `Tensor.pin_memory` rejects expanded tensors."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor) if tensor.is_cpu else tensor


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Applies `function` to each nested tensor. Unlike Lightning's, this traverses frozen dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_tensors(item, function) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
        return replace(value, **map_tensors(items, function))
    return value
