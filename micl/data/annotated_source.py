"""The base of the sources whose tags and boxes come from the same annotations: COCO, VOC and YOLO."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from micl.data.annotations import Annotation, find_non_class_names, select_annotated_classes
from micl.data.classes import build_tagged_images, index_classes, is_missing_value, normalize_class_name
from micl.data.ground_truth import build_ground_truth
from micl.data.holdout import split_holdout
from micl.data.listing import read_listed_images
from micl.errors import InputError
from micl.structures import ABSENT, UNKNOWN, TaggedPhotos
from micl.truth import Truth
from micl.utils.messages import format_list


@dataclass(frozen=True)
class AnnotatedSplit:
    directory: Path
    image_names: Sequence[str]
    """POSIX paths relative to `directory`."""
    annotations: Sequence[Annotation] | None
    """An entry per image. None for a split that is published without annotations."""
    image_ids: Sequence[int | str] | None = None
    notes: Sequence[str] = field(default_factory=tuple)
    """Sentences for the dataset summary."""

    @cached_property
    def indices_by_path(self) -> Mapping[Path, int]:
        return {self.directory / name: index for index, name in enumerate(self.image_names)}

    def build_dataset(self, classes: tuple[str, ...]) -> TaggedPhotos:
        images = read_listed_images(self.directory, self.image_names, self.image_ids)
        if self.annotations is None:
            return build_tagged_images(images, [dict.fromkeys(classes, UNKNOWN)] * len(images), classes)
        data = build_tagged_images(images, [annotation.tags for annotation in self.annotations], classes)
        unknown_labels = set(filter(is_missing_value, find_non_class_names(self.annotations)))
        unknown_labels -= index_classes(classes).keys()
        for tags, annotation in zip(data.tags.numpy(), self.annotations, strict=True):
            if any(normalize_class_name(instance.name) in unknown_labels for instance in annotation.objects):
                tags[tags == ABSENT] = UNKNOWN
        return data


class AnnotatedSource(ABC):
    """Subclasses are frozen dataclasses with the fields `classes` and `holdout`."""

    classes: tuple[str, ...] | None
    holdout: float

    def training(self) -> TaggedPhotos:
        return self._holdout_datasets[0] if self.is_evaluation_held_out() else self._training_dataset

    def evaluation(self) -> TaggedPhotos | None:
        return self._holdout_datasets[1] if self.is_evaluation_held_out() else self._evaluation_dataset

    def truth(self, images: TaggedPhotos) -> list[Truth | None] | None:
        paths = [image.path for image in images.photos]
        for split in self._iterate_splits():
            if all(path in split.indices_by_path for path in paths):
                if split.annotations is None:
                    return None
                return build_ground_truth(
                    images, [split.annotations[split.indices_by_path[p]] for p in paths]
                )
        raise ValueError("images must be a subset of either training() or evaluation().")

    def is_evaluation_held_out(self) -> bool:
        return self.holdout > 0 and self._evaluation_split is None

    def get_reading_notes(self) -> list[str]:
        notes = [note for split in self._iterate_splits() for note in split.notes]
        names = find_non_class_names(self._training_split.annotations or ())
        if names := names - index_classes(self._classes).keys():
            notes.append(
                f"Labels that are not read as classes: {format_list(sorted(names))}. "
                "To train one, list it in data.classes."
            )
        if self.is_evaluation_held_out():
            notes.append(f"The dataset has no evaluation split, so data.holdout={self.holdout:g} applies.")
        return notes

    @abstractmethod
    def _read_training_split(self) -> AnnotatedSplit: ...

    @abstractmethod
    def _read_evaluation_split(self) -> AnnotatedSplit | None:
        """Returns None if the dataset has no separate evaluation split."""

    def _has_training_split(self) -> bool:
        """Returns False if only the evaluation split is present, which suffices for `micl evaluate`."""
        return True

    def _select_classes(self) -> tuple[str, ...]:
        split = next(self._iterate_splits(), None) or self._training_split
        if split.annotations is None:
            raise InputError(
                f"None of the {len(split.image_names):,} images in {split.directory}, such as "
                f"{split.image_names[0]}, has an annotation file. Check data.root."
            )
        return select_annotated_classes(split.annotations, self.classes)

    def _iterate_splits(self) -> Iterator[AnnotatedSplit]:
        if self._has_training_split():
            yield self._training_split
        if self._evaluation_split is not None:
            yield self._evaluation_split

    @cached_property
    def _training_split(self) -> AnnotatedSplit:
        return self._read_training_split()

    @cached_property
    def _evaluation_split(self) -> AnnotatedSplit | None:
        return self._read_evaluation_split()

    @cached_property
    def _classes(self) -> tuple[str, ...]:
        return self._select_classes()

    @cached_property
    def _training_dataset(self) -> TaggedPhotos:
        return self._training_split.build_dataset(self._classes)

    @cached_property
    def _evaluation_dataset(self) -> TaggedPhotos | None:
        return None if self._evaluation_split is None else self._evaluation_split.build_dataset(self._classes)

    @cached_property
    def _holdout_datasets(self) -> tuple[TaggedPhotos, TaggedPhotos | None]:
        return split_holdout(self._training_dataset, self.holdout)
