"""`micl.ops.tiles` for PIL images and `Detections`."""

from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from micl.ops.tiles import compute_tile_window, count_tiles, merge_tile_boxes
from micl.structures import Detections


def crop_tiles(image: Image.Image) -> Iterator[Image.Image]:
    """Yields the tiles of `image` in order. A near-square image is its own only tile."""
    tile_count = count_tiles(image.size)
    for index in range(tile_count):
        yield image if tile_count == 1 else image.crop(compute_tile_window(image.size, index, tile_count))


def merge_tile_detections(detections: Sequence[Detections], size: tuple[int, int]) -> Detections:
    """Merges each tile's `detections`, in fractions of the tile, into those of an image of `size`."""
    if not any(map(len, detections)):
        return Detections.join([])
    columns = zip(*((entry.boxes, entry.scores, entry.labels) for entry in detections), strict=True)
    boxes, scores, labels = (pad_sequence(list(column), batch_first=True) for column in columns)
    return Detections(*merge_tile_boxes(boxes, scores, labels, torch.tensor(size)))
