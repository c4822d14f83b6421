"""The training settings and the Lightning module that the five VGG16 networks share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat
from torch import nn

from micl.backbones.vgg import VGGConfig
from micl.distributed import collectives
from micl.engine.module import StageModule
from micl.engine.schedule import Schedule
from micl.engine.stage import Stage
from micl.errors import InputError
from micl.models.vgg.regions import ImageBatch
from micl.training.vgg.inputs import TrunkInputs

BIAS_LR_MULTIPLIER = 2


@dataclass(frozen=True)
class NetworkTraining:
    layout: VGGConfig
    schedule: Schedule
    head_lr_multiplier: PositiveFloat
    """The learning rate multiplier of the layers after fc7."""
    flips: bool
    """Flip each training image horizontally with probability 0.5."""
    batch_by_size: bool = False
    """Form each batch from images of one input size, so that the convolutions run once per batch."""
    scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (1.0,)
    """Input size multipliers, one drawn per batch. Requires `batch_by_size`. Cached features use scale 1."""
    later_round_fraction: PositiveFloat = 1
    """A round that continues from the previous round's weights trains for this fraction of the schedule."""

    def validate(self, key: str, square: bool) -> None:
        """Raises `InputError` for settings that the network at config `key` cannot train with."""
        if square and self.layout.max_size is not None:
            raise InputError(f"{key} takes batches of square images. Leave {key}.layout.max_size null.")
        if set(self.scales) != {1} and not self.batch_by_size:
            raise InputError(f"{key}.scales={list(self.scales)} requires {key}.batch_by_size=true.")


class VGGModule(StageModule):
    def __init__(
        self,
        stage: Stage,
        network: nn.Module,
        settings: NetworkTraining,
        inputs: TrunkInputs,
        indices: Sequence[int] = (),
        later_round: bool = False,
    ) -> None:
        """`indices` lists the training images. If it is empty, all images are used."""
        schedule, fraction = settings.schedule, settings.later_round_fraction if later_round else 1
        schedule = replace(
            schedule, epochs=schedule.epochs * fraction, min_steps=math.ceil(schedule.min_steps * fraction)
        )
        super().__init__(stage, network, schedule, indices)
        self.settings, self.inputs = settings, inputs
        if inputs.resident_images is not None:
            # Loading is then a few kernel launches, and threads would only contend for the GIL.
            self.prefetch = "none"
        self._get_epoch_batches = lru_cache(2)(self._build_epoch_batches)

    def load(
        self, indices: Sequence[int], generators: Sequence[np.random.Generator], scale: float = 1
    ) -> Any:
        """Extends `StageModule.load` by the batch's multiplier of the input size."""
        raise NotImplementedError

    def __getitem__(self, batch_index: int) -> Any:
        if not self.settings.batch_by_size:
            return super().__getitem__(batch_index)
        epoch, offset = divmod(batch_index, len(self._get_epoch_batches(0)))
        shard = slice(collectives.get_rank(), None, collectives.get_world_size())
        positions = range(batch_index * self.schedule.batch, (batch_index + 1) * self.schedule.batch)
        generators = [self.stage.generator("photo", position) for position in positions[shard]]
        scales = self.settings.scales
        scale = scales[self.stage.generator("scale", batch_index).integers(len(scales))]
        return self.load(self._get_epoch_batches(epoch)[offset, shard].tolist(), generators, scale)

    def _build_epoch_batches(self, epoch: int) -> np.ndarray:
        """Returns image indices (batches, batch size). Each size's last batch is padded with repeats."""
        generator, batch_size = self.stage.generator("order", epoch), self.schedule.batch
        indices_by_size = defaultdict(list)
        for index in generator.permutation(self.pool).tolist():
            indices_by_size[self.inputs.get_input_size(index)].append(index)
        batches = [
            np.resize(indices, (math.ceil(len(indices) / batch_size), batch_size))
            for indices in indices_by_size.values()
        ]
        return generator.permutation(np.concatenate(batches))

    def draw_flips(self, generators: Sequence[np.random.Generator]) -> list[bool]:
        return [self.settings.flips and bool(generator.integers(2)) for generator in generators]

    def read_region_inputs(self, indices: Sequence[int], flips: Sequence[bool], scale: float) -> ImageBatch:
        if self.settings.batch_by_size:
            return self.inputs.read_batch(indices, flips, scale)
        return list(map(self.inputs.read_input, indices, flips))

    def get_parameter_groups(self) -> Iterable[Any]:
        """As in the Caffe models of SEC and Fast R-CNN, biases have twice the learning rate and no decay."""
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                lr = self.schedule.lr * (1 if name.startswith("body.") else self.settings.head_lr_multiplier)
                key = (
                    (lr * BIAS_LR_MULTIPLIER, 0)
                    if name.endswith("bias")
                    else (lr, self.schedule.weight_decay)
                )
                groups.setdefault(key, []).append(parameter)
        return [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()]
