"""The JSON data from which the report's script renders its cards. Boxes are in image pixels."""

from collections.abc import Sequence
from typing import Any

import torch

from micl.evaluation.localization import ERROR_TYPES, classify_errors, compute_agreement
from micl.evaluation.matching import concatenate_ground_truth
from micl.report.examples import Example, select_evaluation_examples, select_training_examples
from micl.report.record import RunRecord
from micl.report.thumbnails import encode_mask, encode_saliency, encode_thumbnail
from micl.structures import Detections, Photo, Round
from micl.truth import Truth

MAX_BOXES = 20
"""Per card and box style."""

MAX_SUSPECTS = 48


def build_gallery(record: RunRecord) -> dict[str, Any]:
    """Returns the cards of each section, and the images, which are stored once and referenced by index."""
    image_indices: dict[Photo, int] = {}

    def create_card(images: Sequence[Photo], example: Example) -> dict[str, Any]:
        image_index = image_indices.setdefault(images[example.image_index], len(image_indices))
        return {"imageIndex": image_index, "label": example.label, "group": example.group}

    training_cards = [
        create_card(record.training.photos, example) | _describe_training_example(record, example)
        for example in select_training_examples(record)
    ]
    evaluation_cards = []
    if record.evaluation is not None and record.detections is not None:
        evaluation_cards = [
            create_card(record.evaluation.photos, example)
            | _select_boxes(record.detections, record.evaluation_ground_truth, example, record.thresholds)
            for example in select_evaluation_examples(record)
        ]
    suspect_cards = [
        create_card(record.training.photos, Example(image_index, label, "suspect"))
        | {"confidence": float(confidence)}
        for image_index, label, confidence in record.suspects[:MAX_SUSPECTS]
    ]
    return {
        "training": training_cards,
        "evaluation": evaluation_cards,
        "suspects": suspect_cards,
        "images": [
            {"name": image.name, "size": image.size, "url": encode_thumbnail(image)}
            for image in image_indices
        ],
    }


def _describe_training_example(record: RunRecord, example: Example) -> dict[str, Any]:
    index, class_count = example.image_index, len(record.training.classes)
    channel = record.training.present(index).tolist().index(example.label)
    card = _select_boxes(record.pseudo_labels, record.training_ground_truth, example, record.thresholds)
    card["rounds"] = [_describe_round(round_, example, channel) for round_ in record.rounds]
    if record.training_ground_truth is not None:
        objects = concatenate_ground_truth([record.training_ground_truth[index]], class_count)
        pairs = torch.tensor([example.label])
        breakdown = classify_errors(record.pseudo_labels[index].cpu(), objects, pairs, class_count)
        if len(breakdown.pairs):
            card |= {"errorType": ERROR_TYPES[int(breakdown.error_types[0])], "iou": float(breakdown.ious[0])}
    return card


def _describe_round(round_: Round, example: Example, channel: int) -> dict[str, Any]:
    index, label = example.image_index, example.label
    detector, segmenter = round_.detector[index], round_.segmenter[index]
    agreement = compute_agreement(
        detector.detections.cpu(), segmenter.detections.cpu(), torch.tensor([label])
    )
    return {
        "saliency": encode_saliency(detector.saliency[channel]),
        "mask": encode_mask(segmenter.labels, label),
        "detector": _serialize_boxes(detector.detections, label)[:1],
        "segmenter": _serialize_boxes(segmenter.detections, label)[:1],
        "selected": _serialize_boxes(round_.selected[index], label),
        "agreement": float(agreement),
    }


def _select_boxes(
    detections: Sequence[Detections],
    ground_truth: Sequence[Truth | None] | None,
    example: Example,
    thresholds: Sequence[float],
) -> dict[str, Any]:
    """Returns the class's boxes above its threshold, or else its top box, and its ground-truth boxes."""
    boxes = _serialize_boxes(detections[example.image_index], example.label)
    object_boxes = []
    if ground_truth is not None and (truth := ground_truth[example.image_index]) is not None:
        object_boxes = truth.boxes[truth.labels == example.label][:MAX_BOXES].round().int().tolist()
    confident_boxes = [box for box in boxes if box[4] >= thresholds[example.label]]
    return {"boxes": confident_boxes or boxes[:1], "groundTruth": object_boxes}


def _serialize_boxes(detections: Detections, label: int) -> list[list[float]]:
    """Returns `[x1, y1, x2, y2, score]` for the boxes of class `label`, by descending score."""
    selected = detections[detections.labels == label]
    selected = selected[selected.scores.argsort(descending=True, stable=True)[:MAX_BOXES]]
    boxes = selected.boxes.round().int().tolist()
    return [[*box, score] for box, score in zip(boxes, selected.scores.tolist(), strict=True)]
