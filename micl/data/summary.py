"""Summarizes what a data source read, so that a misread is visible before training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from micl.data.listing import photo_names
from micl.data.source import Source
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN, TaggedPhotos
from micl.utils.messages import format_list

MAX_LISTED_CLASSES = 100


@runtime_checkable
class HasReadingNotes(Protocol):
    def get_reading_notes(self) -> Sequence[str]:
        """Returns sentences on how the source interpreted its files, such as the columns that it skipped."""


@runtime_checkable
class HasUnusedImages(Protocol):
    def list_unused_images(self) -> Sequence[str]:
        """Returns the paths of the images under the root that are not in the dataset."""


def summarize_dataset(source: Source) -> list[str]:
    """Returns lines with the images per class of each split, the unused images and the source's notes."""
    splits = {"Training": source.training(), "Evaluation": source.evaluation()}
    lines = [line for title, data in splits.items() if data for line in _summarize_split(title, data)]
    if unused := _list_unused_images(source, [data for data in splits.values() if data]):
        lines.append(f"Images under data.root that are not used: {len(unused):,} ({format_list(unused)}).")
    return [*lines, *(source.get_reading_notes() if isinstance(source, HasReadingNotes) else ())]


def _summarize_split(title: str, data: TaggedPhotos) -> list[str]:
    no_class_count = int((data.tags == ABSENT).all(1).sum())
    unknown_count = int((data.tags == UNKNOWN).any(1).sum())
    counts = zip(data.classes, (data.tags == PRESENT).sum(0).tolist(), strict=True)
    per_class = format_list((f"'{name}' {count:,}" for name, count in counts), MAX_LISTED_CLASSES)
    return [
        f"{title} images: {len(data):,}, of which {no_class_count:,} have no class"
        + (f" and {unknown_count:,} have unknown tags." if unknown_count else "."),
        f"  Images per class: {per_class}.",
    ]


def _list_unused_images(source: Source, splits: Sequence[TaggedPhotos]) -> Sequence[str]:
    if isinstance(source, HasUnusedImages):
        return source.list_unused_images()
    if not isinstance(root := getattr(source, "root", None), Path):
        return []
    try:
        names = photo_names(root)
    except InputError:  # A directory that the source does not need, such as lost+found, may be unreadable.
        return []
    used_paths = {image.path for data in splits for image in data.photos}
    return [name for name in names if root / name not in used_paths]
