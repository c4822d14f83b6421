"""Inputs for timing the commands, built from VOC07 test images. They are not used to measure accuracy."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from micl.data.formats.detections import write_detections
from micl.data.voc import VOC
from micl.structures import PRESENT, Detections, TaggedPhotos

CAMERA_SIZE = (4000, 3000)
SUBCLASS_COUNT = 10
"""Each VOC class is split into this many subclasses, for 200 classes in total."""


@dataclass(frozen=True)
class Workloads:
    voc: Path
    temporary_directory: Path

    @cached_property
    def data(self) -> TaggedPhotos:
        return VOC(root=self.voc, train_split="test", eval_split=None).training()

    def make_image_directory(self, count: int) -> Path:
        return self._link_images(f"first{count}", range(count))

    def make_camera_images(self, count: int) -> Path:
        """Returns a directory of upscaled images.

        Added noise makes them as slow to decode as camera images.
        """
        (directory := self.temporary_directory / "camera").mkdir()
        noise = np.random.default_rng(0).integers(-6, 7, (*CAMERA_SIZE[::-1], 1), np.int16)
        for image_info in self.data.photos[:count]:
            upscaled = Image.open(image_info.path).resize(CAMERA_SIZE, Image.Resampling.BILINEAR)
            pixels = (np.asarray(upscaled) + noise).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / image_info.name, quality=92)
        return directory

    def make_one_class_data(self, count: int) -> list[str]:
        """Returns the overrides for a tag table in which 40% of the images contain a car."""
        cars = self.data.tags[:, self.data.classes.index("car")]
        tagged, untagged = (cars == PRESENT).nonzero()[: 2 * count // 5, 0], (cars == 0).nonzero()[:, 0]
        rows = {row: ["car"] for row in tagged.tolist()}
        return self._write_tag_table(
            "one", rows | {row: [] for row in untagged[: count - len(rows)].tolist()}
        )

    def make_many_class_data(self, count: int) -> list[str]:
        data, rows = self.data, {}
        subclasses = (data.tags == PRESENT).cumsum(0) % SUBCLASS_COUNT
        for row in range(len(data))[-count:]:
            rows[row] = [f"{data.classes[label]} {subclasses[row, label]}" for label in data.present(row)]
        return self._write_tag_table("many", rows)

    def make_evaluation_data(self, count: int) -> list[str]:
        """Returns the overrides for a VOC directory whose test split has `count` images."""
        split_directory = self.temporary_directory / f"voc{count}/VOC2007/ImageSets/Main"
        split_directory.mkdir(parents=True)
        for name in ("JPEGImages", "Annotations"):
            (split_directory.parents[1] / name).symlink_to((self.voc / name).resolve())
        (split_directory / "test.txt").write_text(
            "".join(f"{image_info.path.stem}\n" for image_info in self.data.photos[-count:])
        )
        return ["data=voc07", f"data.root={split_directory.parents[1]}"]

    def make_detection_file(self, count: int) -> Path:
        """Returns a file with 100 random boxes for each image of `make_evaluation_data(count)`."""
        images, generator = self.data.photos[-count:], torch.Generator().manual_seed(0)

        def make_detections(size: tuple[int, int]) -> Detections:
            corners = torch.rand(100, 2, 2, generator=generator).sort(1).values.flatten(1)
            labels = torch.randint(len(self.data.classes), (100,), generator=generator)
            return Detections(corners, torch.rand(100, generator=generator), labels).rescale((1, 1), size)

        path = self.temporary_directory / f"random{count}.json"
        write_detections(
            path, images, self.data.classes, [make_detections(image_info.size) for image_info in images]
        )
        return path

    def _link_images(self, name: str, rows: Sequence[int]) -> Path:
        if not (directory := self.temporary_directory / name).exists():
            directory.mkdir()
            for image_info in map(self.data.photos.__getitem__, rows):
                (directory / image_info.name).symlink_to(image_info.path.resolve())
        return directory

    def _write_tag_table(self, name: str, rows: dict[int, list[str]]) -> list[str]:
        with (path := self.temporary_directory / f"{name}.csv").open("w", newline="") as file:
            lines = ([self.data.photos[row].name, ";".join(tags)] for row, tags in rows.items())
            csv.writer(file).writerows([["image", "tags"], *lines])
        return ["data=tags", f"data.root={self._link_images(name, list(rows))}", f"data.tags={path}"]
