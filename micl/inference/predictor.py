"""The inference API of a trained detector."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from micl.data.images import to_pil_image
from micl.errors import InputError
from micl.inference.model_directory import Model
from micl.inference.prediction import Prediction
from micl.structures import Detections
from micl.utils.devices import TrainerConfig
from micl.utils.garbage_collection import pause_garbage_collection
from micl.utils.parallel import split_batches, thread_map

CUDA_BATCH_SIZE = 16


class Predictor:
    """Runs a model on images, each a path, a PIL image, an (H, W, C) array or a (C, H, W) tensor."""

    def __init__(self, model: Model, trainer_config: TrainerConfig) -> None:
        self.model, self.classes = model, model.classes
        self.batch_size = CUDA_BATCH_SIZE if trainer_config.cuda else 1
        model.network.place(trainer_config)

    @classmethod
    @pause_garbage_collection()
    def load(cls, path: Path, trainer_config: TrainerConfig, allow_custom_code: bool = False) -> "Predictor":
        return cls(Model.load(path, allow_custom_code), trainer_config)

    def predict(self, images: Any, min_score: float | None = None) -> Any:
        """Returns the `Prediction` of one image, or a list of them for a list of images.

        By default a box must reach the threshold of its class. `min_score=0` keeps every box, as AP requires.
        """
        if not isinstance(images, list | tuple):
            return self.predict([images], min_score)[0]
        return [
            self.build_prediction(detections, image, min_score)
            for image, detections in zip(images, self.detect(images), strict=True)
        ]

    def build_prediction(self, detections: Detections, image: Any, min_score: float | None) -> Prediction:
        """Keeps the detections that reach `min_score` or, if it is None, the threshold of their class."""
        confident = filter_by_score(detections, self.model.thresholds if min_score is None else min_score)
        return Prediction(confident.boxes, confident.scores, confident.labels, self.classes, image)

    def detect(self, images: Sequence[Any]) -> Iterator[Detections]:
        """Yields all detections of each image, in bounded memory."""
        for result in self.try_detect(images):
            if isinstance(result, InputError):
                raise result
            yield result

    def try_detect(self, images: Sequence[Any]) -> Iterator[Detections | InputError]:
        """Like `detect`, but yields the error of an unreadable image and continues."""

        @torch.no_grad()
        def detect_batch(batch: Sequence[Any]) -> list[Detections | InputError]:
            decoded = [_try_decode(image) for image in batch]
            readable = [image for image in decoded if not isinstance(image, InputError)]
            detections = iter(self.model.network.detect(readable) if readable else ())
            return [image if isinstance(image, InputError) else next(detections) for image in decoded]

        for results in thread_map(detect_batch, split_batches(images, self.batch_size)):
            yield from results


def filter_by_score(detections: Detections, min_score: float | Sequence[float]) -> Detections:
    """Keeps the detections that reach `min_score`, which is one score or a score for each class."""
    thresholds = torch.tensor(min_score, dtype=detections.scores.dtype)
    return detections[detections.scores >= (thresholds[detections.labels] if thresholds.ndim else thresholds)]


def _try_decode(image: Any) -> Image.Image | InputError:
    try:
        return to_pil_image(image)
    except InputError as error:
        return error
