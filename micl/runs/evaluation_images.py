"""`evaluation_images.json`: what `micl export` must know about the images of a run's `detections.json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from micl.errors import InputError
from micl.structures import TaggedPhotos
from micl.utils.files import write_json

EVALUATION_IMAGES_FILE = "evaluation_images.json"


@dataclass(frozen=True)
class EvaluationImages:
    held_out: bool
    """True if the images were split off the training set, and False for a separate evaluation split."""
    tags: dict[str, list[str]]
    """The classes that each image is tagged with, by image name."""
    hashes: dict[str, str]
    """The content hash of each image, by image name."""


def get_tags_by_name(data: TaggedPhotos) -> dict[str, list[str]]:
    return {
        image.name: [data.classes[label] for label in data.present(index).tolist()]
        for index, image in enumerate(data.photos)
    }


def write_evaluation_images(
    run_directory: Path, data: TaggedPhotos, image_hashes: Mapping[Path, str], held_out: bool
) -> None:
    hashes = {image.name: image_hashes[image.path] for image in data.photos}
    record = EvaluationImages(held_out, get_tags_by_name(data), hashes)
    write_json(run_directory / EVALUATION_IMAGES_FILE, asdict(record))


def read_evaluation_images(run_directory: Path) -> EvaluationImages | None:
    """Returns None for a run without the file: one of format 1, or one without evaluation images."""
    if not (path := run_directory / EVALUATION_IMAGES_FILE).is_file():
        return None
    try:
        return TypeAdapter(EvaluationImages).validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({error.errors()[0]['msg']}). Copy it again.") from error
