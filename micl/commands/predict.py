"""`micl predict`: writes the detections of an image or a directory as JSON or CSV, and visualizations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from micl.data.cache import hash_file
from micl.data.formats.detections import (
    is_detections_csv,
    is_detections_json,
    remap_ids,
    write_detections,
    write_detections_csv,
)
from micl.data.listing import find_images
from micl.errors import InputError
from micl.inference.predictor import Predictor
from micl.inference.visualization_files import (
    is_visualization_file,
    make_visualization_names,
    write_visualization,
)
from micl.runs.output_guard import OutputFormat, check_output_files, list_run_files
from micl.structures import Detections, Photo
from micl.utils.devices import TrainerConfig
from micl.utils.progress import log_info, track

JSON_FORMAT = OutputFormat("detections from `micl predict`", ".json", is_detections_json)
CSV_FORMAT = OutputFormat("detections from `micl predict`", ".csv", is_detections_csv)
VISUALIZATION_FORMAT = OutputFormat("a visualization from `micl predict`", ".jpg", is_visualization_file)


@dataclass(frozen=True)
class Settings:
    model: Path
    """A run directory, or its `model` directory."""
    images: Path
    """An image, or a directory with images at any depth."""
    out: Path = Path("detections.json")
    """A `.json` file for all detections in COCO format, or a `.csv` file for the confident ones."""
    pictures: Path | None = None
    """A directory for a visualization of each image with its confident detections."""
    min_score: float | None = None
    """The minimum score of a confident detection. By default, the threshold of its class."""
    ids_from: Path | None = None
    """A COCO file whose image and category ids the output uses, so that pycocotools can score it."""
    allow_custom_code: bool = False
    """Import the components outside micl that the model names. Set it only for a model that you trust."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)


def run(settings: Settings) -> Path:
    """Writes all the results that it can, and only then reports the images that failed."""
    images, read_errors = find_images(settings.images)
    image_count = len(images) + len(read_errors)
    visualization_paths = _make_visualization_paths(settings, images)
    _check_outputs(settings, images, list(visualization_paths.values()))
    predictor = Predictor.load(settings.model, settings.trainer, settings.allow_custom_code)
    category_ids = None
    if settings.ids_from is not None:
        images, category_ids = remap_ids(settings.ids_from, images, predictor.classes)
    job = _PredictionJob(predictor, settings.min_score, visualization_paths, read_errors)
    if images:
        if settings.out.suffix.lower() == CSV_FORMAT.suffix:
            write_detections_csv(settings.out, images, predictor.classes, job.detect(images, confident=True))
        else:
            write_detections(
                settings.out,
                images,
                predictor.classes,
                job.detect(images, confident=False),
                category_ids,
                image_hashes=job.image_hashes,
            )
        outputs = f"{settings.out} and {settings.pictures}" if settings.pictures else settings.out
        log_info(f"Wrote the detections of {len(job.image_hashes)} of {image_count} images to {outputs}.")
    job.raise_errors(image_count)
    return settings.out


@dataclass
class _PredictionJob:
    """Detects and visualizes one image after another, and collects the errors of those that fail."""

    predictor: Predictor
    min_score: float | None
    visualization_paths: Mapping[str, Path]
    read_errors: list[str]
    visualization_errors: list[str] = field(default_factory=list)
    image_hashes: dict[str, str] = field(default_factory=dict)

    def detect(self, images: Sequence[Photo], confident: bool) -> Iterator[Detections | None]:
        """Yields each image's detections, only the confident ones if `confident`, or None on a read error."""
        results = track(self.predictor.try_detect([image.path for image in images]), "Detecting", len(images))
        for image, result in zip(images, results, strict=True):
            try:
                if isinstance(result, InputError):
                    raise result
                self.image_hashes[image.name] = hash_file(image.path)
            except (InputError, OSError) as error:
                self.read_errors.append(str(error))
                yield None
                continue
            prediction = self.predictor.build_prediction(result, image.path, self.min_score)
            if (path := self.visualization_paths.get(image.name)) is not None:
                try:
                    write_visualization(path, prediction.picture())
                except Exception as error:  # No failure of a visualization may discard the detections.
                    self.visualization_errors.append(f"{image.name}: {error}")
            yield prediction if confident else result

    def raise_errors(self, image_count: int) -> None:
        messages = [
            "\n  ".join([f"{len(errors)} of {image_count} {summary}:", *errors])
            for errors, summary in (
                (self.read_errors, "images could not be read. Replace or remove each"),
                (self.visualization_errors, "visualizations could not be written"),
            )
            if errors
        ]
        if messages:
            raise InputError("\n".join(messages))


def _make_visualization_paths(settings: Settings, images: Sequence[Photo]) -> dict[str, Path]:
    if settings.pictures is None:
        return {}
    image_names = [image.name for image in images]
    pairs = zip(image_names, make_visualization_names(image_names), strict=True)
    return {image_name: settings.pictures / name for image_name, name in pairs}


def _check_outputs(settings: Settings, images: Sequence[Photo], visualization_paths: Sequence[Path]) -> None:
    inputs = [settings.ids_from, *list_run_files(settings.model), *(image.path for image in images)]
    check_output_files([settings.out], [JSON_FORMAT, CSV_FORMAT], inputs)
    image_root, out = settings.images.resolve(), settings.out.resolve()
    for directory in {path.parent for path in visualization_paths}:
        if directory.resolve().is_relative_to(image_root):
            raise InputError(
                f"pictures={settings.pictures} would write inside images={settings.images}, so the next "
                "command would read the visualizations as inputs. Choose a directory outside it."
            )
        if directory.resolve().is_relative_to(out):
            raise InputError(f"out={settings.out} is also a directory of `pictures`. Choose another `out`.")
    # A file cannot replace a directory, so such a path fails for its own image and destroys nothing.
    replaceable_paths = [path for path in visualization_paths if not path.is_dir()]
    check_output_files(replaceable_paths, [VISUALIZATION_FORMAT], inputs, key="pictures")
