from dataclasses import replace

import numpy as np
import pytest
import torch

from micl.boosting.committee import Committee, apply_confidences, compute_confidences
from micl.boosting.gradient_boosting import GradientBoosting
from micl.boosting.samples import Bags, Negatives
from micl.boosting.stumps import Stumps
from micl.errors import InputError
from micl.losses.bags import ConfidenceRated

LEVELS = np.random.default_rng(0).integers(200, size=(400, 6), dtype=np.uint8)
LEVELS[:100:5, :2] += 55
BAGS = Bags.from_sizes(LEVELS, [3, 7] * 10)
NEGATIVES = Negatives(LEVELS, np.arange(100, 400), np.ones(300, np.float32))
TWO_BAGS = Bags.from_sizes(np.array([[9], [0], [0], [0]], np.uint8), [2, 2])


def fit_members(committee, on_stump=lambda: None):
    return committee.fit(GradientBoosting(), BAGS, NEGATIVES, np.random.default_rng(0), on_stump)


def test_members_differ():
    assert len({member.steps.tobytes() for member in fit_members(Committee(3, 8))}) == 3


def test_one_run_returns_snapshots_from_the_second_half_of_training():
    snapshots = fit_members(Committee(3, 8, one_run=True))
    assert [len(snapshot) for snapshot in snapshots] == [8, 6, 4]
    np.testing.assert_array_equal(snapshots[2].steps, snapshots[0].steps[:4])


@pytest.mark.parametrize(("one_run", "expected"), [(False, 24), (True, 8)])
def test_total_stumps_is_the_number_of_progress_callbacks(one_run, expected):
    committee, calls = Committee(3, 8, one_run), []
    fit_members(committee, lambda: calls.append(None))
    assert len(calls) == committee.total_stumps == expected


def test_confidence_is_the_sigmoid_of_the_summed_member_scores():
    member = Stumps(np.array([0]), np.array([5], np.uint8), np.array([1], np.float32), 0.25)
    expected = torch.tensor([[2.5, -1.5], [-1.5, -1.5]]).sigmoid()
    torch.testing.assert_close(compute_confidences([member, member], TWO_BAGS), expected)


@pytest.mark.parametrize(("prior", "expected_counts"), [(-100, range(10, 20)), (100, [20])])
def test_top_bags_stay_confident_under_a_dominant_prior(prior, expected_counts):
    (member,) = fit_members(Committee(1, 8))
    is_confident = compute_confidences([replace(member, intercept=prior)] * 3, BAGS).amax(1) >= 0.5
    max_scores = BAGS.compute_scores(member).amax(1)
    assert is_confident.sum() in expected_counts
    assert (max_scores[~is_confident] < max_scores[is_confident].min()).all()


def test_confident_bag_is_reweighted_by_equation_10_and_the_other_is_dropped():
    bags, negatives = apply_confidences(ConfidenceRated(), TWO_BAGS, torch.tensor([[0.8, 0.2], [0.1, 0.3]]))
    assert bags.rows.tolist() == [[0, 1]] and negatives == []
    torch.testing.assert_close(bags.weights, torch.tensor([0.8]))
    torch.testing.assert_close(bags.log_weights.exp(), torch.tensor([[0.8, 0.2]]) / 0.8**2)


def test_low_confidence_bag_becomes_negatives_weighted_by_one_minus_its_confidence():
    loss = ConfidenceRated(doubtful_as_negative=True)
    _, (negatives,) = apply_confidences(loss, TWO_BAGS, torch.tensor([[0.8, 0.2], [0.1, 0.3]]))
    assert negatives.rows.tolist() == [2, 3] and negatives.counts.tolist() == pytest.approx([0.7, 0.7])


def test_no_confident_bag_raises_an_input_error():
    with pytest.raises(InputError, match=r"no positive bag .* min_confidence=0\.5"):
        apply_confidences(ConfidenceRated(), BAGS, torch.full((20, 7), 0.4))
