import numpy as np
import pytest
from PIL import Image

from micl.boosting.features import compute_features, initialize_scores, sample_features
from micl.boosting.integrals import IntegralImages, OctaveImages
from micl.boosting.mining import ScannedNegatives
from micl.boosting.stumps import Stumps

WINDOW = (16, 24)
FEATURES = sample_features(300, WINDOW, np.random.default_rng(0))


@pytest.fixture
def source():
    images = np.random.default_rng(0).integers(256, size=(3, 150, 200), dtype=np.uint8)
    pyramids = [OctaveImages(Image.fromarray(pixels), 10**6).build_pyramid(WINDOW, 2) for pixels in images]
    return ScannedNegatives(IntegralImages.join(pyramids), WINDOW, FEATURES, sample_size=500, total_weight=70)


@pytest.fixture
def stumps():
    rng = np.random.default_rng(1)
    thresholds, steps = rng.integers(20, 45, 40, dtype=np.uint8), rng.normal(0, 0.3, 40).astype(np.float32)
    return Stumps(rng.integers(300, size=40), thresholds, steps, -3)


def test_cached_scores_match_a_full_evaluation_across_two_runs(source, stumps):
    for count in (0, 15, 0, 10, 40):
        negatives, scores = source.sample_negatives(stumps[:count], np.random.default_rng(0))
        np.testing.assert_allclose(scores, stumps[:count](negatives.levels), atol=1e-5)


def test_sampled_negatives_are_hard_and_estimate_the_total_loss(source, stumps):
    positions = np.flatnonzero(np.isfinite(initialize_scores(source.integrals, WINDOW, 0)))
    all_scores = stumps(compute_features(source.integrals, positions, FEATURES))
    source.sample_negatives(stumps[:0], np.random.default_rng(0))
    negatives, scores = source.sample_negatives(stumps, np.random.default_rng(0))
    assert len(scores) <= 500 and scores.mean() > all_scores.mean() + 1
    loss = (negatives.counts * np.logaddexp(0, scores)).sum()
    assert loss == pytest.approx(70 * np.logaddexp(0, all_scores).mean(), rel=0.05)


def test_sample_size_and_total_weight_are_kept_when_every_weight_underflows(source):
    negatives, scores = source.sample_negatives(Stumps.zeros(0, -500), np.random.default_rng(0))
    assert 499 <= len(scores) <= 501 and negatives.total_weight == pytest.approx(70, rel=0.05)
