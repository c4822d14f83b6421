"""The context that a role receives: the run's shared state, and the role's stage within the run."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from torch import nn

from micl.data.cache import ArrayCache, hash_file
from micl.distributed import collectives
from micl.distributed.sharding import sharded_map
from micl.structures import Photo, TaggedPhotos
from micl.utils.devices import TrainerConfig
from micl.utils.files import read_tensors, write_tensors

if TYPE_CHECKING:  # Commands that train no network do not import Lightning.
    from micl.engine.tracking import Tracker

T = TypeVar("T")
Network = TypeVar("Network", bound=nn.Module)
WEIGHTS_FILE = "weights.safetensors"


@dataclass(frozen=True)
class RunContext:
    data: TaggedPhotos
    seed: int
    trainer_config: TrainerConfig
    cache: ArrayCache
    known_hashes: dict[Path, str] = field(default_factory=dict)
    """The content hashes computed so far, by image path."""
    tracker: "Tracker | None" = None
    """The user's loggers and callbacks."""
    _resources: dict[object, Any] = field(default_factory=dict)

    def get_or_create(self, key: object, factory: Callable[[], T]) -> T:
        """Returns the resource that all stages share under `key`. The first request calls `factory`."""
        if key not in self._resources:
            self._resources[key] = factory()
        return self._resources[key]

    def get_image_hashes(self, images: Sequence[Photo]) -> list[str]:
        """Returns the content hash of each image. Each file is read once per run."""
        for image in images:
            if image.path not in self.known_hashes:
                self.known_hashes[image.path] = hash_file(image.path)
        return [self.known_hashes[image.path] for image in images]


@dataclass(frozen=True)
class Stage:
    context: RunContext
    root: Path
    name: str
    """For example `round1/detector`: the directory under `root`, the metric prefix and part of each seed."""

    @property
    def directory(self) -> Path:
        return self.root / self.name

    @property
    def weights_path(self) -> Path:
        """The final weights, whose existence marks the network's training as complete."""
        return self.directory / WEIGHTS_FILE

    @property
    def checkpoint_path(self) -> Path:
        """The resumable state, which exists only while training is incomplete."""
        return self.directory / "checkpoint.pt"

    def create_child(self, name: str) -> "Stage":
        return replace(self, name=f"{self.name}/{name}".lstrip("/"))

    def generator(self, *keys: int | str) -> np.random.Generator:
        """Returns a generator seeded by the run's seed, the stage name and `keys`, and by no earlier draw."""
        digest = hashlib.blake2b(repr((self.context.seed, self.name, keys)).encode(), digest_size=16).digest()
        return np.random.default_rng(int.from_bytes(digest))

    def save(self, network: nn.Module) -> None:
        """Writes the state of `network` as this stage's final weights. Every rank must call it."""
        collectives.run_on_rank_zero(lambda: write_tensors(self.weights_path, network.state_dict()))

    def restore(self, network: Network) -> Network:
        """Loads this stage's final weights into `network`, and returns it on the device, in eval mode."""
        network.load_state_dict(read_tensors(self.weights_path))
        return network.to(self.context.trainer_config.device).eval()

    def map(self, function: Callable[[Sequence[int]], Sequence[T]], batch_size: int) -> list[T]:
        """Returns one result per training image. `function` takes the image indices of one batch."""
        return sharded_map(f"{self.name} boxes", function, range(len(self.context.data)), batch_size)
