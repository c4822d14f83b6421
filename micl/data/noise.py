"""Injects label noise, to measure a method's robustness to false tags."""

from dataclasses import replace

import torch

from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, TaggedPhotos


def add_false_tags(data: TaggedPhotos, fraction: float, seed: int) -> TaggedPhotos:
    """Sets random ABSENT tags to PRESENT, until `fraction` of the positive tags are false.

    The fraction holds per class, because uniform noise over all absent tags would dominate rare classes.
    """
    if not 0 <= fraction < 1:
        raise InputError(f"The fraction of false tags is {fraction}. It must be at least 0 and less than 1.")
    # Rounding the running total, rather than each class, keeps the overall fraction exact.
    cumulative_counts = (
        ((data.tags == PRESENT).sum(0).cumsum(0).double() * fraction / (1 - fraction)).round().long()
    )
    tags, generator = data.tags.clone(), torch.Generator().manual_seed(seed)
    for label, count in enumerate(cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1)).tolist()):
        negatives = (tags[:, label] == ABSENT).nonzero()[:, 0]
        if count > len(negatives):
            raise InputError(
                f"A fraction of {fraction} false tags needs {count} images without '{data.classes[label]}', "
                f"and there are {len(negatives)}. Lower the fraction."
            )
        tags[negatives[torch.randperm(len(negatives), generator=generator)[:count]], label] = PRESENT
    return replace(data, tags=tags)
