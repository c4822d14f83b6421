import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar

from micl.boosting.committee import apply_confidences
from micl.boosting.gradient_boosting import MAX_STEP, GradientBoosting, line_search
from micl.boosting.samples import Bags, Negatives
from micl.losses.bags import ConfidenceRated, GeneralizedMean, IntegratedSegmentation, NoisyOr

LEVELS = np.random.default_rng(0).integers(200, size=(400, 6), dtype=np.uint8)
LEVELS[:100:5, :2] += 55
BAGS = Bags.from_sizes(LEVELS, [3, 7] * 10)
NEGATIVES = Negatives(LEVELS, np.arange(100, 400), np.ones(300, np.float32))


def fit_stumps(loss, bags=BAGS, extra_negatives=(), **parameters):
    return GradientBoosting(**parameters).fit(
        loss, bags, NEGATIVES, np.random.default_rng(0), extra_negatives
    )


def compute_objective(loss, scores, confidences=None):
    """Returns the total of `loss`, with each negative as a singleton bag."""
    positive = loss(scores[BAGS.rows], torch.ones(20), BAGS.log_weights, confidences)
    return positive.sum() + loss(scores[100:, None], torch.zeros(300)).sum()


@pytest.mark.parametrize(
    "loss",
    [NoisyOr(), IntegratedSegmentation(), GeneralizedMean(), ConfidenceRated(), ConfidenceRated(0.5, True)],
    ids=repr,
)
def test_each_stump_is_the_steepest_direction_and_its_step_minimizes_the_loss(loss):
    confidences = (
        torch.rand(20, 7, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.3, 1, 20)[:, None]
    )
    bags, uncertain = apply_confidences(loss, BAGS, confidences) if loss.rated else (BAGS, [])
    stumps = fit_stumps(loss, bags, uncertain, stumps=12, sample=None)
    all_outputs = torch.from_numpy(np.where(LEVELS[..., None] > np.arange(256), 1, -1)).float()
    for index in range(12):
        scores = torch.from_numpy(stumps[:index](LEVELS)).requires_grad_()
        before = compute_objective(loss, scores, confidences)
        gains = torch.einsum("n,ndt->dt", torch.autograd.grad(before, scores)[0], all_outputs).abs()
        chosen = stumps.features[index], int(stumps.thresholds[index])
        assert gains[chosen].item() == pytest.approx(gains.max().item(), rel=1e-3)

        def compute_loss_at(step, start=scores.detach(), direction=all_outputs[:, *chosen]):  # noqa: B008
            return compute_objective(loss, start + float(step) * direction, confidences).item()

        minimum = minimize_scalar(compute_loss_at, bounds=(-MAX_STEP, MAX_STEP)).fun
        assert before.item() - compute_loss_at(stumps.steps[index]) >= 0.95 * (before.item() - minimum)


def test_unit_confidences_reproduce_milboost_exactly():
    loss = ConfidenceRated(doubtful_as_negative=True)
    confidence_rated = fit_stumps(
        loss, *apply_confidences(loss, BAGS, torch.ones(20, 7)), stumps=60, sample=100, candidates=3
    )
    milboost = fit_stumps(NoisyOr(), stumps=60, sample=100, candidates=3)
    for name in ("features", "thresholds", "steps", "intercept"):
        np.testing.assert_array_equal(getattr(confidence_rated, name), getattr(milboost, name))


def test_sampled_search_reduces_the_loss_almost_as_much_as_exhaustive_search():
    runs = fit_stumps(NoisyOr(), stumps=30, sample=None), fit_stumps(NoisyOr(), stumps=30, sample=150)
    start, full, sampled = (
        compute_objective(NoisyOr(), torch.from_numpy(s(LEVELS))) for s in (runs[0][:0], *runs)
    )
    assert start - sampled > 0.75 * (start - full) > 0


@pytest.mark.parametrize("loss", [NoisyOr(), IntegratedSegmentation(), GeneralizedMean()], ids=repr)
def test_scores_stay_finite_on_large_separable_bags(loss):
    levels = np.zeros((20_100, 2), np.uint8)
    levels[[0, 10_000]] = 255
    negatives = Negatives(levels, np.arange(20_000, 20_100), np.ones(100, np.float32))
    stumps = GradientBoosting(80).fit(
        loss, Bags.from_sizes(levels, [10_000] * 2), negatives, np.random.default_rng(0)
    )
    scores = stumps(levels)
    assert np.isfinite(scores).all() and scores[0] > scores[-1] < -3


@pytest.mark.parametrize("initial_step", [1e-5, 0.3, 50])
@pytest.mark.parametrize(
    ("slope", "root"),
    [(lambda x: 1 - x, 1), (lambda x: 2 - math.exp(9 * x), math.log(2) / 9), (lambda x: 1 + x, MAX_STEP)],
)
def test_line_search_returns_its_last_evaluated_step_near_the_minimum(slope, root, initial_step):
    calls = []
    step = line_search(lambda length: calls.append(length) or slope(length), 1, initial_step)
    assert step == calls[-1] == pytest.approx(root, rel=0.06) and len(calls) < 20
