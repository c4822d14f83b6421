"""Data sources whose tags are in a table (`data=tags`) or in directory names (`data=folders`)."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import NonNegativeFloat

from micl.config.components import Fraction
from micl.data.box_files import read_ground_truth
from micl.data.classes import (
    NO_CLASS_NAMES,
    Tags,
    build_tagged_images,
    index_classes,
    is_missing_value,
    is_no_class_name,
    merge_tags,
    normalize_class_name,
    select_classes,
)
from micl.data.formats.tag_columns import ColumnSelector
from micl.data.formats.tag_table import TagRow, read_tag_table
from micl.data.holdout import find_first_duplicates, split_holdout
from micl.data.listing import photo_names, read_listed_images
from micl.data.names import resolve_image_names
from micl.data.source import AbsolutePath
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN, TaggedPhotos
from micl.truth import Truth
from micl.utils.messages import format_list

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True, kw_only=True)
class TagSource(ABC):
    root: AbsolutePath
    holdout: Fraction = 0.1
    """The fraction of the images that is held out for evaluation."""
    classes: tuple[str, ...] | None = None
    """The classes to learn. A name listed here is a class even if it is a negative or a missing value."""
    negatives: tuple[str, ...] = NO_CLASS_NAMES
    """Tags and directory names that mean "none of the classes"."""
    boxes: AbsolutePath | None = None
    """Ground-truth boxes, for evaluation only."""

    def training(self) -> TaggedPhotos:
        return self._splits[0]

    def evaluation(self) -> TaggedPhotos | None:
        return self._splits[1]

    def truth(self, images: TaggedPhotos) -> list[Truth | None] | None:
        return None if self.boxes is None else read_ground_truth(self.boxes, images, self._tags_by_image)

    def list_unused_images(self) -> list[str]:
        return [name for name in self._image_names if name not in self._tags_by_image]

    def get_reading_notes(self) -> list[str]:
        groups = {"no class": self._no_class_names, "unknown": self._missing_values}
        return [
            f"Tags read as {meaning}: {format_list(sorted(names))}. To train one, list it in data.classes."
            for meaning, names in groups.items()
            if names
        ]

    @abstractmethod
    def _read_tags(self) -> Mapping[str, Tags]:
        """Returns the tags of each image, by its path under `root`."""

    @cached_property
    def _image_names(self) -> list[str]:
        return photo_names(self.root)

    @cached_property
    def _tags_by_image(self) -> Mapping[str, Tags]:
        return self._read_tags()

    @cached_property
    def _unrequested_names(self) -> set[str]:
        requested = index_classes(self.classes or ())
        names = {name for tags in self._tags_by_image.values() for name in tags}
        return {name for name in names if normalize_class_name(name) not in requested}

    @cached_property
    def _no_class_names(self) -> set[str]:
        return {name for name in self._unrequested_names if is_no_class_name(name, self.negatives)}

    @cached_property
    def _missing_values(self) -> set[str]:
        return set(filter(is_missing_value, self._unrequested_names)) - self._no_class_names

    @cached_property
    def _splits(self) -> tuple[TaggedPhotos, TaggedPhotos | None]:
        if self.boxes is not None and not self.boxes.exists():
            raise InputError(
                f"data.boxes={self.boxes} does not exist. Specify a COCO file, or a directory of VOC or "
                "YOLO annotations."
            )
        return split_holdout(self._build_dataset(), self.holdout)

    def _build_dataset(self) -> TaggedPhotos:
        """Orders the images by name, so that sorting a table does not change a run."""
        names, excluded = sorted(self._tags_by_image), self._no_class_names | self._missing_values
        raw_tags = [self._tags_by_image[name] for name in names]
        tags = [{name: value for name, value in row.items() if name not in excluded} for row in raw_tags]
        classes = select_classes(tags, self.classes)
        data = build_tagged_images(read_listed_images(self.root, names), tags, classes)
        for image_tags, row in zip(data.tags.numpy(), raw_tags, strict=True):
            if PRESENT in map(row.get, self._missing_values):
                image_tags[image_tags == ABSENT] = UNKNOWN
        return data


@dataclass(frozen=True, kw_only=True)
class TagTable(TagSource):
    tags: AbsolutePath
    """A CSV, TSV or xlsx file. Images that it does not list are not used."""
    separator: str | None = None
    """The string between the tags in a cell. None: `;`, or another that the table makes unambiguous."""
    encoding: str | None = None
    image_column: str | None = None
    """The heading of the image column. None: a common one, such as `image` or `file name`."""
    tag_columns: tuple[str, ...] | str | None = None
    """The headings of the text columns, or of the 0/1 class columns, that hold the tags."""
    min_confidence: NonNegativeFloat | None = None
    """The confidence from which a row's tags are present. None: 0.5, on a scale from 0 to 1."""

    def get_reading_notes(self) -> list[str]:
        return [*self._table[1], *super().get_reading_notes()]

    @cached_property
    def _table(self) -> tuple[list[TagRow], list[str]]:
        headings = (self.tag_columns,) if isinstance(self.tag_columns, str) else self.tag_columns
        selector = ColumnSelector(self.image_column, headings or ())
        return read_tag_table(self.tags, selector, self.separator or None, self.encoding, self.min_confidence)

    def _read_tags(self) -> Mapping[str, Tags]:
        rows = self._table[0]
        paths = resolve_image_names(self.root, {row.image: row.location for row in rows}, self._image_names)
        tags: dict[str, Tags] = {}
        for row in rows:
            tags[paths[row.image]] = merge_tags(tags.get(paths[row.image], {}), row.tags)
        return tags


@dataclass(frozen=True, kw_only=True)
class ClassDirectories(TagSource):
    """Each directory in `root` is a class. Identical files in two directories are one image with both."""

    def _read_tags(self) -> Mapping[str, Tags]:
        directories = {name: name.partition("/")[0] for name in self._image_names if "/" in name}
        self._check_layout(set(directories.values()))
        return {name: {directory: PRESENT} for name, directory in directories.items()}

    def _build_dataset(self) -> TaggedPhotos:
        data = super()._build_dataset()
        originals = find_first_duplicates(data.photos)
        for index, original in enumerate(originals):
            # UNKNOWN < ABSENT < PRESENT.
            data.tags[original] = data.tags[original].maximum(data.tags[index])
        indices = sorted(set(originals))
        return replace(data, photos=[data.photos[index] for index in indices], tags=data.tags[indices])

    def _check_layout(self, directories: Iterable[str]) -> None:
        if not (keys := set(map(normalize_class_name, directories))):
            raise InputError(
                f"{self.root} has no directories of images. Create one for each class, or use data=tags."
            )
        if len(keys) > 1 and keys <= SPLIT_NAMES:
            raise InputError(
                f"The directories in {self.root} ({format_list(sorted(keys))}) are splits, not classes. "
                "Set data.root to the training directory."
            )
