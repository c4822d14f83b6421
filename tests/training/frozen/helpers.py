"""A backbone and a data set on which the frozen roles learn within a few dozen steps."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import nn

from micl.backbones.frozen import Encoder
from micl.commands import train
from micl.config import composition
from micl.data.cache import ArrayCache
from micl.engine.stage import RunContext, Stage
from micl.structures import ABSENT, PRESENT, Detections, Photo, TaggedPhotos
from micl.utils.devices import TrainerConfig

SIDE, PATCH = 8, 4
SIZE = SIDE * PATCH
CLASSES = ("red", "green")
STAGES = ("initializer", "initializer.msc", "segmenter", "segmenter.splitter.training", "detector.training")
OVERRIDES = [
    "backbone._target_=tests.training.frozen.helpers.ColorBackbone",
    f"backbone.size={SIZE}",
    "detector.training.layout.width=32",
    "detector.training.layout.blocks=0",
    *(
        f"{stage}.schedule.{key}"
        for stage in STAGES
        for key in ("batch=8", "epochs=0", "min_steps=40", "lr=0.05")
    ),
]


@dataclass(frozen=True)
class ColorBackbone:
    name: str = "colors"
    size: int = SIZE

    def build(self, pretrained=True):
        return ColorEncoder()


class ColorEncoder(Encoder):
    """A token has the patch's log distances to the edges of its object, then its red and green coverage."""

    side, channels, top = SIDE, 6, 2

    def forward(self, pixels):
        colors = nn.functional.avg_pool2d(pixels[:, :2] / 255, PATCH)
        coverage = colors.sum(1)
        before = [coverage.cumsum(axis) - coverage / 2 for axis in (2, 1)]
        after = [coverage.sum(axis, keepdim=True) - total for axis, total in zip((2, 1), before, strict=True)]
        distances = (torch.stack(before + after, 1) * coverage[:, None]).log1p()
        patches = torch.cat([distances, colors], 1).flatten(2).mT
        return nn.functional.pad(torch.cat([patches.mean(1, keepdim=True), patches], 1), (0, 1), value=1)


def compose_settings(*overrides):
    return composition.compose_settings("train", train.Settings, [*OVERRIDES, "out=unused", *overrides], {})


def build_detections(*rows):
    """Each row is (class, box) or (class, box, score)."""
    return Detections(
        torch.tensor([row[1] for row in rows], dtype=torch.float32).view(-1, 4),
        torch.tensor([row[2] if len(row) > 2 else 1 for row in rows], dtype=torch.float32),
        torch.tensor([row[0] for row in rows], dtype=torch.int64),
    )


def draw_image(size, objects):
    """Draws each (class, box) of `objects` in red or green on black."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for label, (left, top, right, bottom) in objects:
        pixels[top:bottom, left:right, label] = 255
    return Image.fromarray(pixels)


def sample_objects(sizes, seed=0):
    """Returns one (class, box) for each of `sizes`, of 3 to 4 patches a side, with alternating classes."""
    rng, objects = np.random.default_rng(seed), []
    for index, size in enumerate(sizes):
        sides = PATCH * rng.integers(3, 5, 2)
        corner = PATCH * rng.integers((np.array(size) - sides) // PATCH + 1)
        objects.append([(index % 2, np.append(corner, corner + sides).tolist())])
    return objects


def build_stage(directory, sizes, objects):
    """Writes an image for each of `sizes` and `objects`, and returns a stage that trains on their tags."""
    images, tags = [], torch.full((len(sizes), len(CLASSES)), ABSENT, dtype=torch.int8)
    for index, (size, image_objects) in enumerate(zip(sizes, objects, strict=True)):
        draw_image(size, image_objects).save(path := directory / f"{index}.png")
        images.append(Photo(path, path.name, *size, index))
        tags[index, [label for label, _ in image_objects]] = PRESENT
    trainer_config, cache = TrainerConfig("cpu", precision="32"), ArrayCache(root=directory / "cache")
    return Stage(
        RunContext(TaggedPhotos(images, CLASSES, tags), 0, trainer_config, cache), directory, "stage"
    )
