"""COCO's average precision and recall, computed by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from micl.evaluation.matching import select_annotated_images
from micl.structures import Detections
from micl.truth import Truth

METRIC_NAMES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)
"""The entries of `COCOeval.stats`."""


def compute_coco_metrics(
    detections: Sequence[Detections], ground_truth: Sequence[Truth | None], class_count: int
) -> dict[str, float | None]:
    """Returns percentages, or None where no object has that size. Difficult objects are ignored as crowds."""
    detections, annotated = select_annotated_images(detections, ground_truth)
    object_columns = [(truth.boxes, truth.labels, truth.difficult) for truth in annotated]
    detection_columns = [(entry.boxes, entry.labels, entry.scores) for entry in detections]
    with redirect_stdout(io.StringIO()):
        evaluator = COCOeval(
            _build_index(object_columns, "iscrowd", class_count),
            _build_index(detection_columns, "score", class_count),
            "bbox",
        )
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {
        name: None if value < 0 else 100 * float(value)
        for name, value in zip(METRIC_NAMES, evaluator.stats, strict=True)
    }


def _build_index(images: Sequence[tuple[Tensor, Tensor, Tensor]], value_key: str, class_count: int) -> COCO:
    """Each image is its boxes, its labels, and the values that are stored under `value_key`."""
    annotations: list[dict[str, Any]] = []
    for image_id, columns in enumerate(images):
        for (x1, y1, x2, y2), label, value in zip(*(column.tolist() for column in columns), strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools counts a match to id 0 as unmatched.
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    value_key: value,
                }
            )
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": label} for label in range(class_count)],
        "annotations": annotations,
    }
    index.createIndex()
    return index
