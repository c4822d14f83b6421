from dataclasses import replace

import numpy as np
import pytest
import torch

from micl.backbones.frozen import resize_to_square
from micl.data.images import open_image
from micl.models.patch_heads import PatchSegmenter
from micl.models.tiling import crop_tiles
from micl.training.frozen.features import FeatureCache, get_training_features
from tests.training.frozen.helpers import SIZE, ColorBackbone, ColorEncoder, build_stage, sample_objects

SIZES = [(32, 32), (96, 32), (40, 32)]
TILE_INDICES = range(1 + 5 + 1)


@pytest.fixture
def context(tmp_path):
    return build_stage(tmp_path, SIZES, sample_objects(SIZES)).context


def encode_tiles(context):
    tiles = [tile for image_info in context.data.photos for tile in crop_tiles(open_image(image_info.path))]
    return ColorEncoder()(resize_to_square(tiles, SIZE))


@pytest.mark.parametrize(("exact", "dtype"), [(False, torch.float16), (True, torch.float32)])
def test_the_cache_holds_the_encoders_tokens_of_every_tile(context, exact, dtype):
    features = FeatureCache(context, ColorBackbone(), context.data.photos, exact)
    torch.testing.assert_close(features[TILE_INDICES], encode_tiles(context).to(dtype))


def test_cached_tokens_are_reused_only_for_the_same_backbone(context, monkeypatch):
    expected = get_training_features(context, ColorBackbone())[TILE_INDICES]
    monkeypatch.setattr(ColorEncoder, "forward", lambda self, pixels: torch.zeros_like(expected[:1]))
    next_run = replace(context, known_hashes={}, _resources={})
    assert torch.equal(get_training_features(next_run, ColorBackbone())[TILE_INDICES], expected)
    assert not get_training_features(next_run, ColorBackbone("other"))[TILE_INDICES].any()


def test_gathered_patches_equal_indexing_all_tokens(context):
    features = get_training_features(context, ColorBackbone())
    indices, cells = np.array([[6], [0], [6]]), np.random.default_rng(0).integers(64, size=(3, 20))
    assert torch.equal(features.gather_patches(indices, cells), features[TILE_INDICES][indices, cells + 1])


def test_standardization_gives_the_sampled_patches_zero_mean_and_unit_variance(context):
    features = get_training_features(context, ColorBackbone())
    network = features.init_standardization(PatchSegmenter(features.channels, 4, 2))
    standardized = network.standardize(features.load_patches(TILE_INDICES)[:, ::5]).flatten(0, 1)
    torch.testing.assert_close(standardized.mean(0), torch.zeros(6), atol=1e-4, rtol=0)
    torch.testing.assert_close(standardized.std(0, correction=0), torch.ones(6))
