"""The inputs of the VGG16 networks: resized pixels or cached features, and region proposals."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from micl.backbones.vgg import BLOCKS, VGG16, Trunk, VGGConfig, resize_image
from micl.data.images import open_image
from micl.data.proposals import get_proposals
from micl.distributed.sharding import sharded_map
from micl.engine.cached_arrays import CachedArrays
from micl.engine.stage import RunContext
from micl.models.vgg.detection import UNIT_SIZE
from micl.ops.boxes import rescale_boxes
from micl.proposals.proposer import Proposer
from micl.structures import Photo
from micl.training.cache_fill import BatchEncoder, fill_cache, hash_tensors
from micl.utils.parallel import thread_map

DEVICE_MEMORY_FRACTION = 0.25
"""The decoded training images stay on a GPU if they need at most this fraction of its free memory."""
MAX_RESIDENT_SIDE = 2048
"""A larger image is reduced before its upload. CUDA's antialiased resize rejects very large scale factors."""
MEMOIZED_IMAGE_COUNT = 20_000
"""The proposals of this many images stay in memory: 0.6 GB at 2,000 proposals each."""


class TrunkInputs:
    """One network's inputs for `images`. With `backbone.cached`, the constructor fills the feature cache.

    An input is (3, H, W) uint8 pixels, or the float16 output (K, H, W) of the frozen convolutions. It is on
    the GPU if the images are resident there, and otherwise on the CPU.
    """

    def __init__(
        self, context: RunContext, backbone: VGG16, layout: VGGConfig, images: Sequence[Photo]
    ) -> None:
        self.context, self.layout, self.images = context, layout, images
        self.features: CachedArrays | None = None
        self.resident_images: Sequence[Tensor] | None = None
        if backbone.cached and layout.frozen:
            self.features = self._cache_features(backbone)
        elif images is context.data.photos:
            self.resident_images = context.get_or_create("resident images", lambda: _upload_images(context))

    def get_input_size(self, index: int, scale: float = 1) -> tuple[int, int]:
        return self.layout.compute_input_size(self.images[index].size, scale)

    def read_input(self, index: int, flip: bool = False, size: tuple[int, int] | None = None) -> Tensor:
        if self.features is not None:
            return flip_horizontally(self.features.read(index).permute(2, 0, 1), flip)
        size = size or self.get_input_size(index)
        if self.resident_images is not None:
            return resize_on_device([self.resident_images[index]], [flip], size)[0]
        return flip_horizontally(resize_image(open_image(self.images[index].path), size), flip)

    def read_batch(self, indices: Sequence[int], flips: Sequence[bool] = (), scale: float = 1) -> Tensor:
        """Returns the stacked inputs of images that have the same input size."""
        flips = flips or [False] * len(indices)
        size = self.get_input_size(indices[0], scale)
        if self.resident_images is not None:
            return self.read_thumbnails(indices, size, flips)
        return torch.stack(
            [self.read_input(index, flip, size) for index, flip in zip(indices, flips, strict=True)]
        )

    def read_thumbnails(
        self, indices: Sequence[int], size: tuple[int, int], flips: Sequence[bool] = ()
    ) -> Tensor:
        """Returns pixels (B, 3, H, W) uint8 at `size` (width, height), even with cached features."""
        flips = flips or [False] * len(indices)
        if self.resident_images is not None:
            return resize_on_device([self.resident_images[index] for index in indices], flips, size)
        images = (open_image(self.images[index].path, min_size=max(size)) for index in indices)
        return torch.stack(
            list(map(flip_horizontally, (resize_image(image, size) for image in images), flips))
        )

    def _cache_features(self, backbone: VGG16) -> CachedArrays:
        layout, trainer_config, trunk = self.layout, self.context.trainer_config, Trunk(backbone, self.layout)
        backbone.init_trunk(trunk)
        weights_digest = hash_tensors(trunk.convs[: layout.frozen].parameters())
        input_settings = layout.size, layout.max_size, float(layout.aspect_ratio_step)
        identity = [weights_digest, *input_settings, layout.pools, str(trainer_config.dtype)]
        stride = 2 ** min(BLOCKS[layout.frozen - 1] - 1, 4 if layout.pools == "vgg" else 3)
        channels = len(trunk.convs[layout.frozen - 1].get_parameter("bias"))

        def get_entry_bytes(image: Photo) -> int:
            return (
                torch.float16.itemsize
                * channels
                * math.prod(layout.compute_input_size(image.size))
                // stride**2
            )

        def encode_image(image: Photo) -> np.ndarray:
            pixels = resize_image(open_image(image.path), layout.compute_input_size(image.size))
            with trainer_config.autocast():
                features = trunk(pixels[None].to(trainer_config.device), layout.frozen)
            return features[0].permute(1, 2, 0).half().cpu().numpy()

        def build_encoder() -> BatchEncoder:
            trunk.to(trainer_config.device)
            return lambda images: list(map(encode_image, images))

        return fill_cache(self.context, self.images, "vgg", identity, get_entry_bytes, build_encoder, 1)


def flip_horizontally(grid: Tensor, flip: bool) -> Tensor:
    return grid.flip(-1) if flip else grid


def resize_on_device(images: Sequence[Tensor], flips: Sequence[bool], size: tuple[int, int]) -> Tensor:
    """Resizes uint8 `images`, each (3, H, W), to one batch. Values are within 1 of `resize_image`'s."""
    resized = []
    for image, flip in zip(images, flips, strict=True):
        shrinks = size[0] < image.shape[2] or size[1] < image.shape[1]
        source = flip_horizontally(image, flip)[None].float()
        resized.append(interpolate(source, size[::-1], mode="bilinear", antialias=shrinks))
    return torch.cat(resized).round_().byte()


def _upload_images(context: RunContext) -> list[Tensor] | None:
    """Returns the decoded training images on the GPU, or None if there is no GPU or they do not fit."""
    device, images = context.trainer_config.device, context.data.photos
    total_bytes = sum(3 * math.prod(_compute_resident_size(image)) for image in images)
    if device.type != "cuda" or total_bytes > DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
        return None
    decoded = thread_map(
        lambda image: resize_image(open_image(image.path), _compute_resident_size(image)), images
    )
    return [pixels.to(device).contiguous() for pixels in decoded]


def _compute_resident_size(image: Photo) -> tuple[int, int]:
    scale = min(1, MAX_RESIDENT_SIDE / max(image.size))
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def cache_proposals(context: RunContext, proposer: Proposer, images: Sequence[Photo]) -> None:
    """Computes and caches the proposals of `images`, sharded over the ranks."""

    def count_proposals(batch: Sequence[Photo]) -> list[int]:
        return [len(get_proposals(image, proposer, context.cache)) for image in batch]

    cached_paths: set[object] = context.get_or_create(("images with proposals", proposer), set)
    if remaining := [image for image in images if image.path not in cached_paths]:
        sharded_map("proposals", count_proposals, remaining, 1)
        cached_paths.update(image.path for image in remaining)


def get_roi_reader(context: RunContext, proposer: Proposer, limit: int) -> Callable[[Photo], Tensor]:
    """Returns a memoized function from an image to its first `limit` proposals, normalized, (R, 4)."""

    def read_rois(image: Photo) -> Tensor:
        return rescale_boxes(get_proposals(image, proposer, context.cache)[:limit], image.size, UNIT_SIZE)

    return context.get_or_create(
        ("rois", proposer, limit), lambda: lru_cache(MEMOIZED_IMAGE_COUNT)(read_rois)
    )
