"""Splits a dataset into training and held-out images."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from micl.data.cache import hash_file
from micl.structures import PRESENT, Photo, TaggedPhotos


def split_holdout(data: TaggedPhotos, fraction: float) -> tuple[TaggedPhotos, TaggedPhotos | None]:
    """Holds out `fraction` of each class and of the untagged images, rounded down. Returns both splits.

    The split depends on file names, not on their order or a seed, so runs are comparable. Identical
    files are in the same split.
    """
    if fraction == 0:
        return data, None
    originals, is_present = find_first_duplicates(data.photos), data.tags.numpy() == PRESENT
    counts = is_present.sum(0).tolist()
    by_rarest_class = defaultdict(list)
    for index in set(originals):
        labels = is_present[index].nonzero()[0].tolist()
        by_rarest_class[min(labels, key=counts.__getitem__, default=None)].append(index)
    held_out = set()
    for group in by_rarest_class.values():
        group.sort(key=lambda index: hashlib.sha256(ascii(data.photos[index].name).encode()).digest())
        held_out.update(group[: int(fraction * len(group) + 1e-9)])

    def select_split(is_held_out: bool) -> TaggedPhotos:
        indices = [index for index, original in enumerate(originals) if (original in held_out) == is_held_out]
        return TaggedPhotos([data.photos[index] for index in indices], data.classes, data.tags[indices])

    return select_split(False), select_split(True) if held_out else None


def find_first_duplicates(images: Sequence[Photo]) -> list[int]:
    """Returns, for each image, the index of the first identical file. Only files of equal size are read."""
    file_sizes = [image.path.stat().st_size for image in images]
    counts, first_indices = Counter(file_sizes), dict[int | str, int]()
    return [
        first_indices.setdefault(hash_file(image.path) if counts[file_size] > 1 else file_size, index)
        for index, (image, file_size) in enumerate(zip(images, file_sizes, strict=True))
    ]
