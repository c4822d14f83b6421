"""Fills a namespace of the array cache with one array per image."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from micl.engine.cached_arrays import CachedArrays
from micl.engine.stage import RunContext
from micl.structures import Photo

BatchEncoder = Callable[[Sequence[Photo]], Sequence[np.ndarray]]


def fill_cache(
    context: RunContext,
    images: Sequence[Photo],
    namespace: str,
    identity: Any,
    get_entry_bytes: Callable[[Photo], int],
    build_encoder: Callable[[], BatchEncoder],
    batch_size: int,
) -> CachedArrays:
    """Returns the cached arrays of `images`, after computing the missing ones on all ranks.

    `identity` is JSON with everything that the arrays depend on, apart from the image. `build_encoder` is
    called only if an entry is missing, and only after the cache has accepted the entries' size.
    """
    arrays = CachedArrays(context, images, namespace, identity)
    if missing := arrays.find_missing(get_entry_bytes):
        arrays.fill(missing, build_encoder(), batch_size)
    return arrays


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Returns the SHA-256 digest of CPU tensors, which identifies a network's weights in a cache key."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().numpy().data)
    return digest.hexdigest()
