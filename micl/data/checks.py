"""Checks, before training, that the tags are sufficient to learn from."""

from collections.abc import Sequence

import torch

from micl.data.classes import check_class_count
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, TaggedPhotos
from micl.utils.messages import format_list

MIN_IMAGE_COUNT = 10
"""With fewer positive or negative images, backgrounds predict a tag as well as objects do."""

MAX_COOCCURRENCE = 0.95
"""Two classes are inseparable if this fraction of the images with either tag have both."""


def check_learnable(data: TaggedPhotos) -> list[str]:
    """Raises `InputError` if no class can be learned, and returns a warning for each lesser problem."""
    check_class_count(len(data.classes))
    present, absent = (data.tags == PRESENT).sum(0), (data.tags == ABSENT).sum(0)

    def format_classes(mask: torch.Tensor, counts: torch.Tensor | None = None) -> str:
        return format_list(
            f"'{data.classes[c]}'" + ("" if counts is None else f" ({int(counts[c])})")
            for c in mask.nonzero()[:, 0].tolist()
        )

    if not present.any():
        raise InputError(f"None of the {len(data)} training images has a tag. Tag those that show a class.")
    if not ((present > 0) & (absent > 0)).any():
        raise InputError(
            f"Every training image is tagged with {format_classes(present > 0)}, so objects cannot be "
            "separated from background. Add negative images of similar scenes: with an empty tags cell, "
            "or with data=folders in a directory named 'none'."
        )
    weaknesses = (
        (present == 0, None, "No training image is tagged with {}, so it will not be detected."),
        (
            (present > 0) & (absent == 0),
            None,
            "Every training image is tagged with {}, so its boxes will be unreliable. Add negative images.",
        ),
        (
            (present > 0) & (present < MIN_IMAGE_COUNT),
            present,
            "Few training images are tagged with {}. Expect poor boxes; use 50 or more per class.",
        ),
        (
            (absent > 0) & (absent < MIN_IMAGE_COUNT),
            absent,
            "Few training images are without {}. Add negative images of similar scenes.",
        ),
    )
    warnings = [
        template.format(format_classes(mask, counts)) for mask, counts, template in weaknesses if mask.any()
    ]
    if pairs := _find_inseparable_pairs(data):
        warnings.append(
            f"Tags cannot separate classes that nearly always co-occur: {format_list(pairs)}. "
            "Add images with one and not the other, or merge them."
        )
    return warnings


def _find_inseparable_pairs(data: TaggedPhotos) -> Sequence[str]:
    intersection = torch.zeros(len(data.classes), len(data.classes))
    for rows in data.tags.split(4096):
        is_present = (rows == PRESENT).float()
        intersection += is_present.T @ is_present
    union = intersection.diagonal()[:, None] + intersection.diagonal() - intersection
    pairs = ((intersection > 0) & (intersection >= MAX_COOCCURRENCE * union)).triu(1).nonzero().tolist()
    return [f"'{data.classes[a]}' with '{data.classes[b]}'" for a, b in pairs]
