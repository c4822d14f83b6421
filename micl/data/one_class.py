"""A view of any source that keeps a single class."""

from dataclasses import dataclass
from functools import cached_property

import torch

from micl.data.classes import index_classes, normalize_class_name
from micl.data.source import Source, is_evaluation_held_out
from micl.errors import make_unknown_name_error
from micl.structures import TaggedPhotos
from micl.truth import Truth


@dataclass(frozen=True)
class OneClass:
    source: Source
    name: str

    @property
    def year(self) -> int | None:
        """The VOC release, which selects the form of AP."""
        return getattr(self.source, "year", None)

    def training(self) -> TaggedPhotos:
        return self._select_tags(self._training)

    def evaluation(self) -> TaggedPhotos | None:
        return self._evaluation and self._select_tags(self._evaluation)

    def truth(self, images: TaggedPhotos) -> list[Truth | None] | None:
        data = self._evaluation
        if data is None or images.photos is not data.photos:
            data = self._training
        if (ground_truth := self.source.truth(data)) is None:
            return None
        return [None if truth is None else self._select_objects(truth) for truth in ground_truth]

    def is_evaluation_held_out(self) -> bool:
        return is_evaluation_held_out(self.source)

    @cached_property
    def _training(self) -> TaggedPhotos:
        return self.source.training()

    @cached_property
    def _evaluation(self) -> TaggedPhotos | None:
        return self.source.evaluation()

    @cached_property
    def _label(self) -> int:
        if (label := index_classes(self._training.classes).get(normalize_class_name(self.name))) is None:
            raise make_unknown_name_error("class", self.name, self._training.classes)
        return label

    def _select_tags(self, data: TaggedPhotos) -> TaggedPhotos:
        return TaggedPhotos(data.photos, (data.classes[self._label],), data.tags[:, [self._label]])

    def _select_objects(self, truth: Truth) -> Truth:
        mask = truth.labels == self._label
        return Truth(truth.boxes[mask], torch.zeros_like(truth.labels[mask]), truth.difficult[mask])
