from math import log

import pytest
import torch

from micl.losses.bags import CrossEntropy
from micl.structures import ABSENT, BACKGROUND, PRESENT, UNKNOWN, UNLABELED
from micl.training.objectives import compute_msc_loss, compute_tag_loss, mask_unseeded_tags

TAGS = torch.tensor([[PRESENT, ABSENT, UNKNOWN]], dtype=torch.int8)


def test_tag_loss_sums_over_the_known_tags():
    total, image_count = compute_tag_loss(torch.tensor([[0.8, 0.4, 0.9]]).logit(), TAGS)["tags"]
    assert (total.item(), image_count) == (pytest.approx(-log(0.8) - log(0.6)), 1)


def test_msc_loss_is_equation_1_over_the_known_tags():
    probabilities, saliency = torch.tensor([[[0.8, 0.4]] * 3]), torch.tensor([[[0.75, 0.25]] * 3])
    loss = compute_msc_loss(CrossEntropy(), probabilities.logit(), saliency.log(), TAGS, None)
    assert loss.item() == pytest.approx(-log(0.7) - log(0.3))


def test_only_present_tags_without_seeds_become_unknown():
    tags = torch.tensor([[PRESENT, PRESENT, ABSENT], [PRESENT, ABSENT, UNKNOWN]], dtype=torch.int8)
    seeds = torch.tensor([[[2, BACKGROUND]], [[UNLABELED, 1]]], dtype=torch.int16)
    assert mask_unseeded_tags(tags, seeds).tolist() == [
        [UNKNOWN, PRESENT, ABSENT],
        [PRESENT, ABSENT, UNKNOWN],
    ]
