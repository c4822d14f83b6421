"""The tiles of long images, as image records that the caches and the roles treat like any other image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, starmap

from PIL import Image
from torch import Tensor

from micl.data.images import open_image
from micl.engine.stage import RunContext
from micl.ops.tiles import compute_tile_window, count_tiles
from micl.structures import PRESENT, Photo

MAX_FOREGROUND_REPEATS = 4


@dataclass(frozen=True)
class Tile(Photo):
    """Tile `index` of the `tile_count` tiles of `source`. `path` identifies it, and names no file."""

    source: Photo
    index: int
    tile_count: int


def _split_image(context: RunContext, image_info: Photo) -> list[Photo]:
    """Returns the tiles of an image, and registers their cache keys. A near-square image is its only tile."""
    if isinstance(image_info, Tile) or (tile_count := count_tiles(image_info.size)) == 1:
        return [image_info]
    (image_hash,) = context.get_image_hashes([image_info])
    tiles: list[Photo] = []
    for index in range(tile_count):
        left, top, right, bottom = compute_tile_window(image_info.size, index, tile_count)
        suffix = f"tile-{index}-of-{tile_count}"
        path, size = image_info.path / suffix, (right - left, bottom - top)
        tiles.append(Tile(path, image_info.name, *size, image_info.id, image_info, index, tile_count))
        context.known_hashes[path] = f"{image_hash}-{suffix}"
    return tiles


def split_images(context: RunContext, images: Sequence[Photo]) -> list[Photo]:
    """Returns the tiles of all `images`, in order."""
    return [tile for image_info in images for tile in _split_image(context, image_info)]


def index_tiles(images: Sequence[Photo]) -> list[range]:
    """Returns, for each of `images`, the indices of its tiles in the result of `split_images`."""
    boundaries = accumulate((count_tiles(image_info.size) for image_info in images), initial=0)
    return list(starmap(range, pairwise(boundaries)))


def oversample_foreground(tiles: Sequence[Photo], is_foreground: Sequence[bool]) -> list[int]:
    """Returns the indices of `tiles` for one epoch, with the foreground tiles of long images repeated.

    Most tiles of a long image may be empty, and a fixed number of steps would then see few objects. The
    repeats bring an image's foreground tiles toward half of its samples.
    """
    pairs = list(zip(tiles, is_foreground, strict=True))
    foreground_counts = Counter(tile.source for tile, flag in pairs if flag and isinstance(tile, Tile))
    indices = []
    for index, (tile, flag) in enumerate(pairs):
        repeats = 1
        if flag and isinstance(tile, Tile):
            repeats = min(
                max(1, tile.tile_count // foreground_counts[tile.source] - 1), MAX_FOREGROUND_REPEATS
            )
        indices += [index] * repeats
    return indices


def oversample_tagged(tiles: Sequence[Photo], tags: Tensor) -> list[int]:
    """Applies `oversample_foreground` to the tiles that have a PRESENT tag in `tags` (tiles, C)."""
    return oversample_foreground(tiles, (tags == PRESENT).any(1).tolist())


def open_tiles(tiles: Sequence[Photo], min_side: int | None = None) -> Iterator[Image.Image]:
    """Yields the pixels of each of `tiles`. `min_side` allows `open_image` to downscale a large JPEG."""
    decode = lru_cache(1)(open_image)  # Consecutive tiles usually have the same source.
    for tile in tiles:
        if isinstance(tile, Tile):
            image = decode(tile.source.path, min_side)
            yield image.crop(compute_tile_window(image.size, tile.index, tile.tile_count))
        else:
            yield open_image(tile.path, min_side)


def open_tile(tile: Photo, min_side: int | None = None) -> Image.Image:
    return next(open_tiles([tile], min_side))
