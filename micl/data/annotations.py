"""Format-independent annotations, and their conversion to tags. Training uses the class names only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from micl.data.classes import Tags, is_missing_value, is_no_class_name, normalize_class_name, select_classes
from micl.structures import PRESENT, UNKNOWN

Size = tuple[float, float]
"""Width and height."""

MAX_PLACEHOLDER_COORDINATE = 2
"""A box within this many pixels of the origin, such as COCO's [1, 1, 1, 1], only satisfies a file format."""


@dataclass(frozen=True, slots=True)
class AnnotatedObject:
    name: str
    difficult: bool
    box: tuple[float, ...] | None
    """Zero-based xyxy, not yet validated, so that no box can fail training. NaN marks an invalid number."""
    location: str
    """The file and the entry, for messages."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """The annotation of one image."""

    objects: Sequence[AnnotatedObject]
    size: Size | None = None
    """The image size that the file states, to which the boxes refer."""
    is_normalized: bool = False
    """Whether the coordinates are fractions of the image size, as in YOLO."""
    error: str | None = None
    """Why the file could not be parsed, if only evaluation needs it."""

    @property
    def tags(self) -> Tags:
        """A class with only difficult objects is UNKNOWN."""
        unknown_tags = {instance.name: UNKNOWN for instance in self.objects}
        return unknown_tags | {instance.name: PRESENT for instance in self.objects if not instance.difficult}

    def get_stated_size(self) -> Size | None:
        """Returns `size`, or None if the file gives 0 or no number for it."""
        return (
            self.size
            if self.size is not None and all(0 < length < math.inf for length in self.size)
            else None
        )


def is_full_image_box(box: Sequence[float], size: Size) -> bool:
    """Returns whether the xyxy `box` covers an image of `size`, to within one pixel."""
    return len(box) == 4 and max(box[:2]) <= 1 and box[2] >= size[0] - 1 and box[3] >= size[1] - 1


def find_non_class_names(annotations: Sequence[Annotation]) -> set[str]:
    """Returns the normalized labels, such as a camera trap's `empty` or `unknown`, that describe an image.

    Such a label is a class after all if it marks a region of an image, like an `empty` parking space.
    """
    names = {instance.name for annotation in annotations for instance in annotation.objects}
    candidates = {name for name in names if is_no_class_name(name) or is_missing_value(name)}
    region_names = {
        instance.name
        for annotation in annotations
        for instance in annotation.objects
        if instance.name in candidates and _is_region(instance.box, annotation)
    }
    return set(map(normalize_class_name, candidates)) - set(map(normalize_class_name, region_names))


def select_annotated_classes(
    annotations: Sequence[Annotation], requested: Sequence[str] | None
) -> tuple[str, ...]:
    """Returns the `requested` classes, or else all that are present, except `find_non_class_names`."""
    excluded = set() if requested else find_non_class_names(annotations)
    tags = (
        {name: value for name, value in annotation.tags.items() if normalize_class_name(name) not in excluded}
        for annotation in annotations
    )
    return select_classes(tags, requested)


def _is_region(box: Sequence[float] | None, annotation: Annotation) -> bool:
    """Returns False for a placeholder: no box, an empty box, one at the origin, or the full image."""
    if box is None or len(box) != 4:
        return False
    width, height = box[2] - box[0], box[3] - box[1]
    if annotation.is_normalized:
        return width > 0 and height > 0 and min(width, height) < 1
    size = annotation.get_stated_size()
    is_placeholder = max(box) <= MAX_PLACEHOLDER_COORDINATE or (size and is_full_image_box(box, size))
    return width > 0 and height > 0 and not is_placeholder
