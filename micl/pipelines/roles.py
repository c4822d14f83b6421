"""The three roles of the curriculum. Each is a config dataclass that builds and trains its own networks."""

from collections.abc import Sequence
from typing import Any, Protocol

from micl.engine.stage import RunContext, Stage
from micl.inference.model_directory import Architecture
from micl.structures import Detections, Localization, Photo, Round


class Role(Protocol):
    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        """Downloads the role's pretrained weights, and caches its inputs for `images`."""


class Initializer(Role, Protocol):
    def localize(self, stage: Stage) -> list[Localization]:
        """Returns each training image's initial boxes and seeds, learned from tags. MICL 3.1 and 3.2.

        The top score of a class is the probability that its tag is correct.
        """


class Segmenter(Role, Protocol):
    def segment(
        self, stage: Stage, seeds: Sequence[Localization], previous: Stage | None
    ) -> list[Localization]:
        """Trains on `seeds`, and returns each training image's mask and the boxes of its instances."""


class TrainedDetector(Protocol):
    """The result of one round's `Detector.fit`."""

    @property
    def architecture(self) -> Architecture:
        """The config from which a saved model rebuilds `network`."""

    @property
    def network(self) -> Any:
        """The complete `nn.Module`, backbone included."""

    def relocalize(self, start: Sequence[Localization]) -> list[Localization]:
        """Returns new boxes and seeds for each training image. The background seeds are those of `start`."""

    def detect(self, images: Sequence[Photo]) -> list[Detections]:
        """Returns the detections that the saved model would, computed from cached inputs."""


class Detector(Role, Protocol):
    def fit(self, stage: Stage, curriculum_round: Round, previous: Stage | None) -> TrainedDetector:
        """Trains on `curriculum_round.selected`, starting from the weights of the `previous` round."""
