"""The result of `Predictor.predict` for one image."""

import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from micl.data.images import to_pil_image
from micl.errors import InputError
from micl.structures import Detections

if TYPE_CHECKING:
    import supervision

NOTEBOOK_MAX_SIZE = 640


@dataclass(frozen=True)
class Prediction(Detections):
    """Detections in descending order of score, with their class names. A notebook displays it as an image."""

    classes: tuple[str, ...]
    image: Any = field(repr=False, compare=False)
    """The input of `predict`. A path is decoded only for a visualization, so that results stay small."""

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels.tolist()]

    def picture(self, max_size: int | None = None) -> Image.Image:
        """Returns the upright image with these boxes drawn on it, at most `max_size` pixels on a side."""
        from micl.inference.visualization import MAX_SIZE, draw_detections

        return draw_detections(to_pil_image(self.image), self, self.classes, max_size or MAX_SIZE)

    def to_supervision(self) -> "supervision.Detections":
        try:
            import supervision
        except ImportError as error:
            raise InputError("to_supervision requires another package: pip install supervision") from error
        return supervision.Detections(
            xyxy=self.boxes.numpy().copy(),
            confidence=self.scores.numpy().copy(),
            class_id=self.labels.numpy().copy(),
            data={"class_name": np.array(self.names, dtype=str)},
        )

    def _repr_jpeg_(self) -> bytes:
        self.picture(NOTEBOOK_MAX_SIZE).save(buffer := io.BytesIO(), "JPEG", quality=88)
        return buffer.getvalue()
