"""Writes the outputs of a finished run."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from micl.data.formats.detections import write_detections
from micl.distributed import collectives
from micl.evaluation.metrics import compute_display_thresholds, score_detections, score_tags, score_training
from micl.inference.model_directory import Model
from micl.pipelines.base import PipelineResult
from micl.report.record import RunRecord
from micl.runs.directory import METRICS_FILE
from micl.runs.evaluation_images import write_evaluation_images
from micl.runs.inputs import RunInputs
from micl.structures import PRESENT, TaggedPhotos
from micl.utils.files import write_json

REPORT_FILE = "report.html"
THRESHOLD_IMAGE_COUNT, THRESHOLD_POSITIVE_COUNT = 400, 20
"""Display thresholds are fitted on this many training images, plus enough for this many per class."""


def write_run_artifacts(
    out: Path,
    inputs: RunInputs,
    result: PipelineResult,
    start_time: float,
    get_peak_memory: Callable[[], float],
) -> None:
    """Writes the model, the pseudo-labels, the report and, last, the metrics. Call it on every rank.

    `start_time` is the run's `time.monotonic()` start, and `peak_memory` returns megabytes.
    """
    data, evaluation, sample = inputs.training, inputs.evaluation, _sample_threshold_images(inputs.training)
    thresholds = compute_display_thresholds(result.detect(sample.photos), sample)
    detections = result.detect(evaluation.photos) if evaluation else None
    peak_memory_mb = get_peak_memory()

    def write_files() -> None:
        from micl.report.page import write_report
        from micl.report.suspects import write_suspects

        model = Model(result.architecture, result.network, data.classes, thresholds, inputs.training_hashes)
        model.save(out / "model")
        write_detections(
            out / "pseudo_labels.json", data.photos, data.classes, result.pseudo_labels, inputs.category_ids
        )
        write_suspects(out / "suspect_tags.csv", data, result.suspects)
        metrics = score_detections(
            detections or [], inputs.evaluation_ground_truth, data.classes, inputs.eleven_point, coco=False
        )
        metrics |= score_training(result.pseudo_labels, result.rounds, data, inputs.training_ground_truth)
        metrics["tags"] = None
        if evaluation and detections:
            write_detections(
                out / "detections.json", evaluation.photos, data.classes, detections, inputs.category_ids
            )
            write_evaluation_images(out, evaluation, inputs.image_hashes, inputs.held_out)
            metrics["tags"] = score_tags(detections, evaluation, thresholds)
        metrics |= {"seconds": time.monotonic() - start_time, "peak_memory_mb": peak_memory_mb}
        record = RunRecord(
            out.resolve().name,
            result.backbone,
            inputs.warnings,
            metrics,
            data,
            inputs.training_ground_truth,
            result.rounds,
            result.pseudo_labels,
            evaluation,
            inputs.evaluation_ground_truth,
            detections,
            thresholds,
            result.suspects,
        )
        write_report(out / REPORT_FILE, record)
        write_json(out / METRICS_FILE, metrics | {"seconds": time.monotonic() - start_time})

    collectives.run_on_rank_zero(write_files)


def print_summary(metrics: dict[str, Any], path: Path) -> None:
    """Prints the main metrics and `path`, on rank 0."""
    rows = [
        ("mAP", metrics.get("map"), metrics.get("map_images")),
        ("CorLoc", metrics.get("corloc"), metrics.get("corloc_images")),
    ]
    if metrics.get("map") is None:
        tag_metrics = metrics.get("tags") or {}
        rows.append(("tag accuracy", tag_metrics.get("accuracy"), None))
        rows.append(("tag accuracy with no detections", tag_metrics.get("accuracy_without_boxes"), None))
    lines = [
        f"{name} {value:.1f}" + (" (on {scored:,} of {total:,} images)".format(**counts) if counts else "")
        for name, value, counts in rows
        if value is not None
    ]
    if collectives.get_rank() == 0:
        print(*lines, path, sep="\n")


def _sample_threshold_images(data: TaggedPhotos) -> TaggedPhotos:
    order = np.random.default_rng(0).permutation(len(data))
    is_present = (data.tags == PRESENT).numpy()[order]
    is_needed_positive = (is_present & (is_present.cumsum(0) <= THRESHOLD_POSITIVE_COUNT)).any(1)
    indices = np.sort(order[is_needed_positive | (np.arange(len(data)) < THRESHOLD_IMAGE_COUNT)]).tolist()
    return TaggedPhotos([data.photos[index] for index in indices], data.classes, data.tags[indices])
