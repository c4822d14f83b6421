"""The report's per-class metrics and curves."""

from dataclasses import dataclass

from micl.evaluation.tags import compute_image_scores, compute_tag_curve
from micl.evaluation.voc import compute_voc_curves
from micl.report.record import RunRecord
from micl.structures import PRESENT

RECALL_STEP_COUNT = 100


@dataclass(frozen=True)
class Column:
    title: str
    description: str
    values: list[float | None]
    """A value per class."""
    format: str = "%.1f"
    has_bar: bool = True
    """Whether the values are percentages, which are drawn as bars."""


def build_class_columns(record: RunRecord) -> list[Column]:
    """Returns the columns of the class table for which the run has values."""
    metrics, classes = record.metrics, record.training.classes
    tag_metrics, last_round = metrics.get("tags") or {}, (metrics.get("rounds") or [{}])[-1]
    percentages = [
        ("AP", "average precision against ground-truth boxes", metrics.get("ap")),
        ("CorLoc", "training images whose top box matches an object", metrics.get("corloc_per_class")),
        ("Tag AP", "average precision of ranking the images by their top score", tag_metrics.get("ap")),
        (
            "Agreement",
            "tags on which the last detector and segmenter agree",
            last_round.get("agreement_per_class"),
        ),
    ]
    if metrics.get("map") is None:
        percentages[3:3] = [
            (
                "Tag precision",
                "images with a displayed box that have the tag",
                tag_metrics.get("precision_per_class"),
            ),
            (
                "Tag recall",
                "images with the tag that have a displayed box",
                tag_metrics.get("recall_per_class"),
            ),
        ]
    counts = (record.training.tags == PRESENT).sum(0).tolist()
    columns = [
        Column("Images", "training images with the tag", counts, "%d", has_bar=False),
        *(
            Column(title, description, [values.get(name) for name in classes])
            for title, description, values in percentages
            if values
        ),
        Column(
            "Threshold", "the minimum score of a displayed box", [*record.thresholds], "%#.2g", has_bar=False
        ),
    ]
    return [column for column in columns if any(value is not None for value in column.values)]


def compute_precision_curves(record: RunRecord) -> dict[int, list[float]]:
    """Returns each class's precision in percent at uniform recall steps: of boxes, or else of tags."""
    if record.evaluation is None or record.detections is None:
        return {}
    if record.evaluation_ground_truth is None:
        curves = [
            compute_tag_curve(*scores)
            for scores in compute_image_scores(record.detections, record.evaluation)
        ]
    else:
        curves = compute_voc_curves(
            record.detections, record.evaluation_ground_truth, len(record.evaluation.classes)
        )
    return {
        label: (100 * curve.sample_precision(RECALL_STEP_COUNT)).round(1).tolist()
        for label, curve in enumerate(curves)
        if curve.positive_count
    }
