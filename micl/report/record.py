"""The input of the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from micl.structures import Detections, Round, TaggedPhotos
from micl.truth import Truth


@dataclass(frozen=True)
class RunRecord:
    title: str
    backbone: str
    warnings: Sequence[str]
    """Shown above the metrics."""
    metrics: dict[str, Any]
    """The content of `metrics.json`."""
    training: TaggedPhotos
    training_ground_truth: Sequence[Truth | None] | None
    rounds: Sequence[Round]
    pseudo_labels: Sequence[Detections]
    evaluation: TaggedPhotos | None
    evaluation_ground_truth: Sequence[Truth | None] | None
    detections: Sequence[Detections] | None
    """The detections on the evaluation images."""
    thresholds: Sequence[float]
    """Each class's minimum score for displaying a detection."""
    suspects: Sequence[tuple[int, int, float]] = ()
    """The training image index, label and confidence of each suspect tag, by ascending confidence."""
