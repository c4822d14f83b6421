"""The data structures that the layers ratio. Boxes are in the pixels of the upright original image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from micl.ops.boxes import rescale_boxes

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
"""The values of a tag."""

UNLABELED, BACKGROUND = -1, 0
"""Values in a label map, which is an int16 grid stretched over the whole image. Class `c` is `c + 1`."""


@dataclass(frozen=True)
class Photo:
    """An image file and its upright size. `Source` implementations construct it."""

    path: Path
    name: str
    """The `file_name` in result files: a POSIX path under the data set's image directory."""
    width: int
    height: int
    id: int | str
    """The `id` in result files."""

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


@dataclass(frozen=True)
class TaggedPhotos:
    """A data set as training sees it. It has no field for ground-truth boxes."""

    photos: Sequence[Photo]
    classes: tuple[str, ...]
    tags: Tensor
    """(images, classes) int8: PRESENT, ABSENT or UNKNOWN."""

    def __len__(self) -> int:
        return len(self.photos)

    def present(self, index: int) -> Tensor:
        """Returns the classes that image `index` is tagged with, (K,) int64, ascending."""
        return (self.tags[index] == PRESENT).nonzero()[:, 0]


@dataclass(frozen=True)
class Detections:
    """Scored boxes of one image: (N, 4) float32, (N,) float32, and (N,) int64 indices into the classes."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Tensor | slice | list[int]) -> Self:
        return replace(self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])

    def cpu(self) -> Self:
        return replace(self, boxes=self.boxes.cpu(), scores=self.scores.cpu(), labels=self.labels.cpu())

    def rescale(self, source: tuple[float, float], target: tuple[float, float]) -> Self:
        """Maps the boxes from an image of size `source` to one of size `target`, each (width, height)."""
        return replace(self, boxes=rescale_boxes(self.boxes, source, target))

    def clip(self, size: tuple[int, int]) -> Self:
        """Clips the boxes to an image of `size` (width, height), and drops those that become empty."""
        boxes = self.boxes.clamp(min=0).minimum(self.boxes.new_tensor(size * 2))
        return replace(self, boxes=boxes)[(boxes[:, 2:] > boxes[:, :2]).all(1)]

    def filter_by_relative_score(self, ratio: float) -> Self:
        """Keeps the boxes with at least `ratio` times their class's top score. 1 keeps one box per class."""
        top = self.top_per_class()
        return (
            top
            if ratio == 1
            else self[self.scores >= ratio * top.scores[torch.searchsorted(top.labels, self.labels)]]
        )

    def top_per_class(self) -> Self:
        """Returns the top-scoring box of each class that has one, in class order. The first wins a tie."""
        order = self.scores.argsort(descending=True, stable=True)
        order = order[self.labels[order].argsort(stable=True)]
        counts = self.labels[order].unique_consecutive(return_counts=True)[1]
        return self[order[counts.cumsum(0) - counts]]

    @staticmethod
    def join(parts: Sequence["Detections"]) -> "Detections":
        """Concatenates `parts`, which may be empty."""
        if not parts:
            return Detections(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.int64))
        return Detections(
            torch.cat([part.boxes for part in parts]),
            torch.cat([part.scores for part in parts]),
            torch.cat([part.labels for part in parts]),
        )


@dataclass(frozen=True)
class Localization:
    """A stage's output for one training image, restricted to its tagged classes."""

    detections: Detections
    labels: Tensor
    """A label map: seeds from an initializer or a detector, a mask from a segmenter."""
    saliency: Tensor
    """(K, h, w) uint8 over the whole image, a map for each tagged class in class order."""


@dataclass(frozen=True)
class Round:
    """One round of the curriculum, with an entry for each training image."""

    detector: Sequence[Localization]
    """The output of the previous round's detector, or of the initializer in the first round."""
    segmenter: Sequence[Localization]
    selected: Sequence[Detections]
    """The pseudo-boxes that this round's detector trains on. A tagged class without one is ignored."""
