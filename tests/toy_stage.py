"""A stage that trains in milliseconds, and records the images and gradients of each rank."""

import csv
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from micl.data.cache import ArrayCache
from micl.distributed import collectives
from micl.engine.module import StageModule
from micl.engine.schedule import Schedule
from micl.engine.stage import RunContext, Stage
from micl.engine.trainer import build_seeded, fit
from micl.structures import Photo, TaggedPhotos
from micl.utils.devices import TrainerConfig
from micl.utils.files import read_tensors

IMAGE_COUNT = 17
FEATURES = torch.randn(IMAGE_COUNT, 5, 4, generator=torch.Generator().manual_seed(0))
POSITIVES = torch.arange(5) < torch.tensor([0, 0, 4, 0, 1, 0, 0, 5, 0, 2, 0, 0, 0, 3, 0, 0, 1])[:, None]
"""Most images have no positive, so some ranks' shards have none either."""


class ToyModule(StageModule):
    def __init__(self, stage, network, schedule, signal_at=None):
        """`signal_at` is the (rank, step, signal number) at which a rank signals itself."""
        super().__init__(stage, network, schedule)
        self.signal_at, self.loaded_indices, self.gradients, self.lrs = signal_at, [], [], []

    def load(self, indices, generators):
        self.loaded_indices.append(indices)
        gains = torch.tensor([generator.uniform(0.5, 1.5) for generator in generators])
        return FEATURES[indices] * gains[:, None, None], POSITIVES[indices]

    def compute_losses(self, batch):
        if self.signal_at and self.signal_at[:2] == (collectives.get_rank(), self.step):
            os.kill(os.getpid(), self.signal_at[2])
        features, is_positive = batch
        scores = self.network(features)
        return {
            "all": (scores[..., 0].square().sum(), len(features)),
            "positive": (((scores[..., 1] - 1).square() * is_positive).sum(), is_positive.sum()),
        }

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(torch.cat([item.grad.flatten() for item in self.network.parameters()]))
        self.lrs.append(optimizer.param_groups[0]["lr"])


def make_stage(root, name="toy", seed=0, tracker=None, **trainer_keys):
    images = [Photo(Path(f"{index}.jpg"), f"{index}.jpg", 8, 8, index) for index in range(IMAGE_COUNT)]
    data = TaggedPhotos(images, ("cat",), POSITIVES[:, :1].to(torch.int8))
    trainer_config = TrainerConfig(**{"accelerator": "cpu", "precision": "32"} | trainer_keys)
    return Stage(RunContext(data, seed, trainer_config, ArrayCache(), tracker=tracker), root, name)


def make_schedule(batch_size=4, steps=12, **changes):
    return replace(Schedule("adamw", 0.01, 0.01, batch_size, 0, steps), **changes)


def build_network(stage, dropout=0.0):
    return build_seeded(
        stage, lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2))
    )


def train_stage(stage, schedule=None, dropout=0.0, module_class=ToyModule, **options):
    """Returns the module after `fit`, or None if the stage was already complete."""
    modules = []

    def build_module(network):
        modules.append(module_class(stage, network, schedule or make_schedule(), **options))
        return modules[0]

    fit(stage, build_network(stage, dropout), build_module)
    return modules[0] if modules else None


def interrupt_stage(stage, schedule=None, step=4, **options):
    """Sends Ctrl-C during the zero-based `step`, and returns `stage`."""
    with pytest.raises(KeyboardInterrupt):
        train_stage(stage, schedule, signal_at=(0, step, signal.SIGINT), **options)
    return stage


def read_weights(stage):
    return torch.cat([value.flatten() for _, value in sorted(read_tensors(stage.weights_path).items())])


def read_loss_rows(stage):
    with (stage.directory / "losses.csv").open() as file:
        return list(csv.DictReader(file))
