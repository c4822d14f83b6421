import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax

from micl.saliency.random_walk import RandomWalk


def test_saliency_propagates_only_between_similar_patches():
    features = torch.eye(2)[[0, 0, 0, 1, 1, 1]][None]
    propagated = RandomWalk(2, 0.1)(torch.tensor([3.0, 0, 0, 0, 0, 0]).view(1, 6, 1), features)
    torch.testing.assert_close(propagated.flatten(), torch.tensor([1.0, 1, 1, 0, 0, 0]))


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_result_matches_a_power_of_each_images_transition_matrix(steps):
    rng = np.random.default_rng(0)
    maps, features = rng.random((2, 9, 3)), rng.normal(2, 1, (2, 9, 5))
    expected = []
    for image_maps, centered in zip(maps, features - features.mean(1, keepdims=True), strict=True):
        transition = softmax((1 - cdist(centered, centered, "cosine")) / 0.3, axis=1)
        expected.append(np.linalg.matrix_power(transition, steps) @ image_maps)
    actual = RandomWalk(steps, 0.3)(torch.from_numpy(maps), torch.from_numpy(features))
    np.testing.assert_allclose(actual, expected)


def test_identical_features_give_a_uniform_map():
    propagated = RandomWalk(1, 0.1)(torch.tensor([4.0, 0, 0, 0]).view(1, 4, 1), torch.ones(1, 4, 3))
    assert propagated.flatten().tolist() == [1, 1, 1, 1]
