"""`micl evaluate`: scores a model, or a file of detections, against ground-truth boxes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from micl.data.classes import index_classes, normalize_class_name
from micl.data.formats.detections import read_detections
from micl.data.source import Source, get_evaluation_coco_path
from micl.errors import InputError
from micl.evaluation.metrics import score_detections
from micl.inference.predictor import Predictor
from micl.runs.artifacts import print_summary
from micl.runs.inputs import check_disjoint_from_training, hash_images, uses_eleven_point_ap
from micl.runs.output_guard import OutputFormat, check_output_files, list_run_files
from micl.structures import Detections, TaggedPhotos
from micl.utils.devices import TrainerConfig
from micl.utils.files import write_json
from micl.utils.progress import log_info, track

MAX_METRICS_BYTES = 10_000_000
"""A larger file is not parsed: the metrics of 1,000 classes take less than a tenth of this."""


@dataclass(frozen=True)
class Settings:
    data: Source
    """The data set whose evaluation images are scored."""
    out: Path
    """A `.json` file for the metrics."""
    trainer: TrainerConfig
    model: Path | None = None
    """A run directory, or its `model` directory."""
    detections: Path | None = None
    """A COCO file with scores, or a COCO result list, scored instead of a model."""
    ids_from: Path | None = None
    """The COCO file that defines the ids of a result list. By default, the data set's own."""
    coco: bool = True
    """Also compute COCO's AP, which takes far longer than VOC's."""
    allow_custom_code: bool = False
    """Import the components outside micl that the model names. Set it only for a model that you trust."""

    def __post_init__(self) -> None:
        if (self.model is None) == (self.detections is None):
            raise InputError("Give one of model=RUN and detections=FILE.")


def run(settings: Settings) -> dict[str, Any]:
    metrics_format = OutputFormat("metrics from `micl evaluate`", ".json", _is_metrics_file)
    inputs = [settings.detections, settings.ids_from, *list_run_files(settings.model)]
    check_output_files([settings.out], [metrics_format], inputs)
    source, predictor = settings.data, None
    if settings.model is not None:
        predictor = Predictor.load(settings.model, settings.trainer, settings.allow_custom_code)
    if not (data := source.evaluation()) or (ground_truth := source.truth(data)) is None:
        raise InputError(
            "This data set has no evaluation images with ground-truth boxes. Check its `data.*` keys."
        )
    if predictor is not None:
        detections = _detect_images(predictor, data)
    elif settings.detections is not None:
        ids_from = settings.ids_from or get_evaluation_coco_path(source)
        detections = read_detections(settings.detections, data.photos, data.classes, ids_from)
    metrics = score_detections(
        detections, ground_truth, data.classes, uses_eleven_point_ap(source), settings.coco
    )
    write_json(settings.out, metrics)
    print_summary(metrics, settings.out)
    return metrics


def _is_metrics_file(path: Path) -> bool:
    """Returns whether this command wrote the file. A copy of a run's `metrics.json` also has `seconds`."""
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_METRICS_BYTES else None
    except ValueError:
        return False
    required_keys = {"map", "map_11_point", "map_area", "ap"}
    return isinstance(content, dict) and content.keys() >= required_keys and "seconds" not in content


def _detect_images(predictor: Predictor, data: TaggedPhotos) -> list[Detections]:
    """Returns the model's detections, relabeled by class name with the class indices of `data`."""
    check_disjoint_from_training(data.photos, hash_images(data.photos), predictor.model.trained_on)
    class_indices = index_classes(data.classes)
    label_map = torch.tensor(
        [class_indices.get(normalize_class_name(name), -1) for name in predictor.classes]
    )
    if missing_classes := [name for label, name in enumerate(data.classes) if label not in label_map]:
        names = ", ".join(missing_classes)
        if len(missing_classes) == len(data.classes):
            raise InputError(f"The model has none of the data set's classes ({names}).")
        log_info(f"The model lacks the classes {names}, whose AP is 0. Set data.classes to exclude them.")
    results = track(predictor.detect([image.path for image in data.photos]), "Detecting", len(data))
    relabeled = (Detections(result.boxes, result.scores, label_map[result.labels]) for result in results)
    return [detections[detections.labels >= 0] for detections in relabeled]
