"""Reads a finished run's boxes, and verifies that the images on disk are the ones that they describe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml

from micl.config import components
from micl.config.migrations import migrate_config
from micl.config.trust import check_builtin_components
from micl.data.formats.detections import read_image_hashes
from micl.data.formats.text import read_text
from micl.data.listing import read_listed_images
from micl.data.source import Source, is_evaluation_held_out
from micl.data.tag_sources import TagSource
from micl.errors import InputError
from micl.exporters.annotated_images import AnnotatedImages
from micl.inference.model_directory import MODEL_FILE, read_model_metadata
from micl.inference.predictor import Predictor
from micl.runs.directory import CONFIG_FILE
from micl.runs.evaluation_images import get_tags_by_name, read_evaluation_images
from micl.runs.inputs import hash_images
from micl.structures import Detections
from micl.utils.devices import TrainerConfig
from micl.utils.progress import log_info, track

DETECTIONS_FILE, PSEUDO_LABELS_FILE = "detections.json", "pseudo_labels.json"


@dataclass(frozen=True)
class FinishedRun:
    path: Path
    """A run directory, or its `model` directory."""
    allow_custom_code: bool = False

    @property
    def directory(self) -> Path:
        return self.path.resolve().parent if (self.path / MODEL_FILE).is_file() else self.path

    def get_file(self, name: str) -> Path:
        if not (self.directory / name).is_file():
            raise InputError(
                f"model={self.path} has no {name}. Give the `out` directory of a finished run, "
                "or a file that `micl predict` wrote as detections=FILE."
            )
        return self.directory / name

    @cached_property
    def data_config(self) -> dict[str, Any]:
        """The `data` key of `config.yaml`, migrated to the current format."""
        path = self.get_file(CONFIG_FILE)
        try:
            config = yaml.safe_load(read_text(path))
            return dict(migrate_config(config["data"], config.get("format", 1)))
        except (yaml.YAMLError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{path} has no valid `data` key. Copy it again.") from error

    def read_labels(self, image_directory: Path | None) -> AnnotatedImages:
        """Returns the training and held-out images, with all boxes of the classes that each is tagged with.

        `image_directory` overrides the directory that the run's data source gives.
        """
        labels_path = self.get_file(PSEUDO_LABELS_FILE)
        image_directory = image_directory or self._find_image_directory()
        training = read_verified_detections(labels_path, image_directory)
        if (held_out := self._read_held_out_labels(image_directory)) is None:
            return training
        return replace(
            training,
            images=[*training.images, *held_out.images],
            detections=[*training.detections, *held_out.detections],
        )

    @cached_property
    def _source(self) -> Source:
        if not self.allow_custom_code:
            check_builtin_components(self.data_config, self.get_file(CONFIG_FILE))
        return components.instantiate(self.data_config, "data")

    def _find_image_directory(self) -> Path:
        source = self._source
        try:
            image = source.training().photos[0]
        except InputError as error:
            # A tag table may have changed or been deleted since training, while its images are still there.
            if isinstance(source, TagSource) and source.root.is_dir():
                return source.root
            raise InputError(
                f"{error}\nIf the run's images have moved, give their directory as images=DIR."
            ) from error
        return image.path.parents[len(Path(image.name).parts) - 1]

    def _read_held_out_labels(self, image_directory: Path) -> AnnotatedImages | None:
        if not (path := self.directory / DETECTIONS_FILE).is_file():
            return None
        if (record := read_evaluation_images(self.directory)) is not None:
            if not record.held_out:
                return None
            return _filter_by_tags(read_verified_detections(path, image_directory), record.tags)
        # Format 1 stores no hashes of held-out images, so their stored boxes cannot be verified.
        if not (tags := self._read_source_tags(image_directory)):
            return None
        stored = AnnotatedImages.read(path, image_directory)
        listed = [image for image in stored.images if image.name in tags]
        names, ids = [image.name for image in listed], [image.id for image in listed]
        images = read_listed_images(image_directory, names, ids, key="images")
        predictor = Predictor.load(self.path, TrainerConfig(), self.allow_custom_code)
        detections = track(predictor.detect([image.path for image in images]), "Detecting", len(images))
        return _filter_by_tags(replace(stored, images=images, detections=list(detections)), tags)

    def _read_source_tags(self, image_directory: Path) -> dict[str, list[str]]:
        """Returns the tags of all images of the run's data source, or nothing if it holds out none."""
        if not self.data_config.get("holdout"):
            return {}
        source: Any = self._source
        for candidate in (source, replace(source, root=image_directory.absolute())):
            with suppress(InputError):
                if not is_evaluation_held_out(candidate):
                    return {}
                splits = filter(None, (candidate.training(), candidate.evaluation()))
                return {name: tags for split in splits for name, tags in get_tags_by_name(split).items()}
        log_info(
            f"Held-out images are omitted, because their tags cannot be read from the `data` paths in "
            f"{self.get_file(CONFIG_FILE)}. Correct those paths to include them."
        )
        return {}


def read_verified_detections(path: Path, image_directory: Path) -> AnnotatedImages:
    """Reads a file of detections, and raises `InputError` if an image has changed since it was written."""
    data = AnnotatedImages.read(path, image_directory)
    current_images = read_listed_images(image_directory, [image.name for image in data.images], key="images")
    for image, current in zip(data.images, current_images, strict=True):
        if image.size != current.size:
            raise InputError(
                f"{image.path} is {current.width} x {current.height}, but its boxes are for {image.width} x "
                f"{image.height}. Set images=DIR to the directory of the images that the model saw."
            )
    if changed_names := _find_changed_images(path, data):
        summary = (
            f"{len(changed_names)} of {len(data.images)} images in {image_directory} have changed since "
            f"{path} was written. Restore them, or run `micl predict` and export its output as "
            "detections=FILE:"
        )
        raise InputError("\n  ".join([summary, *changed_names]))
    return data


def _find_changed_images(path: Path, data: AnnotatedImages) -> list[str]:
    hashes_by_path = hash_images(data.images)
    current = {image.name: hashes_by_path[image.path] for image in data.images}
    run_directory, expected = path.parent, read_image_hashes(path)
    if not expected and path.name == PSEUDO_LABELS_FILE and (run_directory / "model" / MODEL_FILE).is_file():
        training_hashes = read_model_metadata(run_directory).trained_on
        if len(training_hashes) != len(current):  # The file was edited, so its order is no longer known.
            known_hashes = set(training_hashes)
            return [name for name, image_hash in current.items() if image_hash not in known_hashes]
        expected = dict(zip(current, training_hashes, strict=True))
    elif not expected and path.name == DETECTIONS_FILE and (record := read_evaluation_images(run_directory)):
        expected = record.hashes
    if not expected:
        log_info(f"{path} records no image hashes, so only the sizes of the images are verified.")
    return [name for name, image_hash in current.items() if expected.get(name, image_hash) != image_hash]


def _filter_by_tags(data: AnnotatedImages, tags: Mapping[str, list[str]]) -> AnnotatedImages:
    class_indices = {name: index for index, name in enumerate(data.classes)}

    def filter_image(name: str, detections: Detections) -> Detections:
        labels = [class_indices[tag] for tag in tags.get(name, ()) if tag in class_indices]
        return detections[torch.isin(detections.labels, torch.tensor(labels, dtype=torch.int64))]

    pairs = zip(data.images, data.detections, strict=True)
    return replace(data, detections=[filter_image(image.name, detections) for image, detections in pairs])
