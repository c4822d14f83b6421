import pytest
import torch

from micl.losses.confidence import (
    compute_bag_confidences,
    compute_class_logit_offsets,
    compute_instance_confidences,
    compute_logit_offset,
    estimate_false_tag_count,
)
from micl.structures import PRESENT, UNKNOWN


def test_members_odds_multiply_and_negative_bags_are_certain():
    odds = torch.tensor([[[2.0, 1 / 3], [5, 5]], [[2, 1], [0.1, 0.1]]])
    actual = compute_instance_confidences(odds.log(), torch.tensor([1.0, 0]))
    torch.testing.assert_close(actual, torch.tensor([[4 / 5, 1 / 4], [1, 1]]))


def test_bag_confidence_is_the_maximum_over_unpadded_instances():
    confidences = torch.tensor([[0.25, 0.5, 1.0]])
    assert compute_bag_confidences(confidences).item() == 1
    assert compute_bag_confidences(confidences, torch.tensor([[0, -9, -torch.inf]])).item() == 0.5


@pytest.mark.parametrize("false_count", [0, 100, 400])
def test_false_tag_estimate_is_independent_of_class_score_offsets(false_count):
    scores = torch.randn(4000, 5, generator=torch.Generator().manual_seed(0)) + 10 * torch.arange(5)
    scores[:1000] += 4
    tags = torch.zeros(4000, 5, dtype=torch.int8)
    tags[: 1000 + false_count], tags[-500:], scores[-500:] = PRESENT, UNKNOWN, -99
    assert estimate_false_tag_count(scores, tags) == pytest.approx(5 * false_count, rel=0.2)


def test_no_clean_tag_is_rejected_even_if_all_logits_are_negative():
    tags = torch.eye(3, dtype=torch.int8).repeat(20, 1)
    logits = torch.rand(60, 3, generator=torch.Generator().manual_seed(0)) + 2 * tags - 9
    assert ((logits + compute_class_logit_offsets(logits, tags))[tags == PRESENT] > 0).all()


@pytest.mark.parametrize(("low_score_count", "rejected_count"), [(2, 0), (10, 10)])
def test_low_scoring_tags_are_rejected_only_above_the_minimum_false_fraction(low_score_count, rejected_count):
    tags, logits = torch.zeros(400, 1, dtype=torch.int8), torch.linspace(5, -5, 400)[:, None]
    tags[: 200 - low_score_count], tags[-low_score_count:] = PRESENT, PRESENT
    logits[:200] += 50
    shifted_logits = (logits + compute_class_logit_offsets(logits, tags))[tags == PRESENT]
    assert (shifted_logits < 0).sum() == rejected_count


@pytest.mark.parametrize(("tag_count", "accepted_count"), [(9, 9), (11, 6)])
def test_unlearned_class_keeps_half_of_its_tags_or_all_if_it_is_rare(tag_count, accepted_count):
    tags = torch.zeros(100, 4, dtype=torch.int8)
    tags[:50, 0], tags[:tag_count, 1], tags[:, 2] = PRESENT, PRESENT, PRESENT
    logits = (
        torch.rand(100, 4, generator=torch.Generator().manual_seed(0))
        + tags * torch.tensor([9, -2, 9, 0])
        - 5
    )
    accepted = (logits + compute_class_logit_offsets(logits, tags) > 0) & (tags == PRESENT)
    assert accepted.sum(0).tolist() == [50, accepted_count, 100, 0]


@pytest.mark.parametrize(("rejected_count", "expected_count"), [(0, 0), (1, 1), (2, 1), (3, 3), (4, 3)])
def test_offset_is_non_negative_and_bounds_the_rejected_count(rejected_count, expected_count):
    logits = torch.tensor([-2.0, 5, -9, 1, -2])
    assert ((logits + compute_logit_offset(logits, rejected_count)).sigmoid() < 0.5).sum() == expected_count
