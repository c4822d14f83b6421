from dataclasses import replace

import pytest
import torch

from micl.report.examples import MAX_EXAMPLES, select_evaluation_examples, select_training_examples
from micl.structures import ABSENT, Detections
from tests.report.records import make_dataset, make_localizations, make_record


def make_detection(right, score=1.0):
    """Its IoU with the ground-truth box is (right - 20) / 40."""
    return Detections(torch.tensor([[20.0, 10, right, 40]]), torch.tensor([score]), torch.tensor([0]))


def group_image_indices(examples):
    return {
        name: [example.image_index for example in examples if example.group == name]
        for name in {other.group for other in examples}
    }


@pytest.mark.parametrize(
    ("has_boxes", "rounds", "best", "worst"),
    [(True, 1, [3, 1], [2, 4]), (False, 1, [2, 4], [3, 1]), (False, 0, [5, 4], [0, 1])],
)
def test_final_boxes_are_ranked_by_ground_truth_or_else_the_mask_or_else_the_score(
    tmp_path, has_boxes, rounds, best, worst
):
    record = make_record(*make_dataset(tmp_path, ["cat"], 6), rounds, has_boxes)
    masks = make_localizations(record.training, [make_detection(25)] * 6)
    record = replace(
        record,
        pseudo_labels=[
            make_detection(right, index / 10) for index, right in enumerate([40, 55, 25, 60, 30, 45])
        ],
        rounds=[replace(round_, segmenter=masks) for round_ in record.rounds],
    )
    groups = group_image_indices(select_training_examples(record))
    assert (groups["best"], groups["worst"]) == (best, worst)
    assert sorted(groups["typical"] + best + worst) == list(range(6))


def test_evaluation_examples_are_grouped_by_ground_truth_or_else_by_tags(tmp_path):
    record = make_record(*make_dataset(tmp_path, ["cat"], 5))
    detections = [
        make_detection(60, 0.6),
        make_detection(60, 0.9),
        make_detection(25, 0.8),
        make_detection(60, 0.4),
        Detections.join([]),
    ]
    record = replace(record, detections=detections, thresholds=[0.5])
    assert group_image_indices(select_evaluation_examples(record)) == {
        "true_positive": [1, 0],
        "false_positive": [2],
        "false_negative": [4, 3],
    }
    record.evaluation.tags[[0, 4]] = ABSENT
    by_tags = select_evaluation_examples(replace(record, evaluation_ground_truth=None))
    assert group_image_indices(by_tags) == {
        "true_positive": [1, 2],
        "false_positive": [0],
        "false_negative": [3],
    }


def test_two_hundred_classes_each_get_an_example_and_fill_every_group(tmp_path):
    examples = select_training_examples(
        make_record(*make_dataset(tmp_path, list(map(str, range(200))), 600), rounds=0)
    )
    assert len(examples) == MAX_EXAMPLES
    assert {example.label for example in examples} == set(range(200))
    assert {example.group for example in examples} == {"best", "typical", "worst"}


def test_images_without_ground_truth_are_not_shown_as_errors(tmp_path):
    data, ground_truth = make_dataset(tmp_path, ["cat"], 6)
    partial = [None, None, *ground_truth[2:]]
    record = replace(
        make_record(data, ground_truth), training_ground_truth=partial, evaluation_ground_truth=partial
    )
    for examples in select_training_examples(record), select_evaluation_examples(record):
        assert {example.image_index for example in examples} == {2, 3, 4, 5}
