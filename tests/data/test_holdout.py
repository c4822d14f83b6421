import shutil
from collections import Counter

import pytest

from micl.data.classes import build_tagged_images
from micl.data.holdout import split_holdout
from micl.data.listing import read_listed_images
from tests.data.image_files import format_tags, write_images

NAMES = [
    f"{class_name}/{n}.png"
    for class_name, count in (("cat", 40), ("dog", 20), ("owl", 3), ("none", 10))
    for n in range(count)
]


def make_dataset(directory, names):
    return build_tagged_images(
        read_listed_images(directory, names),
        [{name.split("/")[0]: 1} for name in names],
        ("cat", "dog", "owl"),
    )


@pytest.fixture
def directory(tmp_path):
    # The files have equal sizes, so duplicates are detectable only by content.
    return write_images(tmp_path, NAMES, size=(4, 4))


def test_fraction_is_held_out_per_class_and_rounded_down(directory):
    training, held_out = map(format_tags, split_holdout(make_dataset(directory, NAMES), 0.1))
    assert Counter(held_out.values()) == {"cat": 4, "dog": 2, "": 1}
    assert sorted([*training, *held_out]) == sorted(NAMES)


def test_split_is_independent_of_image_order(directory):
    forward, backward = (
        split_holdout(make_dataset(directory, names), 0.2)[1] for names in (NAMES, NAMES[::-1])
    )
    assert format_tags(forward) == format_tags(backward)


def test_duplicate_of_a_training_image_is_never_held_out(directory):
    for name in NAMES:
        shutil.copy(directory / name, directory / f"{name}.copy.png")
    held_out = format_tags(
        split_holdout(make_dataset(directory, NAMES + [f"{name}.copy.png" for name in NAMES]), 0.5)[1]
    )
    assert set(Counter(name.removesuffix(".copy.png") for name in held_out).values()) == {2}


def test_no_or_all_images_may_be_held_out(directory):
    assert split_holdout(make_dataset(directory, NAMES), 0)[1] is None
    assert list(map(len, split_holdout(make_dataset(directory, NAMES), 1))) == [0, len(NAMES)]
