"""Class name normalization, class selection and the tag matrix."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch

from micl.errors import InputError, make_unknown_name_error
from micl.structures import ABSENT, PRESENT, Photo, TaggedPhotos

MAX_CLASSES = 1000

NO_CLASS_NAMES = ("none", "background", "negative", "negatives", "empty", "blank")
"""The default of `data.negatives`: labels of images without any class. Camera-trap sets use the last two."""

MISSING_VALUES = frozenset(
    ("?", "na", "n/a", "n.a", "<na>", "nan", "null", "\\n", "unknown", "unlabeled", "unlabelled")
)
"""Normalized markers that R, pandas, databases and annotators write where the tags are unknown."""

Tags = Mapping[str, int]
"""One image's tag values by class name. An omitted class is ABSENT."""


def clean_class_name(name: str) -> str:
    """Collapses whitespace and removes control characters, which are invalid in XML and unsafe to print."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", unicodedata.normalize("NFC", name)).split())


@lru_cache(maxsize=32 * MAX_CLASSES)
def normalize_class_name(name: str) -> str:
    """Returns the comparison key of `name`, which is equal for `Cat`, `cat ` and `cat.`."""
    return unicodedata.normalize("NFKC", clean_class_name(name)).casefold().rstrip(".")


def is_no_class_name(name: str, negatives: Sequence[str] = NO_CLASS_NAMES) -> bool:
    """Returns whether `name` is one of `negatives`, in any spelling, including `__background__`."""
    return normalize_class_name(name).strip("_") in _normalize_negatives(tuple(negatives))


def is_missing_value(name: str) -> bool:
    return normalize_class_name(name) in MISSING_VALUES


@lru_cache
def _normalize_negatives(negatives: tuple[str, ...]) -> frozenset[str]:
    return frozenset(normalize_class_name(name).strip("_") for name in negatives)


def index_classes(classes: Sequence[str]) -> dict[str, int]:
    """Maps each normalized class name to its index."""
    return {normalize_class_name(name): index for index, name in enumerate(classes)}


def check_class_count(class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise InputError(
            f"The dataset has {class_count:,} classes, which exceeds the limit of {MAX_CLASSES:,}. "
            "Check that the tags are class names, or select a subset with data.classes=[a,b]."
        )


def select_classes(tags: Iterable[Tags], requested: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the `requested` classes in their order, or else all classes PRESENT in `tags`, sorted."""
    counts = Counter(name for image_tags in tags for name, value in image_tags.items() if value == PRESENT)
    spellings = defaultdict(list)
    for name, _ in counts.most_common():
        spellings[normalize_class_name(name)].append(clean_class_name(name))
    # Spreadsheets capitalize automatically, so a lowercase spelling takes precedence over the most frequent.
    names = {key: next(filter(str.islower, variants), variants[0]) for key, variants in spellings.items()}
    for name in requested or ():
        if normalize_class_name(name) not in names:
            raise make_unknown_name_error("class", name, names.values())
    keys = list(index_classes(requested)) if requested else sorted(names)
    check_class_count(len(keys))
    return tuple(names[key] for key in keys)


def build_tagged_images(
    images: Sequence[Photo], tags: Sequence[Tags], classes: tuple[str, ...]
) -> TaggedPhotos:
    """Builds the tag matrix, dropping names outside `classes`. Among spellings of a class, PRESENT wins."""
    indices = index_classes(classes)
    matrix = np.full((len(images), len(classes)), ABSENT, dtype=np.int8)
    for row, image_tags in zip(matrix, tags, strict=True):
        for name, value in image_tags.items():
            index = indices.get(normalize_class_name(name))
            if index is not None and value != ABSENT and row[index] != PRESENT:
                row[index] = value
    return TaggedPhotos(images, classes, torch.from_numpy(matrix))


def merge_tags(first: Tags, second: Tags) -> Tags:
    """Merges the tags of an image that is listed twice. A class PRESENT in either is PRESENT."""
    return {**first, **second} | {name: value for name, value in first.items() if value == PRESENT}
