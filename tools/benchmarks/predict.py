"""Prediction on a directory, including decoding, against the backbone alone and against Fast R-CNN."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from benchmarks import features, search
from benchmarks.harness import CLOCKS, Comparison, Options, SkippedComparison
from benchmarks.isolation import BaselineUnavailableError
from PIL import Image
from torch import nn
from torchvision import models, ops
from torchvision.transforms.functional import normalize, to_tensor

from micl.backbones.frozen import resize_to_square
from micl.commands import dispatch
from micl.inference.model_directory import Model
from micl.inference.predictor import Predictor
from micl.utils.devices import TrainerConfig

IMAGE_COUNT, DIRECTORY_COUNT, CLASS_COUNT = 12, 3, 20
FAST_RCNN_NAME = "torchvision's VGG16 and `roi_pool` on OpenCV's search"


def generate_comparisons(options: Options) -> Iterator[Comparison | SkippedComparison]:
    """The weights are untrained, because no timing depends on them."""
    paths = sorted((options.voc / "JPEGImages").glob("*.jpg"))[-(options.image_count or IMAGE_COUNT) :]
    dtype = TrainerConfig("cpu").frozen_dtype
    with TemporaryDirectory() as temporary_path:
        directories = [Path(temporary_path, str(index)) for index in range(min(DIRECTORY_COUNT, len(paths)))]
        for index, directory in enumerate(directories):
            directory.mkdir()
            for path in paths[index :: len(directories)]:
                shutil.copy(path, directory)
        detector, vit = build_untrained_predictor(), features.build_reference_vit("random")
        dtype_name = str(dtype).removeprefix("torch.")
        step = f"`predict`, {len(paths) // len(directories)} images per call, {dtype_name}"
        target_speedup = None if dtype == torch.float32 else 2

        def predict_directory(directory: Path) -> list[Any]:
            return detector.predict(sorted(directory.iterdir()), min_score=0)

        decoded = {
            directory: [
                resize_to_square([Image.open(path)], features.BACKBONE.size) for path in directory.iterdir()
            ]
            for directory in directories
        }

        def run_backbone(directory: Path) -> list[Any]:
            return [features.run_reference_vit(vit, pixels) for pixels in decoded[directory]]

        name = "timm's float32 pass alone"
        yield Comparison(step, name, predict_directory, run_backbone, directories, None, target_speedup)
        try:
            with search.BASELINE.start(options.thread_count, CLOCKS[options.clock].__name__) as time_search:
                detect_image = partial(run_fast_rcnn, build_vgg16(), lambda pixels: time_search(pixels)[1])

                def run_baseline(directory: Path) -> list[Any]:
                    return list(map(detect_image, directory.iterdir()))

                yield Comparison(step, FAST_RCNN_NAME, predict_directory, run_baseline, directories, None, 10)
        except BaselineUnavailableError as error:
            yield SkippedComparison(step, FAST_RCNN_NAME, str(error))


def build_untrained_predictor() -> Predictor:
    architecture = dispatch.load_settings("train", ["out=unused"], {}).detector.architecture
    names = tuple(map(str, range(CLASS_COUNT)))
    model = Model(architecture, architecture.build(CLASS_COUNT).eval(), names, [0.5] * CLASS_COUNT, [])
    return Predictor(model, TrainerConfig("cpu"))


def build_vgg16() -> Any:
    network = models.vgg16().eval().to(memory_format=torch.channels_last)
    network.classifier[-1] = nn.Linear(4096, CLASS_COUNT)
    return network


@torch.inference_mode()
def run_fast_rcnn(network: Any, propose: Callable[[np.ndarray], np.ndarray], path: Path) -> torch.Tensor:
    """Runs at the image's own scale and without NMS, so it is faster than published systems."""
    image = Image.open(path).convert("RGB")
    boxes = torch.from_numpy(propose(np.asarray(image)))
    pixels = normalize(to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
    feature_map = network.features[:-1](pixels.contiguous(memory_format=torch.channels_last))
    return network.classifier(ops.roi_pool(feature_map, [boxes], 7, 1 / 16).flatten(1)).softmax(1)
