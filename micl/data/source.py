"""The protocol of a dataset, which `data=` selects, and accessors for its optional features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Protocol, runtime_checkable

from pydantic import AfterValidator

from micl.structures import TaggedPhotos
from micl.truth import Truth

AbsolutePath = Annotated[Path, AfterValidator(Path.absolute)]
"""A path that a run's `config.yaml` records, which must stay valid in any working directory."""


class Source(Protocol):
    def training(self) -> TaggedPhotos:
        """Returns the training images."""

    def evaluation(self) -> TaggedPhotos | None:
        """Returns the evaluation images, with the same classes, or None if the dataset has none."""

    def truth(self, images: TaggedPhotos) -> Sequence[Truth | None] | None:
        """Returns the ground truth of each of `images`, for evaluation only, or None if there is none.

        An entry is None for an image without usable boxes, which the box metrics then exclude.
        """


@runtime_checkable
class HasCategoryIds(Protocol):
    def category_ids(self, classes: Sequence[str]) -> list[int | str]:
        """Returns the id of each class in the dataset's own files."""


@runtime_checkable
class HasOptionalHoldout(Protocol):
    def is_evaluation_held_out(self) -> bool: ...


@runtime_checkable
class HasCocoFile(Protocol):
    def get_evaluation_coco_path(self) -> Path: ...


def get_source_category_ids(source: Source, classes: Sequence[str]) -> list[int | str] | None:
    """Returns the `category_ids` for `write_detections`, so that results keep the dataset's ids."""
    return source.category_ids(classes) if isinstance(source, HasCategoryIds) else None


def is_evaluation_held_out(source: Source) -> bool:
    """Returns whether `source.evaluation()` is a holdout of the user's images, not a separate split."""
    if isinstance(source, HasOptionalHoldout):
        return source.is_evaluation_held_out()
    return bool(getattr(source, "holdout", 0))


def get_evaluation_coco_path(source: Source) -> Path | None:
    """Returns the COCO file that annotates `source.evaluation()`, if there is one."""
    if isinstance(source, HasCocoFile):
        return source.get_evaluation_coco_path()
    path = getattr(source, "boxes", None)
    return path if isinstance(path, Path) and path.suffix.lower() == ".json" else None
