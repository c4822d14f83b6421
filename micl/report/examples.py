"""Selects the (image, class) pairs that the report shows: a bounded number, balanced over classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from micl.evaluation.localization import compute_agreement
from micl.evaluation.matching import (
    IOU_THRESHOLD,
    concatenate_detections,
    concatenate_ground_truth,
    find_best_matches,
    find_present_pairs,
    remove_difficult,
    select_top_boxes,
)
from micl.report.record import RunRecord
from micl.structures import ABSENT
from micl.truth import Truth

MAX_EXAMPLES = 200
"""Per gallery."""

MAX_GROUP_EXAMPLES = 12
"""Per class and group."""


@dataclass(frozen=True)
class Example:
    image_index: int
    label: int
    group: str


def select_training_examples(record: RunRecord) -> list[Example]:
    """Returns each class's best, typical and worst final boxes.

    They are ranked by IoU with the ground truth, or else with the last segmenter's box, or else by score.
    """
    class_count, ground_truth = len(record.training.classes), record.training_ground_truth
    pairs = find_present_pairs(record.training)
    pairs = pairs[_is_scored(pairs, ground_truth, class_count)]
    top_detections = select_top_boxes(concatenate_detections(record.pseudo_labels, class_count), pairs)
    if ground_truth is not None:
        objects = remove_difficult(concatenate_ground_truth(ground_truth, class_count))
        quality, _ = find_best_matches(top_detections, objects)
    elif record.rounds:
        mask_boxes = [entry.detections for entry in record.rounds[-1].segmenter]
        quality = compute_agreement(top_detections, concatenate_detections(mask_boxes, class_count), pairs)
    else:
        quality = top_detections.scores
    groups: dict[str, list[list[int]]] = {"typical": [], "worst": [], "best": []}
    for ranking in _rank_images(pairs, quality, class_count):
        third, median_rank = len(ranking) // 3, len(ranking) // 2
        middle_ranks = sorted(range(third, len(ranking) - third), key=lambda rank: abs(rank - median_rank))
        groups["best"].append(ranking[:third])
        groups["worst"].append(ranking[::-1][:third])
        groups["typical"].append([ranking[rank] for rank in middle_ranks])
    return _interleave_classes(groups, class_count)


def select_evaluation_examples(record: RunRecord) -> list[Example]:
    """Returns each class's most confident true and false positives, and lowest-scoring false negatives.

    Correctness is determined by the ground-truth boxes, or else by the tags.
    """
    if record.evaluation is None or record.detections is None:
        return []
    class_count, ground_truth = len(record.evaluation.classes), record.evaluation_ground_truth
    pairs = find_present_pairs(record.evaluation)
    pairs = pairs[_is_scored(pairs, ground_truth, class_count)]
    detections = concatenate_detections(record.detections, class_count)
    detections = detections[_is_scored(detections.labels, ground_truth, class_count)]
    thresholds = torch.tensor(record.thresholds)[detections.labels % class_count]
    confident = detections[detections.scores >= thresholds].top_per_class()
    if ground_truth is None:
        is_correct = record.evaluation.tags.flatten()[confident.labels] != ABSENT
    else:
        ious, _ = find_best_matches(confident, concatenate_ground_truth(ground_truth, class_count))
        is_correct = ious >= IOU_THRESHOLD
    correct, incorrect = confident[is_correct], confident[~is_correct]
    missed = select_top_boxes(detections, pairs[~torch.isin(pairs, confident.labels)])
    groups = {
        "true_positive": _rank_images(correct.labels, correct.scores, class_count),
        "false_positive": _rank_images(incorrect.labels, incorrect.scores, class_count),
        "false_negative": _rank_images(missed.labels, -missed.scores, class_count),
    }
    return _interleave_classes(groups, class_count)


def _is_scored(pairs: Tensor, ground_truth: Sequence[Truth | None] | None, class_count: int) -> Tensor:
    """Returns a mask that is False for the pairs of images that the box metrics exclude."""
    if ground_truth is None:
        return torch.ones_like(pairs, dtype=torch.bool)
    return torch.tensor([truth is not None for truth in ground_truth], dtype=torch.bool)[pairs // class_count]


def _rank_images(pairs: Tensor, scores: Tensor, class_count: int) -> list[list[int]]:
    """Returns each class's image indices, by descending score."""
    rankings: list[list[int]] = [[] for _ in range(class_count)]
    for pair in pairs[scores.argsort(descending=True, stable=True)].tolist():
        rankings[pair % class_count].append(pair // class_count)
    return rankings


def _interleave_classes(groups: Mapping[str, Sequence[Sequence[int]]], class_count: int) -> list[Example]:
    """Takes examples round-robin by class. Classes start at different groups, so that none stays empty."""
    names = list(groups)
    queues = [
        [
            Example(groups[name][label][rank], label, name)
            for rank in range(MAX_GROUP_EXAMPLES)
            for name in names[label % len(names) :] + names[: label % len(names)]
            if rank < len(groups[name][label])
        ]
        for label in range(class_count)
    ]
    indices = range(MAX_GROUP_EXAMPLES * len(names))
    return [queue[index] for index in indices for queue in queues if index < len(queue)][:MAX_EXAMPLES]
