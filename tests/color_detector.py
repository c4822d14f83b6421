"""A model that detects pure red and pure blue, so that tests know the expected boxes without training.

It is outside micl, so loading it requires `allow_custom_code`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from micl.inference.model_directory import Model
from micl.structures import Detections

SCORES = (0.9, 0.3)


class ColorDetector(torch.nn.Module):
    def place(self, trainer_config):
        pass

    def detect(self, images):
        return [Detections.join([detect_color(image, 0, 0), detect_color(image, 2, 1)]) for image in images]


def detect_color(image, channel, label):
    pixels = np.asarray(image).astype(int)
    box = Image.fromarray(2 * pixels[..., channel] - pixels.sum(-1) > 150).getbbox()
    if box is None:
        return Detections.join([])
    return Detections(torch.tensor([box]).float(), torch.tensor([SCORES[label]]), torch.tensor([label]))


@dataclass(frozen=True)
class ColorArchitecture:
    def build(self, class_count):
        return ColorDetector()


def save_model(run_directory, classes=("red", "blue"), trained_on=()):
    """The score of red is above its threshold, and that of blue is below."""
    Model(ColorArchitecture(), ColorDetector(), classes, [0.5, 0.5], trained_on).save(run_directory / "model")
    return run_directory


def make_image(size=(64, 48), red=(16, 16, 32, 32), blue=None):
    image = Image.new("RGB", size, "gray")
    for color, box in (("red", red), ("blue", blue)):
        if box:
            image.paste(color, box)
    return image


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
