"""Reads and validates a run's data before training."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from micl.data.cache import hash_file
from micl.data.checks import check_learnable
from micl.data.listing import check_images
from micl.data.source import Source, get_source_category_ids, is_evaluation_held_out
from micl.data.summary import summarize_dataset
from micl.errors import InputError
from micl.structures import Photo, TaggedPhotos
from micl.truth import Truth
from micl.utils.parallel import thread_map
from micl.utils.progress import log_info


@dataclass(frozen=True)
class RunInputs:
    """Only `training` may be passed to a pipeline. A ground-truth entry is None if it is unusable."""

    training: TaggedPhotos
    training_ground_truth: Sequence[Truth | None] | None
    evaluation: TaggedPhotos | None
    evaluation_ground_truth: Sequence[Truth | None] | None
    eleven_point: bool
    category_ids: list[int | str] | None
    image_hashes: dict[Path, str]
    warnings: list[str]
    held_out: bool = False
    """Whether `evaluation` is a holdout of the user's images, rather than a separate split."""

    @property
    def images(self) -> list[Photo]:
        """The training images, followed by the evaluation images."""
        return [*self.training.photos, *(self.evaluation.photos if self.evaluation else ())]

    @property
    def training_hashes(self) -> list[str]:
        """The content hashes of the training images."""
        return [self.image_hashes[image.path] for image in self.training.photos]

    @property
    def scoring_hash(self) -> str:
        """A digest of the metrics' inputs, except the training images and tags. Runs store it."""
        ground_truth = (*(self.training_ground_truth or ()), *(self.evaluation_ground_truth or ()))
        content = (
            self.eleven_point,
            [self.image_hashes[image.path] for image in self.images[len(self.training) :]],
            self.evaluation.tags.tolist() if self.evaluation else None,
            [
                truth and (truth.boxes.tolist(), truth.labels.tolist(), truth.difficult.tolist())
                for truth in ground_truth
            ],
        )
        return hashlib.sha256(repr(content).encode()).hexdigest()

    @staticmethod
    def read(source: Source) -> "RunInputs":
        training, evaluation = source.training(), source.evaluation()
        for line in summarize_dataset(source):
            log_info(line)
        warnings = check_learnable(training)
        images = [*training.photos, *(evaluation.photos if evaluation else ())]
        check_images(images)
        inputs = RunInputs(
            training,
            source.truth(training),
            evaluation,
            source.truth(evaluation) if evaluation else None,
            uses_eleven_point_ap(source),
            get_source_category_ids(source, training.classes),
            hash_images(images),
            warnings,
            is_evaluation_held_out(source),
        )
        if evaluation and inputs.evaluation_ground_truth is not None:
            scored_images = list(compress(evaluation.photos, inputs.evaluation_ground_truth))
            check_disjoint_from_training(scored_images, inputs.image_hashes, inputs.training_hashes)
        for warning in warnings:
            log_info(warning)
        return inputs


def hash_images(images: Sequence[Photo]) -> dict[Path, str]:
    paths = [image.path for image in images]
    return dict(zip(paths, thread_map(hash_file, paths), strict=True))


def uses_eleven_point_ap(source: Source) -> bool:
    """VOC used 11-point AP until 2009, and the area under the curve since."""
    year = getattr(source, "year", None)
    return year is not None and year < 2010


def check_disjoint_from_training(
    images: Sequence[Photo], image_hashes: Mapping[Path, str], training_hashes: Collection[str]
) -> None:
    training_hashes = set(training_hashes)
    if duplicates := [image.name for image in images if image_hashes[image.path] in training_hashes]:
        raise InputError(
            f"{len(duplicates)} of the evaluation images are also training images, such as {duplicates[0]}, "
            "which would inflate mAP. Evaluate on another split, or remove them from one of the two."
        )
