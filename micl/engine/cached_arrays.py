"""One array per image, computed once and then read from the cache."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from micl.data.cache import read_rows
from micl.distributed import collectives
from micl.distributed.sharding import sharded_map
from micl.engine.stage import RunContext
from micl.errors import InputError
from micl.structures import Photo


class CachedArrays:
    def __init__(self, context: RunContext, images: Sequence[Photo], name: str, identity: Any) -> None:
        """`name` and `identity` select the cache namespace, as in `ArrayCache.namespace`."""
        self.context, self.images, self.name = context, images, name
        self.keys, self.namespace = (
            context.get_image_hashes(images),
            context.cache.get_namespace(name, identity),
        )

    def find_missing(self, get_entry_bytes: Callable[[Photo], int]) -> list[int]:
        """Returns the indices of the distinct images with no entry, or raises if those would not fit."""

        def find_and_reserve() -> list[int]:
            index_by_key = {key: index for index, key in enumerate(self.keys)}
            missing = [index for key, index in index_by_key.items() if self.namespace.get(key) is None]
            self.context.cache.reserve(sum(get_entry_bytes(self.images[index]) for index in missing))
            return missing

        return collectives.run_on_rank_zero(find_and_reserve)

    def fill(
        self,
        missing: Sequence[int],
        compute_entries: Callable[[Sequence[Photo]], Sequence[np.ndarray]],
        batch_size: int,
    ) -> None:
        """Computes and writes the entries of the images at the indices `missing`, sharded over the ranks."""

        def write_batch(indices: Sequence[int]) -> list[None]:
            entries = compute_entries([self.images[index] for index in indices])
            for index, entry in zip(indices, entries, strict=True):
                self.namespace.put(self.keys[index], entry)
            return [None] * len(indices)

        sharded_map(self.name, write_batch, missing, batch_size)

    def read(self, index: int) -> Tensor:
        """Returns the memory-mapped entry of the image at `index`."""
        return torch.from_numpy(self._open_entry(index))

    def read_rows(self, index: int, rows: np.ndarray) -> np.ndarray:
        """Returns only the given rows of the entry of the image at `index`."""
        return read_rows(self._open_entry(index), rows)

    def _open_entry(self, index: int) -> np.ndarray:
        if (entry := self.namespace.get(self.keys[index])) is None:
            raise InputError(
                f"A cache entry in {self.namespace.directory} is missing or truncated. "
                "Run the same command again to recompute it."
            )
        return entry
