"""The content of `metrics.json`. Metrics are percentages, or None if there is no data to compute them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from micl.evaluation.coco import compute_coco_metrics
from micl.evaluation.localization import (
    ERROR_TYPES,
    classify_errors,
    compute_agreement,
    compute_corloc,
    compute_missed_fraction,
)
from micl.evaluation.matching import (
    IOU_THRESHOLD,
    compute_class_means,
    concatenate_detections,
    concatenate_ground_truth,
    find_present_pairs,
    remove_difficult,
)
from micl.evaluation.tags import compute_display_threshold, compute_image_scores, compute_tag_curve
from micl.evaluation.voc import compute_voc_curves
from micl.structures import ABSENT, Detections, Round, TaggedPhotos
from micl.truth import Truth


def score_detections(
    detections: Sequence[Detections],
    ground_truth: Sequence[Truth | None] | None,
    classes: Sequence[str],
    eleven_point: bool,
    coco: bool = True,
) -> dict[str, Any]:
    """Returns the average precision on the images whose ground truth is not None.

    `map` and `ap` are 11-point AP if `eleven_point`, and otherwise the area under the curve.
    """
    eleven_point_ap = area_ap = torch.full((len(classes),), math.nan)
    if ground_truth is not None:
        curves = compute_voc_curves(detections, ground_truth, len(classes))
        eleven_point_ap = torch.tensor([curve.eleven_point for curve in curves], dtype=torch.float64)
        area_ap = torch.tensor([curve.area for curve in curves], dtype=torch.float64)
    ap = eleven_point_ap if eleven_point else area_ap
    metrics: dict[str, Any] = {
        "map": _compute_mean(ap),
        "map_11_point": _compute_mean(eleven_point_ap),
        "map_area": _compute_mean(area_ap),
        "ap": _key_by_class(ap, classes),
        **_count_scored_images("map_images", ground_truth),
    }
    if coco:
        metrics["coco"] = (
            None if ground_truth is None else compute_coco_metrics(detections, ground_truth, len(classes))
        )
    return metrics


def score_training(
    pseudo_labels: Sequence[Detections],
    rounds: Sequence[Round],
    data: TaggedPhotos,
    ground_truth: Sequence[Truth | None] | None,
) -> dict[str, Any]:
    """Returns CorLoc and the error breakdown of `pseudo_labels` and of each round, on the training images."""
    class_count = len(data.classes)
    detections = concatenate_detections(pseudo_labels, class_count)
    objects = concatenate_ground_truth(ground_truth or [], class_count)
    pairs = find_present_pairs(data)
    non_absent_pairs = (data.tags.flatten() != ABSENT).nonzero()[:, 0]
    corloc = compute_corloc(detections, remove_difficult(objects), pairs, class_count)
    corloc_with_difficult = compute_corloc(detections, objects, non_absent_pairs, class_count)
    return {
        "corloc": _compute_mean(corloc),
        "corloc_with_difficult": _compute_mean(corloc_with_difficult),
        "corloc_per_class": _key_by_class(corloc, data.classes),
        **_count_scored_images("corloc_images", ground_truth),
        "errors": _summarize_errors(detections, objects, pairs, class_count),
        "rounds": [_score_round(round_, objects, pairs, data.classes) for round_ in rounds],
    }


def score_tags(
    detections: Sequence[Detections], data: TaggedPhotos, thresholds: Sequence[float] | None = None
) -> dict[str, Any]:
    """Returns the metrics of classifying each image by its top detection scores.

    Accuracy is computed at `thresholds`. If None, they are fitted to `data`, which overestimates it.
    """
    class_scores = compute_image_scores(detections, data)
    if thresholds is None:
        thresholds = [compute_display_threshold(*scores) for scores in class_scores]
    ap = torch.tensor([compute_tag_curve(*scores).area for scores in class_scores], dtype=torch.float64)
    counts = [
        [(positives >= threshold).sum(), len(positives), (negatives >= threshold).sum(), len(negatives)]
        for (positives, negatives), threshold in zip(class_scores, thresholds, strict=True)
    ]
    true_positives, positive_counts, false_positives, negative_counts = torch.tensor(
        counts, dtype=torch.float64
    ).T
    image_counts = positive_counts + negative_counts
    accuracy = (true_positives + negative_counts - false_positives) / image_counts
    return {
        "map": _compute_mean(ap),
        "ap": _key_by_class(ap, data.classes),
        "accuracy": _compute_mean(accuracy),
        "accuracy_without_boxes": _compute_mean(negative_counts / image_counts),
        "accuracy_per_class": _key_by_class(accuracy, data.classes),
        "precision_per_class": _key_by_class(
            true_positives / (true_positives + false_positives), data.classes
        ),
        "recall_per_class": _key_by_class(true_positives / positive_counts, data.classes),
    }


def compute_display_thresholds(detections: Sequence[Detections], data: TaggedPhotos) -> list[float]:
    """Returns each class's minimum score for displaying a box. It is fitted to tags only."""
    return [compute_display_threshold(*scores) for scores in compute_image_scores(detections, data)]


def _count_scored_images(key: str, ground_truth: Sequence[Truth | None] | None) -> dict[str, dict[str, int]]:
    """Returns the metrics entry `key`, which exists only if some images are excluded."""
    entries = ground_truth or ()
    scored_count = sum(truth is not None for truth in entries)
    return {key: {"scored": scored_count, "total": len(entries)}} if scored_count < len(entries) else {}


def _score_round(round_: Round, objects: Truth, pairs: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    class_count = len(classes)
    detector = concatenate_detections([entry.detections for entry in round_.detector], class_count)
    segmenter = concatenate_detections([entry.detections for entry in round_.segmenter], class_count)
    selected = concatenate_detections(round_.selected, class_count)
    is_selected = torch.isin(pairs, selected.labels)
    has_agreement = compute_agreement(detector, segmenter, pairs) >= IOU_THRESHOLD
    errors = {
        "detector": _summarize_errors(detector, objects, pairs, class_count),
        "segmenter": _summarize_errors(segmenter, objects, pairs, class_count),
        "selected": _summarize_errors(selected, objects, pairs[is_selected], class_count),
    }
    selected_fractions = compute_class_means(is_selected, pairs, class_count)
    return {
        "selected": _compute_mean(is_selected, scale=1),
        **{f"corloc_{source}": summary["correct"] if summary else None for source, summary in errors.items()},
        "selected_per_class": _key_by_class(selected_fractions, classes, scale=1),
        "agreement": _compute_mean(has_agreement),
        "agreement_per_class": _key_by_class(compute_class_means(has_agreement, pairs, class_count), classes),
        "errors": errors,
    }


def _summarize_errors(
    detections: Detections, objects: Truth, pairs: Tensor, class_count: int
) -> dict[str, Any] | None:
    """Averages the error types over classes, so that `correct` equals CorLoc and they sum to 100."""
    breakdown = classify_errors(detections, objects, pairs, class_count)
    if not len(breakdown.pairs):
        return None
    is_mislocalized = ~breakdown.has_type("correct") & ~breakdown.has_type("no_box")
    too_large, too_small = breakdown.too_large[is_mislocalized], breakdown.too_small[is_mislocalized]
    return {
        **{
            name: _compute_mean(compute_class_means(breakdown.has_type(name), breakdown.pairs, class_count))
            for name in ERROR_TYPES
        },
        "missed_instances": _compute_mean(compute_missed_fraction(detections, objects, pairs, class_count)),
        "mislocalized": {
            "too_large": _compute_mean(too_large),
            "too_small": _compute_mean(too_small),
            "other": _compute_mean(~too_large & ~too_small),
        },
    }


def _compute_mean(fractions: Tensor, scale: float = 100) -> float | None:
    return _scale_metric(fractions.double().nanmean().item(), scale)


def _key_by_class(fractions: Tensor, classes: Sequence[str], scale: float = 100) -> dict[str, float | None]:
    return {
        name: _scale_metric(value, scale) for name, value in zip(classes, fractions.tolist(), strict=True)
    }


def _scale_metric(fraction: float, scale: float) -> float | None:
    return None if math.isnan(fraction) else scale * fraction
