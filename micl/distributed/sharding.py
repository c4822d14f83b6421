"""A map over images, sharded over the ranks and over each rank's threads."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from micl.distributed import collectives
from micl.utils import progress
from micl.utils.parallel import split_batches, thread_map

T = TypeVar("T")
R = TypeVar("R")


def sharded_map(
    description: str, function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], batch_size: int
) -> list[R]:
    """Returns one result per item, in order, on every rank. `function` maps a batch to its results.

    Items are batched before they are sharded, so the batches do not depend on the world size.
    """
    batches, world_size = split_batches(items, batch_size), collectives.get_world_size()
    local_batches = batches[collectives.get_rank() :: world_size]
    local_results = []
    with progress.progress_bar(description, sum(map(len, local_batches))) as advance:
        for results in thread_map(function, local_batches):
            local_results.append(results)
            advance(len(results))
    shards = collectives.all_gather_objects(local_results)
    ordered = (shards[index % world_size][index // world_size] for index in range(len(batches)))
    return list(chain.from_iterable(ordered))
