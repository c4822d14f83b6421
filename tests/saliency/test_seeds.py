import pytest
import torch

from micl.errors import InputError
from micl.saliency.seeds import SeedRule

RULE = SeedRule(0.2, 0.9, 0.1)
NO_BACKGROUND = torch.zeros(1, 4, dtype=torch.bool)


def test_foreground_threshold_is_relative_to_the_maximum_and_overrides_background():
    background = torch.tensor([[True, False, False, True]])
    labels = RULE(torch.tensor([[[10, 2.1, 1.9, 0]]]), torch.tensor([6]), background)
    assert labels.tolist() == [[7, 7, -1, 0]] and labels.dtype == torch.int16


def test_class_with_fewer_seeds_takes_precedence():
    saliency = torch.tensor([[[9.0, 9, 9, 0]], [[0, 0, 1, 1]]])
    assert RULE(saliency, torch.tensor([0, 3]), NO_BACKGROUND).tolist() == [[1, 1, 4, 4]]


@pytest.mark.parametrize("saliency", [torch.zeros(1, 1, 4), -torch.ones(1, 1, 4), torch.zeros(0, 1, 4)])
def test_nonpositive_saliency_yields_no_seeds(saliency):
    assert RULE(saliency, torch.arange(len(saliency)), NO_BACKGROUND).tolist() == [[-1] * 4]


@pytest.mark.parametrize(("lowest", "highest", "count"), [(0.8, 1, 50), (0, 0.92, 10), (0, 0.5, 10)])
def test_background_threshold_is_lowered_only_to_reach_the_minimum_fraction(lowest, highest, count):
    seeds = RULE.background(torch.linspace(lowest, highest, 100).view(10, 10))
    assert seeds.flatten().tolist() == [False] * (100 - count) + [True] * count


def test_threshold_in_percent_is_rejected():
    with pytest.raises(InputError, match="object_threshold=20"):
        SeedRule(20, 0.9, 0.1)


def compute_seeds(device):
    maps = torch.randn(4, 9, 9, generator=torch.Generator().manual_seed(0)).to(device)
    return RULE(maps[1:], torch.tensor([0, 2, 5]), RULE.background(maps[0]))


def test_seed_rule_runs_on_the_meta_device():
    assert compute_seeds("meta").shape == (9, 9)


@pytest.mark.cuda
def test_cuda_matches_cpu():
    assert torch.equal(compute_seeds("cuda").cpu(), compute_seeds("cpu"))
