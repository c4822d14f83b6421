"""Collectives over the ranks of a run. Without a process group, each acts on the one process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from micl.errors import InputError

T = TypeVar("T")
OBJECT_TIMEOUT = timedelta(hours=12)
"""Rank 0 may download a data set while the others wait. A rank that exits is still detected immediately."""

_object_group: Any = None


@contextmanager
def create_object_group() -> Iterator[None]:
    """Gives the collectives of Python objects their own group, so the default one can time out sooner."""
    global _object_group
    _object_group = dist.new_group(backend="gloo", timeout=OBJECT_TIMEOUT)
    try:
        yield
    finally:
        _object_group = None


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_sum(value: Tensor) -> Tensor:
    """Returns the sum of `value` over ranks, detached from the graph."""
    value = value.detach().clone()
    if get_world_size() > 1:
        dist.all_reduce(value)
    return value


def all_reduce_any(*flags: bool) -> list[bool]:
    """Returns each flag's logical OR over ranks. It runs on the CPU, to avoid a device synchronization."""
    if get_world_size() == 1:
        return list(flags)
    return all_reduce_sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()


def all_gather_objects(value: T) -> list[T]:
    """Returns every rank's `value`, in rank order, on every rank."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, _object_group)
    return values


def barrier() -> None:
    """Waits for all ranks, for up to `OBJECT_TIMEOUT`."""
    all_gather_objects(None)


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Calls `function` on rank 0. Every rank returns its result, or raises its InputError or OSError."""
    if get_world_size() == 1:
        return function()
    result_and_error: list[Any] = [None, None]
    if get_rank() == 0:
        try:
            result_and_error[0] = function()
        except (InputError, OSError) as error:
            result_and_error[1] = error
    dist.broadcast_object_list(result_and_error, group=_object_group)
    result, rank_zero_error = result_and_error
    if rank_zero_error is not None:
        raise rank_zero_error
    return result


def broadcast_buffers(network: nn.Module) -> None:
    """Copies rank 0's persistent buffers, such as batch norm statistics, to every rank."""
    if get_world_size() > 1:
        names, state = dict(network.named_buffers()).keys(), network.state_dict()
        buffers = run_on_rank_zero(lambda: {name: state[name].cpu() for name in names if name in state})
        network.load_state_dict(buffers, strict=False)
