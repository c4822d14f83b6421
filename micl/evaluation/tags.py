"""Image-level evaluation, without boxes: an image's score for a class is that of its top detection."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from micl.evaluation.matching import concatenate_detections
from micl.evaluation.voc import PrecisionRecallCurve
from micl.structures import ABSENT, PRESENT, Detections, TaggedPhotos

Scores = NDArray[np.float32]

FALLBACK_THRESHOLD = 0.5
"""The threshold of a class without a detection on any positive image."""

MIN_THRESHOLD_RATIO = 0.65
"""A threshold is at least this fraction of the median score of the positive images."""


def compute_image_scores(detections: Sequence[Detections], data: TaggedPhotos) -> list[tuple[Scores, Scores]]:
    """Returns, per class, the scores of the positive and of the negative images; -inf if there is no box."""
    if len(detections) != len(data):
        raise ValueError(f"detections has {len(detections)} images, but data has {len(data)}.")
    all_detections = concatenate_detections(detections, len(data.classes))
    top_scores = torch.full((data.tags.numel(),), -torch.inf).scatter_reduce_(
        0, all_detections.labels, all_detections.scores, "amax"
    )
    columns = zip(top_scores.view(data.tags.shape).numpy().T, data.tags.numpy().T, strict=True)
    return [(scores[tags == PRESENT], scores[tags == ABSENT]) for scores, tags in columns]


def compute_tag_curve(positives: Scores, negatives: Scores) -> PrecisionRecallCurve:
    """Returns one class's curve. An image without a box is never retrieved, and a negative wins a tie."""
    retrieved, false_positive_counts = _rank_positives(positives, negatives)
    return PrecisionRecallCurve.from_ranks(np.arange(len(retrieved)) + false_positive_counts, len(positives))


def compute_display_threshold(positives: Scores, negatives: Scores) -> float:
    """Returns the threshold with the highest F1, midway between the accepted and the rejected scores.

    Negative training images score almost 0, so F1 alone would lower the threshold to the weakest positive
    image, and cause false positives on new images. MIN_THRESHOLD_RATIO prevents that.
    """
    retrieved, false_positive_counts = _rank_positives(positives, negatives)
    if not len(retrieved):
        return FALLBACK_THRESHOLD
    true_positive_counts = np.arange(1, len(retrieved) + 1)
    half_f1 = true_positive_counts / (true_positive_counts + false_positive_counts + len(positives))
    min_accepted = retrieved[np.argmax(half_f1)]
    scores = np.concatenate([positives, negatives])
    max_rejected = scores[scores < min_accepted].max(initial=0)
    midpoint = (float(min_accepted) + float(max_rejected)) / 2
    return max(midpoint, MIN_THRESHOLD_RATIO * float(np.median(retrieved)))


def _rank_positives(positives: Scores, negatives: Scores) -> tuple[Scores, NDArray[np.intp]]:
    """Returns the finite positive scores, descending, and the number of negatives at or above each."""
    retrieved = np.sort(positives[positives > -np.inf])[::-1]
    return retrieved, len(negatives) - np.searchsorted(np.sort(negatives), retrieved)
