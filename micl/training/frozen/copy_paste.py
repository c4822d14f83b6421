"""Copy-paste augmentation from pseudo-labels, for the cases that masks on a coarse grid get wrong.

Masks merge adjacent objects and blur small ones, but are accurate on large, isolated objects. Those are
cropped, downscaled and pasted side by side, which gives crowds and small objects with exact boxes.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from micl.backbones.frozen import FrozenBackbone
from micl.config.components import Fraction
from micl.distributed import collectives
from micl.distributed.sharding import sharded_map
from micl.engine.stage import Stage
from micl.structures import Photo
from micl.training.frozen.canvas import HEIGHT, WIDTH, Canvas
from micl.training.frozen.dense_targets import DenseTargets
from micl.training.frozen.dense_training import DenseDataset
from micl.training.frozen.features import FeatureCache
from micl.training.frozen.instance_pool import InstancePool, SourceImages, build_instance_pools
from micl.training.frozen.tiles import open_tile
from micl.utils.files import atomic_write

MAX_REPEATS = 8
IDENTICAL_ROW_PROBABILITY, ANCHOR_COPY_PROBABILITY = 0.3, 0.6
"""Objects in a real crowd look alike, so a row may repeat one instance, or copy its anchor."""


@dataclass(frozen=True)
class CopyPaste:
    share: NonNegativeFloat
    """The number of copy-paste images per training image."""
    limit: NonNegativeInt
    """The maximum number of copy-paste images."""
    weight: NonNegativeFloat
    """The copy-paste images are repeated until an epoch has this many per training image."""
    in_place: Fraction
    """The fraction of them in which an isolated instance gets neighbors of its size, in its own image."""
    groups: PositiveInt
    """The others get this many rows of instances, at random positions in a random training image."""
    group_size: PositiveInt
    """The maximum number of instances in a row."""
    min_size: Annotated[float, Field(gt=0, le=1)]
    """The lower bound on a pasted instance's longer side, as a fraction of the image height."""
    max_size: Annotated[float, Field(gt=0, le=1)]
    """The upper bound on the same."""

    @contextmanager
    def generate_datasets(
        self, stage: Stage, backbone: FrozenBackbone, sources: SourceImages
    ) -> Iterator[list[DenseDataset]]:
        """Yields a list with the copy-paste data set, or an empty list. Its files are deleted on exit."""
        if not (count := min(self.limit, round(self.share * len(sources.images)))):
            yield []
            return
        directory, pools = stage.directory / "collages", build_instance_pools(sources)

        def write_batch(indices: Sequence[int]) -> list[tuple[Photo, DenseTargets]]:
            return [
                self._write_image(
                    directory / f"{index}.jpg", sources, pools, stage.generator("collage", index)
                )
                for index in indices
            ]

        images, targets = zip(
            *sharded_map(f"{stage.name} copy-paste", write_batch, range(count), 4), strict=True
        )
        context = replace(stage.context, cache=replace(stage.context.cache, root=directory / "store"))
        repeats = min(max(1, round(self.weight * len(sources.images) / count)), MAX_REPEATS)
        yield [DenseDataset(FeatureCache(context, backbone, images).move_to_device(), targets, repeats)]
        collectives.all_gather_objects(None)  # A barrier: another rank may still be reading the files.
        collectives.run_on_rank_zero(lambda: shutil.rmtree(directory))

    def _write_image(
        self, path: Path, sources: SourceImages, pools: Sequence[InstancePool], rng: np.random.Generator
    ) -> tuple[Photo, DenseTargets]:
        pools_with_anchors = [pool for pool in pools if pool.anchors]
        if pools_with_anchors and rng.random() < self.in_place:
            canvas = self._paste_neighbors(sources, _sample_pool(pools_with_anchors, rng), rng)
        else:
            canvas = self._paste_rows(sources, pools, rng)
        with atomic_write(path) as temporary_path:
            Image.fromarray(canvas.pixels).save(temporary_path, quality=90)
        return Photo(path, path.name, WIDTH, HEIGHT, path.stem), canvas.build_targets()

    def _paste_rows(
        self, sources: SourceImages, pools: Sequence[InstancePool], rng: np.random.Generator
    ) -> Canvas:
        canvas = _open_canvas(sources, int(rng.integers(len(sources.images))))
        low, high = np.log(sorted([self.min_size, self.max_size]))
        sizes = HEIGHT * np.exp(rng.uniform(low, high, self.groups))
        for size in sorted(sizes, reverse=True) if pools else ():
            instances = rng.choice(_sample_pool(pools, rng).sources, rng.integers(self.group_size) + 1)
            if rng.random() < IDENTICAL_ROW_PROBABILITY:
                instances[:] = instances[0]
            row = _InstanceRow.from_instances(sources, instances, size, rng)
            free_width = WIDTH - row.width
            left = rng.uniform(min(free_width, 0), max(free_width, 0))
            center_y = rng.uniform(0.4 * size, HEIGHT - 0.4 * size)
            row.paste(canvas, left, center_y, rng)
        return canvas

    def _paste_neighbors(self, sources: SourceImages, pool: InstancePool, rng: np.random.Generator) -> Canvas:
        anchor = rng.choice(pool.anchors)
        canvas = _open_canvas(sources, anchor[0])
        left, top, right, bottom = canvas.boxes[anchor[1]]
        for on_left in (True, False):
            instances = rng.choice(pool.sources, rng.integers(self.group_size) + 1)
            instances[rng.random(len(instances)) < ANCHOR_COPY_PROBABILITY] = anchor
            row = _InstanceRow.from_instances(sources, instances, 0.9 * max(right - left, bottom - top), rng)
            overlap = (right - left) * rng.uniform(-0.1, 0.3)
            row.paste(
                canvas, left + overlap - row.width if on_left else right - overlap, (top + bottom) / 2, rng
            )
        return canvas


@dataclass(frozen=True)
class _InstanceRow:
    """Instance crops side by side, which touch or overlap."""

    crops: Sequence[tuple[np.ndarray, int]]
    """The RGBA pixels and the class of each instance."""
    x_offsets: np.ndarray
    size: float

    @staticmethod
    def from_instances(
        sources: SourceImages, instances: np.ndarray, size: float, rng: np.random.Generator
    ) -> "_InstanceRow":
        crops = [
            sources.crop_instance(image_index, instance_index, size * rng.uniform(0.8, 1.2), rng)
            for image_index, instance_index in instances
        ]
        strides = [pixels.shape[1] * rng.uniform(0.6, 1.05) for pixels, _ in crops[:-1]]
        return _InstanceRow(crops, np.cumsum([0, *strides]), size)

    @property
    def width(self) -> float:
        return self.x_offsets[-1] + self.crops[-1][0].shape[1]

    def paste(self, canvas: Canvas, left: float, center_y: float, rng: np.random.Generator) -> None:
        for index in rng.permutation(len(self.crops)):
            pixels, label = self.crops[index]
            top = center_y + self.size * rng.uniform(-0.2, 0.2) - len(pixels) / 2
            canvas.paste(pixels, label, int(left + self.x_offsets[index]), int(top))


def _open_canvas(sources: SourceImages, index: int) -> Canvas:
    return Canvas(open_tile(sources.images[index], WIDTH), sources.targets[index], sources.side)


def _sample_pool(pools: Sequence[InstancePool], rng: np.random.Generator) -> InstancePool:
    weights = np.array([pool.sampling_weight for pool in pools])
    return pools[rng.choice(len(pools), p=weights / weights.sum())]
