"""A frozen backbone's tokens, computed once per tile and read by every stage."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from micl.backbones.frozen import Encoder, FrozenBackbone, resize_to_square
from micl.config import components
from micl.engine.stage import Network, RunContext
from micl.models.patch_heads import Standardize
from micl.structures import Photo
from micl.training.cache_fill import BatchEncoder, fill_cache, hash_tensors
from micl.training.frozen.tiles import open_tiles, split_images
from micl.utils.parallel import split_batches

CUDA_BATCH_SIZE = 16
STATISTICS_SAMPLE_SIZE = 200
"""The approximate number of tiles from which the channel statistics are computed."""
MAX_GPU_MEMORY_FRACTION = 0.5
"""The training tokens are kept on the GPU if they need less than this fraction of its free memory."""


class FeatureCache:
    """The tokens of the tiles of `images`, by tile index. A near-square image is one tile."""

    def __init__(
        self, context: RunContext, backbone: FrozenBackbone, images: Sequence[Photo], exact: bool = False
    ) -> None:
        """Computes the missing tokens. `exact` stores them in the dtype of `predict` instead of float16."""
        trainer_config, tiles = context.trainer_config, split_images(context, images)
        self.encoder, weights_hash = context.get_or_create(backbone, lambda: _build_encoder(backbone))
        self.side, self.channels, self.top_channels = (
            self.encoder.side,
            self.encoder.channels,
            self.encoder.top,
        )
        self.tiles, self.device = tiles, trainer_config.device
        self.batch_size = CUDA_BATCH_SIZE if trainer_config.cuda else 1
        self.shape = (len(tiles), 1 + self.side**2, self.channels + 1)
        self._gpu_tokens: Tensor | None = None
        dtype = trainer_config.token_dtype if exact else torch.float16

        def build_batch_encoder() -> BatchEncoder:
            encoder = deepcopy(self.encoder).place(self.device, trainer_config.frozen_dtype)

            @torch.no_grad()
            def encode_batch(batch: Sequence[Photo]) -> list[np.ndarray]:
                pixels = resize_to_square(open_tiles(batch), backbone.size)
                return list(encoder(pixels.to(self.device)).to(dtype).cpu().numpy())

            return encode_batch

        self._arrays = fill_cache(
            context,
            tiles,
            "features" if dtype == torch.float16 else "features32",
            [components.to_config(backbone), weights_hash, str(trainer_config.frozen_dtype)],
            lambda _: dtype.itemsize * self.shape[1] * self.shape[2],
            build_batch_encoder,
            self.batch_size,
        )

    def __getitem__(self, indices: Sequence[int]) -> Tensor:
        """Returns the tokens (B, 1 + side², channels + 1), on the GPU if they are kept there."""
        if self._gpu_tokens is not None:
            return self._gpu_tokens[torch.tensor(indices).to(self.device, non_blocking=True)]
        return torch.stack([self._arrays.read(index) for index in indices])

    def load_patches(self, indices: Sequence[int]) -> Tensor:
        """Returns the patch tokens (B, side², channels + 1), on the device."""
        return self[indices][:, 1:].to(self.device)

    def gather_patches(self, indices: np.ndarray, cells: np.ndarray) -> Tensor:
        """Returns the tokens (..., channels + 1) at `cells` (...) of the tiles `indices`, which broadcast."""
        indices = np.broadcast_to(indices, cells.shape)
        if self._gpu_tokens is not None:
            rows, columns = torch.from_numpy(np.stack([indices, cells + 1])).to(
                self.device, non_blocking=True
            )
            return self._gpu_tokens[rows, columns]
        tokens = np.empty((*indices.shape, self.shape[2]), np.float16)
        for index in np.unique(indices):
            tokens[indices == index] = self._arrays.read_rows(index, 1 + cells[indices == index])
        return torch.from_numpy(tokens)

    def init_standardization(self, network: Network) -> Network:
        """Sets the statistics of the `standardize` layer of `network`, and returns `network`."""
        cast(Standardize, network.standardize).set_statistics(*self.statistics)
        return network

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation (channels,) of a sample of the patches."""
        indices = range(0, self.shape[0], max(1, self.shape[0] // STATISTICS_SAMPLE_SIZE))
        sample = torch.cat([self._arrays.read(index)[1::5, :-1].clone() for index in indices]).numpy()
        return torch.from_numpy(sample.mean(0, np.float64)), torch.from_numpy(sample.std(0, np.float64))

    def move_to_device(self) -> "FeatureCache":
        """Copies the tokens to the GPU, if there is one and they fit."""
        if self.device.type != "cuda":
            return self
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        if torch.float16.itemsize * np.prod(self.shape) < MAX_GPU_MEMORY_FRACTION * free_bytes:
            tokens = torch.empty(self.shape, dtype=torch.float16, device=self.device)
            for batch in split_batches(range(len(tokens)), 64):
                tokens[batch[0] : batch[-1] + 1] = self[batch]
            self._gpu_tokens = tokens
        return self

    @property
    def is_on_gpu(self) -> bool:
        return self._gpu_tokens is not None


def get_training_features(context: RunContext, backbone: FrozenBackbone) -> FeatureCache:
    """Returns the cache of the training images, which all stages share."""
    return context.get_or_create(
        ("features", backbone), lambda: FeatureCache(context, backbone, context.data.photos).move_to_device()
    )


def select_prefetch_mode(*caches: FeatureCache) -> Literal["threads", "processes"]:
    """Returns the `StageModule.prefetch` mode for `caches`. A worker process cannot read CUDA tensors."""
    return "threads" if any(cache.is_on_gpu for cache in caches) else "processes"


def _build_encoder(backbone: FrozenBackbone) -> tuple[Encoder, str]:
    """Returns the pretrained encoder and the hash of its weights."""
    encoder = backbone.build()
    # Interpolated position embeddings differ in their last bits between machines.
    weights = (value for name, value in sorted(encoder.state_dict().items()) if "pos_embed" not in name)
    return encoder, hash_tensors(weights)
