"""CorLoc and localization errors. Detections and objects are concatenated as in `matching`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from micl.evaluation.matching import (
    IOU_THRESHOLD,
    compute_class_means,
    find_best_matches,
    find_candidate_matches,
    remove_difficult,
    select_top_boxes,
)
from micl.ops.boxes import box_area, box_intersection, iou
from micl.structures import Detections
from micl.truth import Truth

ERROR_TYPES = ("correct", "merged", "too_large", "part", "wrong_class", "other", "no_box")
"""The categories of a pair's top box. The first whose condition holds applies."""

CONTAINMENT_THRESHOLD = 0.7
"""A box is `too_large` if it covers this fraction of the object, and a `part` if this fraction is inside."""

MERGE_THRESHOLD = 0.5
"""A box is `merged` if it covers this fraction of each of two objects of its class."""


@dataclass(frozen=True)
class ErrorBreakdown:
    """Describes the top box of each pair that has a non-difficult object. All fields are (pairs,)."""

    pairs: Tensor
    ious: Tensor
    """The highest IoU with such an object."""
    error_types: Tensor
    """Indices into ERROR_TYPES."""
    too_large: Tensor
    too_small: Tensor
    """`too_large` and `too_small` are the only two categories of mislocalization in MICL's Figure 6."""

    def has_type(self, error_type: str) -> Tensor:
        return self.error_types == ERROR_TYPES.index(error_type)


def compute_corloc(detections: Detections, objects: Truth, pairs: Tensor, class_count: int) -> Tensor:
    """Returns, per class, the fraction of `pairs` with an object whose top box matches one; NaN if none."""
    pairs = pairs[torch.isin(pairs, objects.labels)]
    ious, _ = find_best_matches(select_top_boxes(detections, pairs), objects)
    return compute_class_means(ious >= IOU_THRESHOLD, pairs, class_count)


def classify_errors(
    detections: Detections, objects: Truth, pairs: Tensor, class_count: int
) -> ErrorBreakdown:
    """Assigns one of ERROR_TYPES to the top box of each of `pairs`."""
    targets = remove_difficult(objects)
    pairs = pairs[torch.isin(pairs, targets.labels)]
    top_detections = select_top_boxes(detections, pairs)
    boxes = top_detections.boxes.double()
    ious, target_indices = find_best_matches(top_detections, targets)
    intersections = box_intersection(boxes, targets.boxes[target_indices])
    too_large = (ious > 0) & (
        intersections >= CONTAINMENT_THRESHOLD * box_area(targets.boxes[target_indices])
    )
    too_small = (ious > 0) & (intersections >= CONTAINMENT_THRESHOLD * box_area(boxes))

    covered_counts = torch.zeros_like(pairs)
    matches_other_class = torch.zeros_like(too_large)
    for box_indices, object_indices in find_candidate_matches(
        pairs // class_count, objects.labels // class_count
    ):
        box, object_box = boxes[box_indices], objects.boxes[object_indices]
        is_same_class = pairs[box_indices] == objects.labels[object_indices]
        is_covered = box_intersection(box, object_box) >= MERGE_THRESHOLD * box_area(object_box)
        covered_counts[box_indices] += is_same_class & is_covered
        matches_other_class[box_indices] |= ~is_same_class & (iou(box, object_box) >= IOU_THRESHOLD)

    is_correct, is_merged = ious >= IOU_THRESHOLD, covered_counts >= 2
    has_box = torch.isin(pairs, detections.labels)
    conditions = [is_correct, is_merged, too_large, too_small, matches_other_class, has_box, ~has_box]
    return ErrorBreakdown(pairs, ious, torch.stack(conditions).byte().argmax(0), too_large, too_small)


def compute_missed_fraction(
    detections: Detections, objects: Truth, pairs: Tensor, class_count: int
) -> Tensor:
    """Returns, per class, the fraction of the objects of `pairs` that no detection of any score matches."""
    targets = remove_difficult(objects)
    ious, target_indices = find_best_matches(detections, targets)
    is_missed = torch.ones_like(targets.difficult).index_fill_(
        0, target_indices[ious >= IOU_THRESHOLD], False
    )
    is_included = torch.isin(targets.labels, pairs)
    return compute_class_means(is_missed[is_included], targets.labels[is_included], class_count)


def compute_agreement(first: Detections, second: Detections, pairs: Tensor) -> Tensor:
    """Returns the IoU (pairs,) of the top boxes of `first` and `second`; 0 where either has none."""
    return iou(select_top_boxes(first, pairs).boxes, select_top_boxes(second, pairs).boxes)
