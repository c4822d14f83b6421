import numpy as np
import pytest

from micl.boosting.binning import QuantileBins
from micl.boosting.stumps import Stumps, find_best_stump, predict_stump, sample_by_weight


@pytest.mark.parametrize(("first_feature", "candidate_count"), [(0, 37), (30, 20), (36, 1), (5, 16)])
def test_best_stump_matches_exhaustive_search(first_feature, candidate_count):
    rng = np.random.default_rng(first_feature)
    matrices = [rng.integers(256, size=(count, 37), dtype=np.uint8) for count in (1500, 40)]
    groups = [
        (m, rng.permutation(len(m))[: len(m) - 9], rng.normal(size=len(m) - 9).astype(np.float32))
        for m in matrices
    ]
    levels = np.concatenate([matrix[rows] for matrix, rows, _ in groups])
    weights = np.concatenate([group[2] for group in groups])
    gains = abs(np.einsum("n,ndt->dt", weights, np.where(levels[..., None] > np.arange(256), 1, -1)))
    candidates = (first_feature + np.arange(candidate_count)) % 37
    feature, threshold = find_best_stump(groups, first_feature, candidate_count)
    assert feature in candidates
    assert gains[feature, threshold] == pytest.approx(gains[candidates].max(), rel=1e-5)


def test_score_is_the_intercept_plus_the_weighted_stump_outputs():
    levels = np.array([[3, 200], [4, 10]], np.uint8)
    stumps = Stumps(np.array([0, 1]), np.array([3, 10], np.uint8), np.array([0.5, -2], np.float32), 7)
    assert stumps(levels).tolist() == [7 - 0.5 - 2, 7 + 0.5 + 2]
    assert predict_stump(levels, np.array([1, 0]), 0, 3).tolist() == [1, -1]


def test_sample_always_includes_large_weights_and_is_unbiased():
    weights = np.array([0.1, -3, 0, 0.5, -0.25, 1, 0.05], np.float32)
    total = np.zeros(7)
    for phase in (np.arange(1000) + 0.5) / 1000:
        indices, probabilities = sample_by_weight(weights, 1.0, phase)
        assert {1, 5} <= set(indices) and len(indices) <= 3
        total[indices] += weights[indices] / probabilities
    np.testing.assert_allclose(total / 1000, weights, atol=2e-3)


def test_levels_are_ranks_among_the_edges_and_use_the_whole_range():
    rng = np.random.default_rng(0)
    values = rng.lognormal(size=(700, 19)).astype(np.float32) * 1e6
    bins = QuantileBins.fit(values, rng)
    expected = np.column_stack([np.searchsorted(bins.edges[c], values[:, c]) for c in bins.columns])
    np.testing.assert_array_equal(bins.quantize(values), expected)
    assert len(np.unique(expected[:, 0])) == 256
