"""Runs a trained VGG16 network over many images, in batches of one input size."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from micl.distributed.sharding import sharded_map
from micl.training.vgg.inputs import TrunkInputs

T = TypeVar("T")

GPU_BATCH_PIXELS = 4_000_000
"""The input pixels of one batch on a GPU: 8 images at 800 x 600, or 38 at 321 x 321."""
MAX_GPU_BATCH_SIZE = 64


def map_batches(
    title: str,
    inputs: TrunkInputs,
    process_batch: Callable[[Sequence[int], Tensor], Sequence[T]],
    cpu_batch_size: int = 1,
) -> list[T]:
    """Returns one result for each image of `inputs`, in order, on every rank.

    `process_batch` takes image indices and their stacked inputs on the device, and runs without gradients.
    """
    trainer_config = inputs.context.trainer_config
    indices = range(len(inputs.images))
    sorted_indices = sorted(indices, key=inputs.get_input_size)
    batch_size = cpu_batch_size
    if trainer_config.cuda:
        typical_pixels = inputs.layout.size**2 * (1 if inputs.layout.max_size is None else 4 / 3)
        batch_size = min(MAX_GPU_BATCH_SIZE, max(1, int(GPU_BATCH_PIXELS / typical_pixels)))

    @torch.no_grad()
    def process_on_device(group: Sequence[int], batch: Tensor) -> Sequence[T]:
        return process_batch(group, batch.to(trainer_config.device))

    def process_shard(shard: Sequence[int]) -> list[T]:
        results: list[T] = []
        for _, members in groupby(shard, inputs.get_input_size):
            group = list(members)
            batch = inputs.read_batch(group)
            if trainer_config.cuda:
                results += gpu_thread.submit(process_on_device, group, batch).result()
            else:
                results += process_on_device(group, batch)
        return results

    # Many threads read inputs, but one runs the network: cuDNN caches its execution plans per thread, and
    # each thread would hold its own activations.
    with ThreadPoolExecutor(1) as gpu_thread:
        results = sharded_map(title, process_shard, sorted_indices, batch_size)
    results_by_index = dict(zip(sorted_indices, results, strict=True))
    return [results_by_index[index] for index in indices]
