"""`micl export`: writes a run's boxes as a data set or as VOC result files, or its detector as ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from micl.data.classes import normalize_class_name
from micl.errors import InputError
from micl.exporters import datasets
from micl.exporters.annotated_images import AnnotatedImages
from micl.inference.model_directory import Model, read_model_metadata
from micl.inference.predictor import filter_by_score
from micl.runs.finished_run import DETECTIONS_FILE, FinishedRun, read_verified_detections
from micl.runs.output_guard import check_new_output
from micl.utils.files import TEMPORARY_PREFIX
from micl.utils.progress import log_info

MIN_RELATIVE_SCORE = 0.5
"""A tag implies one instance, whatever its score. A further one needs this fraction of the top score."""
DATASET_WRITERS = {"coco": datasets.write_coco, "voc": datasets.write_voc, "yolo": datasets.write_yolo}


@dataclass(frozen=True)
class Settings:
    model: Path
    """A run directory, or its `model` directory."""
    format: Literal["coco", "voc", "yolo", "voc_results", "onnx"]
    """A data set format, the VOC evaluation server's result files, or the detector as ONNX."""
    out: Path
    """A new or empty directory, or a new `.onnx` or `.json` file."""
    detections: Path | None = None
    """A JSON file that `micl predict` wrote, exported instead of the run's own boxes."""
    images: Path | None = None
    """The directory of the images: those of `detections`, or the run's own if they have moved."""
    min_score: float | None = None
    """The minimum score of a box in a data set. By default, only confident boxes are included."""
    split: str | None = None
    """The SET in the names of VOC result files. By default the run's `data.eval_split`, or `test`."""
    allow_custom_code: bool = False
    """Import the components outside micl that the run names. Set it only for a run that you trust."""


def run(settings: Settings) -> Path:
    out, finished_run = settings.out, FinishedRun(settings.model, settings.allow_custom_code)
    check_new_output(out)
    if settings.format == "onnx":
        from micl.exporters.onnx_file import write_onnx

        check_new_output(out := out / "model.onnx" if out.is_dir() else out)
        write_onnx(out, Model.load(settings.model, settings.allow_custom_code))
        log_info(f"Wrote the detector to {out}.")
        return out
    if settings.format == "voc_results":
        data = AnnotatedImages.read(settings.detections or finished_run.get_file(DETECTIONS_FILE), Path())
        split = settings.split or (not settings.detections and finished_run.data_config.get("eval_split"))
        with _atomic_directory(out) as directory:
            datasets.write_voc_results(directory, data, split or "test")
    elif settings.format == "coco" and out.suffix.lower() == ".json":
        datasets.write_coco_json(out, data := _read_dataset(settings, finished_run))
    else:
        data = _read_dataset(settings, finished_run)
        with _atomic_directory(out) as directory:
            DATASET_WRITERS[settings.format](directory, data)
    log_info(f"Wrote {sum(map(len, data.detections))} boxes on {len(data.images)} images to {out}.")
    return out


def _read_dataset(settings: Settings, finished_run: FinishedRun) -> AnnotatedImages:
    """Returns the images to export, each with its confident boxes clipped to its size."""
    if settings.detections is None:
        data = finished_run.read_labels(settings.images)
    elif settings.images is None:
        raise InputError(f"Add images=DIR, the directory of the images in {settings.detections}.")
    else:
        image_directory = settings.images.parent if settings.images.is_file() else settings.images
        data = read_verified_detections(settings.detections, image_directory)
    if settings.min_score is None and settings.detections is None:
        confident = [
            detections.filter_by_relative_score(MIN_RELATIVE_SCORE) for detections in data.detections
        ]
    else:
        min_score = (
            _read_thresholds(settings.model, data) if settings.min_score is None else settings.min_score
        )
        confident = [filter_by_score(detections, min_score) for detections in data.detections]
    pairs = zip(data.images, confident, strict=True)
    return replace(data, detections=[detections.clip(image.size) for image, detections in pairs])


def _read_thresholds(model_path: Path, data: AnnotatedImages) -> list[float]:
    """Returns the model's threshold for each class of `data`."""
    metadata = read_model_metadata(model_path)
    thresholds = dict(zip(map(normalize_class_name, metadata.classes), metadata.thresholds, strict=True))
    for name in data.classes:
        if normalize_class_name(name) not in thresholds:
            raise InputError(
                f"The model has no threshold for the class '{name}'. Set min_score, e.g. to 0.5."
            )
    return [thresholds[normalize_class_name(name)] for name in data.classes]


@contextmanager
def _atomic_directory(path: Path) -> Iterator[Path]:
    """Yields a temporary directory, and renames it to `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as temporary_path:
        (directory := Path(temporary_path) / "dataset").mkdir()
        yield directory
        directory.replace(path)
