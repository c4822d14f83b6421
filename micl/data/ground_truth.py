"""Validates annotated boxes and converts them to `Truth`. An unusable box is reported, never an error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from micl.data.annotations import MAX_PLACEHOLDER_COORDINATE, Annotation, Size, is_full_image_box
from micl.data.classes import index_classes, normalize_class_name
from micl.data.images import is_exif_rotated
from micl.structures import ABSENT, Photo, TaggedPhotos
from micl.truth import Truth
from micl.utils.messages import format_list
from micl.utils.progress import log_info

MAX_NORMALIZED_COORDINATE = 1.5
"""The largest corner that a YOLO box can have if its center and size are at most 1."""

MAX_LISTED_IMAGES = 100
"""Limits the list of images without boxes, which may be most of a dataset. Invalid boxes are all listed."""


@dataclass
class _Findings:
    defects: list[str] = field(default_factory=list)
    images_without_boxes: list[str] = field(default_factory=list)
    rescaled_images: list[str] = field(default_factory=list)


def build_ground_truth(
    data: TaggedPhotos, annotations: Sequence[Annotation | None]
) -> list[Truth | None] | None:
    """Returns the ground truth of each image, and logs all that is unusable in one message.

    An invalid box is dropped. An image's entry is None if that leaves one of its classes without a box, or
    if it may contain a class but has no boxes. The result is None if no usable box remains.
    """
    boxes = [instance.box for annotation in annotations if annotation for instance in annotation.objects]
    if boxes and all(box is None for box in boxes):
        return None
    class_indices, findings = index_classes(data.classes), _Findings()
    may_contain_class = (data.tags != ABSENT).any(1).tolist()
    ground_truth = [
        _convert_annotation(annotation or Annotation(()), image, needs_boxes, class_indices, findings)
        for image, annotation, needs_boxes in zip(data.photos, annotations, may_contain_class, strict=True)
    ]
    usable = [(image, truth) for image, truth in zip(data.photos, ground_truth, strict=True) if truth]
    box_count = sum(len(truth.boxes) for _, truth in usable)
    if box_count > 1 and all(
        is_full_image_box(box, image.size) for image, truth in usable for box in truth.boxes.tolist()
    ):
        log_info(f"All {box_count:,} boxes cover their whole image, so they are placeholders and not scored.")
        return None
    has_ground_truth = box_count > 0 or len(usable) == len(data)
    _log_findings(findings, len(usable) if has_ground_truth else 0, len(data))
    return ground_truth if has_ground_truth else None


def find_box_defect(box: Sequence[float] | None, size: Size) -> str | None:
    """Returns why the xyxy `box` is invalid in an image of `size`, or None if it is valid."""
    if box is None:
        return "is missing"
    if len(box) != 4 or not all(map(math.isfinite, box)):
        return "needs four numbers, such as 12 or 12.5"
    if box[2] <= box[0] or box[3] <= box[1]:
        return "is empty, or has its corners swapped"
    if box[0] >= size[0] or box[1] >= size[1] or min(box[2:]) <= 0:
        return f"lies outside the image, which is {_format_size(size)}"
    if max(box) <= MAX_PLACEHOLDER_COORDINATE:
        return "is a placeholder, or is in fractions of the image instead of pixels"
    return None


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Returns whether one size is the other resized. Resizing rounds the smaller one by up to a pixel."""
    cross_difference = abs(first[0] * second[1] - first[1] * second[0])
    return min(*first, *second) > 0 and cross_difference <= max(*first, *second)


def _convert_annotation(
    annotation: Annotation,
    image: Photo,
    needs_boxes: bool,
    class_indices: Mapping[str, int],
    findings: _Findings,
) -> Truth | None:
    if annotation.error is not None:
        findings.defects.append(annotation.error)
        return None
    if needs_boxes and all(instance.box is None for instance in annotation.objects):
        findings.images_without_boxes.append(image.name)
        return None
    objects = [
        (instance, class_indices[name])
        for instance in annotation.objects
        if (name := normalize_class_name(instance.name)) in class_indices
    ]
    size = annotation.get_stated_size() or image.size
    if objects and size != image.size:
        sizes = f"stated as {_format_size(size)}, upright image {_format_size(image.size)}"
        if cause := _find_size_defect(annotation, size, image):
            findings.defects.append(f"{objects[0][0].location} ({image.name}, {sizes}): {cause}.")
            return None
        findings.rescaled_images.append(f"{image.name} ({sizes})")
    rows = []
    for instance, label in objects:
        box = instance.box
        if box and annotation.is_normalized:
            is_in_pixels = max(box) > MAX_NORMALIZED_COORDINATE
            box = _rescale_box(box, (1, 1), size)
            defect = "is not normalized to the range 0 to 1" if is_in_pixels else find_box_defect(box, size)
        else:
            defect = find_box_defect(box, size)
        if defect is not None:
            findings.defects.append(f"{instance.location} ({instance.name} in {image.name}): box {defect}.")
        elif box is not None:
            rows.append((_rescale_box(box, size, image.size), label, instance.difficult))
    if {label for _, label, _ in rows} != {label for _, label in objects}:
        return None
    return Truth(
        torch.tensor([box for box, _, _ in rows], dtype=torch.float32).view(-1, 4),
        torch.tensor([label for _, label, _ in rows], dtype=torch.int64),
        torch.tensor([difficult for _, _, difficult in rows], dtype=torch.bool),
    )


def _find_size_defect(annotation: Annotation, stated_size: Size, image: Photo) -> str | None:
    """Returns why boxes for `stated_size` cannot be rescaled to `image`, or None if they can."""
    if not has_same_aspect_ratio(stated_size, image.size):
        if has_same_aspect_ratio(stated_size[::-1], image.size) and is_exif_rotated(image.path):
            # Some tools state the stored size but display the upright image, so rotating would be a guess.
            return "the size is that before the EXIF rotation, so the orientation of the boxes is unknown"
        return "the aspect ratios differ, so the image may have been cropped, padded or rotated"
    boxes = [instance.box for instance in annotation.objects if instance.box and len(instance.box) == 4]
    if stated_size < image.size and any(
        x2 > stated_size[0] + 1 or y2 > stated_size[1] + 1 for _, _, x2, y2 in boxes
    ):
        return "a box exceeds the stated size, so the scale of the boxes is unknown"
    return None


def _rescale_box(box: Sequence[float], source: Size, target: Size) -> tuple[float, ...]:
    return tuple(value * (target[index % 2] / source[index % 2]) for index, value in enumerate(box))


def _format_size(size: Size) -> str:
    return f"{size[0]:g} x {size[1]:g}"


def _log_findings(findings: _Findings, usable_count: int, image_count: int) -> None:
    if names := findings.rescaled_images:
        log_info(f"Rescaled the boxes of {len(names):,} images to the image size: {format_list(names, 3)}.")
    lines = list(findings.defects)
    if names := findings.images_without_boxes:
        lines.append(f"Images without boxes: {len(names):,} ({format_list(names, MAX_LISTED_IMAGES)}).")
    if lines:
        heading = f"Box metrics use {usable_count:,} of {image_count:,} images. Tags are unaffected. Ignored:"
        log_info("\n  ".join([heading, *lines]))
