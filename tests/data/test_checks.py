import pytest
import torch

from micl.data.checks import check_learnable
from micl.errors import InputError
from micl.structures import TaggedPhotos


def make_dataset(*groups):
    """Each group is an image count and the tags of those images."""
    tags = torch.tensor([row for count, row in groups for _ in range(count)], dtype=torch.int8)
    return TaggedPhotos([None] * len(tags), tuple(f"c{n}" for n in range(tags.shape[1])), tags)


def test_sufficient_tags_give_no_warning():
    assert check_learnable(make_dataset((20, [1, 0]), (20, [0, 1]), (20, [1, 1]))) == []
    assert check_learnable(make_dataset((20, [1]), (20, [0]))) == []


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([(20, [1])], "Every training image is tagged with 'c0'.*Add negative images"),
        ([(20, [1]), (20, [-1])], "Every training image"),
        ([(20, [1, 1])], "'c0', 'c1'"),
        ([(20, [0, 0])], "None of the 20"),
        ([(1, [1] * 1001), (1, [0] * 1001)], "1,001 classes, which exceeds the limit"),
    ],
)
def test_unlearnable_tags_are_refused(groups, message):
    with pytest.raises(InputError, match=message):
        check_learnable(make_dataset(*groups))


@pytest.mark.parametrize(
    ("groups", "warning"),
    [
        ([(20, [1, 1]), (20, [0, 1])], "Every training image is tagged with 'c1',"),
        ([(20, [1, 0]), (20, [0, 0])], "No training image is tagged with 'c1',"),
        ([(20, [1, 0]), (3, [0, 1]), (20, [0, 0])], "are tagged with 'c1' (3)."),
        ([(20, [1]), (2, [0])], "are without 'c0' (2)."),
        ([(40, [1, 1]), (1, [1, 0]), (20, [0, 0])], "co-occur: 'c0' with 'c1'."),
    ],
)
def test_each_weakness_gets_one_warning_that_names_the_class(groups, warning):
    (actual,) = check_learnable(make_dataset(*groups))
    assert warning in actual


def test_hundreds_of_rare_classes_give_one_short_warning():
    (actual,) = check_learnable(
        make_dataset(*((1, row) for row in torch.eye(300, dtype=torch.int8).tolist()))
    )
    assert "and 292 more" in actual and len(actual) < 250
