"""Average precision by the PASCAL VOC protocol (Everingham et al., 2010)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from micl.evaluation.matching import (
    IOU_THRESHOLD,
    concatenate_detections,
    concatenate_ground_truth,
    find_best_matches,
    select_annotated_images,
)
from micl.structures import Detections
from micl.truth import Truth


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """The interpolated precision-recall curve of one class. Its AP is NaN if there are no positives."""

    precision: NDArray[np.float64]
    """Entry k is the highest precision with more than k true positives."""
    positive_count: int

    @staticmethod
    def from_ranks(ranks: NDArray[np.intp], positive_count: int) -> "PrecisionRecallCurve":
        """`ranks` are the ascending, zero-based ranks of the true positives among all detections."""
        precision = np.arange(1, len(ranks) + 1) / (ranks + 1)
        return PrecisionRecallCurve(np.maximum.accumulate(precision[::-1])[::-1], positive_count)

    def sample_precision(self, step_count: int) -> NDArray[np.float64]:
        """Returns the precision at recall 0, 1 / step_count, ..., 1."""
        # Integer arithmetic keeps the grid exact: in floating point, 3 * 0.1 exceeds 3 / 10.
        required_counts = -(-np.arange(step_count + 1) * self.positive_count // step_count)
        return np.append(self.precision, 0)[(required_counts - 1).clip(0, len(self.precision))]

    @property
    def eleven_point(self) -> float:
        """The 11-point AP of VOC 2007."""
        return float(self.sample_precision(10).mean()) if self.positive_count else math.nan

    @property
    def area(self) -> float:
        """The area under the curve, which is the AP of VOC 2010 and later."""
        return float(self.precision.sum()) / self.positive_count if self.positive_count else math.nan


def compute_voc_curves(
    detections: Sequence[Detections], ground_truth: Sequence[Truth | None], class_count: int
) -> list[PrecisionRecallCurve]:
    """Returns a curve per class. Equal scores are ranked by image order, then by box order."""
    detections, annotated = select_annotated_images(detections, ground_truth)
    all_detections = concatenate_detections(detections, class_count)
    objects = concatenate_ground_truth(annotated, class_count)
    ious, object_indices = find_best_matches(all_detections, objects)
    matches = np.where(ious.numpy() >= IOU_THRESHOLD, object_indices.numpy(), -1)
    is_counted = ~np.append(objects.difficult.numpy(), False)[matches]
    matches, scores = matches[is_counted], all_detections.scores.numpy()[is_counted]
    # NumPy uses radix sort for narrow integer types.
    labels = (all_detections.labels.numpy()[is_counted] % class_count).astype(np.min_scalar_type(class_count))
    class_ends = np.bincount(labels, minlength=class_count).cumsum()
    indices_by_class = np.split(labels.argsort(kind="stable"), class_ends[:-1])
    object_counts = (objects.labels[~objects.difficult] % class_count).bincount(minlength=class_count)
    return [
        _compute_curve(scores[indices], matches[indices], object_count)
        for indices, object_count in zip(indices_by_class, object_counts.tolist(), strict=True)
    ]


def _compute_curve(
    scores: NDArray[np.float32], matches: NDArray[np.int64], object_count: int
) -> PrecisionRecallCurve:
    ranked_matches = matches[_argsort_descending(scores)]
    matched_ranks = np.flatnonzero(ranked_matches >= 0)
    first_matches = np.unique(ranked_matches[matched_ranks], return_index=True)[1]
    return PrecisionRecallCurve.from_ranks(np.sort(matched_ranks[first_matches]), object_count)


def _argsort_descending(scores: NDArray[np.float32]) -> NDArray[np.int64]:
    """A stable argsort. Keys that end in their index are unique, so NumPy's unstable SIMD sort suffices."""
    bits = np.subtract(0, scores, dtype=np.float32).view(np.int32)  # Unlike negation, this yields no -0.
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(scores))) & 0xFFFFFFFF
