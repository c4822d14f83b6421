"""The downscaled training images that the CRF reads."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from micl.engine.cached_arrays import CachedArrays
from micl.engine.stage import RunContext
from micl.structures import Photo
from micl.training.cache_fill import fill_cache
from micl.training.frozen.tiles import open_tiles, split_images


def get_thumbnails(context: RunContext, size: int) -> CachedArrays:
    """Returns a cached array (3, size, size) uint8 for each tile of the training images."""

    def resize_batch(tiles: Sequence[Photo]) -> list[np.ndarray]:
        thumbnails = (image.resize((size, size), Image.Resampling.BOX) for image in open_tiles(tiles, size))
        return [np.asarray(thumbnail).transpose(2, 0, 1) for thumbnail in thumbnails]

    def build_cache() -> CachedArrays:
        tiles = split_images(context, context.data.photos)
        return fill_cache(context, tiles, "thumbnails", size, lambda _: 3 * size**2, lambda: resize_batch, 8)

    return context.get_or_create(("thumbnails", size), build_cache)
