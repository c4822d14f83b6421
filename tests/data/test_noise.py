import pytest
import torch

from micl.data.noise import add_false_tags
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN, TaggedPhotos


@pytest.fixture
def data():
    samples = torch.rand(1000, 3, generator=torch.Generator().manual_seed(0))
    tags = (samples < torch.tensor([0.05, 0.1, 0.3])).to(torch.int8).masked_fill(samples > 0.9, UNKNOWN)
    return TaggedPhotos([None] * 1000, ("a", "b", "c"), tags)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.3, 0.5])
def test_false_tag_fraction_holds_per_class(data, fraction):
    noisy = add_false_tags(data, fraction, seed=0).tags
    changed = noisy != data.tags
    assert (data.tags[changed] == ABSENT).all() and (noisy[changed] == PRESENT).all()
    assert changed.sum() / (noisy == PRESENT).sum() == pytest.approx(fraction, abs=0.001)
    assert (changed.sum(0) / (noisy == PRESENT).sum(0)).tolist() == pytest.approx([fraction] * 3, abs=0.02)


def test_seed_determines_the_false_tags(data):
    first, repeated, other = (add_false_tags(data, 0.2, seed).tags for seed in (1, 1, 2))
    assert first.equal(repeated) and not first.equal(other)


@pytest.mark.parametrize(
    ("fraction", "message"), [(0.8, "without 'c'"), (1, "at least 0"), (-0.1, "at least 0")]
)
def test_infeasible_fraction_is_refused(data, fraction, message):
    with pytest.raises(InputError, match=message):
        add_false_tags(data, fraction, seed=0)
