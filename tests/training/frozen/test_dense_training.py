from dataclasses import replace

import numpy as np
import pytest
import torch

from micl.training.frozen.dense_training import (
    BACKGROUND_WEIGHT,
    FOREGROUND_SAMPLES,
    DenseDataset,
    DenseHeadModule,
    sample_patches,
)
from micl.training.frozen.features import FeatureCache
from tests.training.frozen.helpers import SIDE, ColorBackbone, build_stage, compose_settings
from tests.training.frozen.test_dense_targets import build_targets


def build_two_instances():
    """Returns an instance of 9 patches, one of 1 patch, and a mask patch of class 2 without a box."""
    labels = np.zeros((4, 4))
    labels[:3, :3], labels[3, 3], labels[3, 0] = 1, 2, 3
    return build_targets([[0, 0, 3, 3], [3, 3, 4, 4]], [0, 1], labels)


@pytest.mark.parametrize(("area_power", "expected_count"), [(0, 16), (0.5, 8), (1, 3.2)])
def test_an_instance_is_sampled_in_proportion_to_its_area_to_the_area_power(area_power, expected_count):
    sample = sample_patches(build_two_instances(), area_power, np.random.default_rng(0))
    is_small = sample["cells"][:FOREGROUND_SAMPLES] == 15
    assert abs(is_small.sum() - expected_count) < 1
    assert (sample["boxes"] == np.where(is_small[:, None], [3, 3, 4, 4], [0, 0, 3, 3])).all()
    assert sample["box_weight"] == pytest.approx((9 / 16) ** area_power + (1 / 16) ** area_power)


def test_a_background_patch_is_a_weighted_negative_except_for_its_mask_class():
    targets = replace(build_two_instances(), negative_weights=np.float32([0.5, 0, 1]))
    sample = sample_patches(targets, 0.5, np.random.default_rng(0))
    cells, weights = sample["cells"][FOREGROUND_SAMPLES:], sample["class_weights"][FOREGROUND_SAMPLES:]
    assert set(cells) == {3, 7, 11, 12, 13, 14} and not sample["class_targets"][FOREGROUND_SAMPLES:].any()
    expected = np.where(cells[:, None] == 12, [0.5, 0, 0], [0.5, 0, 1]) * BACKGROUND_WEIGHT * 6 / 16
    np.testing.assert_allclose(weights, expected)


def test_an_image_without_instances_has_zero_box_losses_that_reach_every_parameter(tmp_path):
    stage, training = build_stage(tmp_path, [(32, 32)], [[]]), compose_settings().detector.training
    features = FeatureCache(stage.context, ColorBackbone(), stage.context.data.photos)
    dataset = DenseDataset(features, [build_targets([], [], np.zeros((SIDE, SIDE)), 2)])
    module = DenseHeadModule(stage, training.build_head(stage, features), training, [dataset])
    losses = module.compute_losses(module[0])
    assert [name for name, (total, _) in losses.items() if total != 0] == ["classification"]
    sum(total for total, _ in losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.network.parameters())


def test_a_batch_pairs_each_data_sets_tokens_with_its_targets_and_honors_repeats(tmp_path):
    stage = build_stage(tmp_path, [(32, 32)] * 2, [[(label, (0, 0, 32, 32))] for label in range(2)])
    datasets = [
        DenseDataset(
            FeatureCache(stage.context, ColorBackbone(), [stage.context.data.photos[label]]),
            [build_targets([[0, 0, SIDE, SIDE]], [label], np.full((SIDE, SIDE), label + 1), 2)],
            repeats,
        )
        for label, repeats in enumerate([1, 3])
    ]
    training = compose_settings().detector.training
    batch = DenseHeadModule(stage, training.build_head(stage, datasets[0].features), training, datasets)[0]
    colors = torch.cat(batch["patches"])[..., 4:6].float()
    assert torch.equal(colors, batch["class_targets"]) and colors[:, 0].sum(0).tolist() == [2, 6]
