import json
from pathlib import Path

import pytest
import torch

from micl.evaluation.localization import ERROR_TYPES
from micl.evaluation.metrics import compute_display_thresholds, score_detections, score_tags, score_training
from micl.structures import Detections, Localization, Photo, Round, TaggedPhotos
from micl.truth import Truth

CLASSES = ("cat", "dog")
BOX, ADJACENT, DISTANT = [0, 0, 10, 10], [12, 0, 22, 10], [50, 50, 60, 60]


def make_detections(*boxes, labels=None, scores=None):
    return Detections(
        torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
        torch.tensor(scores or [1.0] * len(boxes)),
        torch.tensor(labels or [0] * len(boxes), dtype=torch.int64),
    )


def make_truth(*boxes, labels=None, difficult=None):
    detections = make_detections(*boxes, labels=labels)
    return Truth(
        detections.boxes, detections.labels, torch.tensor(difficult or [0] * len(boxes), dtype=torch.bool)
    )


def make_dataset(*rows):
    images = [Photo(Path(f"{index}.jpg"), f"{index}.jpg", 100, 100, index) for index in range(len(rows))]
    return TaggedPhotos(images, CLASSES, torch.tensor(rows, dtype=torch.int8))


def make_round(detector, segmenter, selected):
    def make_localizations(all_detections):
        return [
            Localization(detections, torch.zeros(1, 1), torch.zeros(1, 1, 1)) for detections in all_detections
        ]

    return Round(make_localizations(detector), make_localizations(segmenter), selected)


def make_scored_detections(*scores):
    return [
        make_detections() if score is None else make_detections(BOX, BOX, scores=[score / 2, score])
        for score in scores
    ]


def test_map_uses_the_requested_form_and_skips_a_class_without_objects():
    arguments = [make_detections(BOX, DISTANT, labels=[0, 1])], [make_truth(BOX, ADJACENT)], CLASSES
    assert score_detections(*arguments, eleven_point=False, coco=False) == {
        "map": 50,
        "map_11_point": pytest.approx(600 / 11),
        "map_area": 50,
        "ap": {"cat": 50, "dog": None},
    }
    assert score_detections(*arguments, eleven_point=True)["map"] == pytest.approx(600 / 11)


def test_coco_ap_prints_nothing_counts_the_first_object_and_ignores_difficult_ones(capsys):
    detections = [make_detections(DISTANT, [0, 0, 10, 7.2], scores=[0.9, 0.8])]
    coco = score_detections(
        detections, [make_truth(BOX, DISTANT, ADJACENT, difficult=[0, 1, 1])], CLASSES, True
    )["coco"]
    assert [coco["ap"], coco["ap50"], coco["ap75"]] == pytest.approx([50, 100, 0])
    assert coco["ap_large"] is None
    assert capsys.readouterr().out == ""


def test_no_detections_score_zero():
    metrics = score_detections([make_detections()], [make_truth(BOX)], CLASSES, True)
    assert metrics["map"] == metrics["map_area"] == metrics["coco"]["ap"] == 0


def test_box_metrics_are_null_without_ground_truth_but_agreement_is_not():
    boxes = [make_detections(BOX), make_detections(BOX)]
    rounds = [
        make_round(
            boxes, [make_detections(BOX), make_detections(DISTANT)], [make_detections(BOX), make_detections()]
        )
    ]
    metrics = score_detections(boxes, None, CLASSES, True)
    metrics |= score_training(boxes, rounds, make_dataset([1, 0], [1, 0]), None)
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert [metrics[key] for key in ("map", "coco", "corloc", "corloc_with_difficult", "errors")] == [
        None
    ] * 5
    (round_metrics,) = metrics["rounds"]
    assert (round_metrics["selected"], round_metrics["agreement"], round_metrics["corloc_detector"]) == (
        0.5,
        50,
        None,
    )
    assert round_metrics["selected_per_class"] == {"cat": 0.5, "dog": None}


def test_corloc_takes_the_top_box_and_averages_over_classes():
    boxes = [
        make_detections(DISTANT, BOX, scores=[0.1, 0.9]),
        make_detections(DISTANT, BOX),
        make_detections(),
        make_detections(BOX, labels=[1]),
    ]
    ground_truth = [make_truth(BOX)] * 3 + [make_truth(BOX, labels=[1])]
    metrics = score_training(boxes, [], make_dataset([1, 0], [1, 0], [1, 0], [0, 1]), ground_truth)
    assert metrics["corloc_per_class"] == pytest.approx({"cat": 100 / 3, "dog": 100})
    assert metrics["corloc"] == metrics["errors"]["correct"] == pytest.approx(200 / 3)


def test_difficult_objects_count_in_one_convention_only():
    ground_truth = [
        make_truth(BOX),
        make_truth(BOX, DISTANT, difficult=[0, 1]),
        make_truth(BOX, difficult=[1]),
    ]
    metrics = score_training(
        [make_detections(BOX), make_detections(DISTANT), make_detections()],
        [],
        make_dataset([1, 0], [1, 0], [-1, 0]),
        ground_truth,
    )
    assert (metrics["corloc"], metrics["corloc_with_difficult"]) == pytest.approx((50, 200 / 3))


def test_corloc_selected_covers_the_selected_pairs_only():
    detections = [make_detections(BOX), make_detections(), make_detections(), make_detections()]
    rounds = [make_round([make_detections(BOX)] * 3 + [make_detections(DISTANT)], detections, detections)]
    (round_metrics,) = score_training(detections, rounds, make_dataset(*[[1, 0]] * 4), [make_truth(BOX)] * 4)[
        "rounds"
    ]
    keys = "selected", "corloc_detector", "corloc_segmenter", "corloc_selected"
    assert [round_metrics[key] for key in keys] == [0.25, 75, 25, 100]


@pytest.mark.parametrize(
    ("boxes", "error_type", "figure_6_type"),
    [
        ([[0, 0, 10, 20]], "correct", None),
        ([[0, 0, 22, 10]], "merged", "too_large"),
        ([[0, 0, 10, 21]], "too_large", "too_large"),
        ([[2, 2, 6, 6]], "part", "too_small"),
        ([DISTANT], "wrong_class", "other"),
        ([[5, 5, 15, 15]], "other", "other"),
        ([[5, 5, 5, 5]], "other", "other"),
        ([], "no_box", None),
    ],
)
def test_each_error_type_is_distinguished(boxes, error_type, figure_6_type):
    ground_truth = [make_truth(DISTANT, BOX, ADJACENT, labels=[1, 0, 0])]
    errors = score_training([make_detections(*boxes)], [], make_dataset([1, 0]), ground_truth)["errors"]
    assert {name: errors[name] for name in ERROR_TYPES if errors[name]} == {error_type: 100}
    assert (
        next((name for name, percentage in errors["mislocalized"].items() if percentage), None)
        == figure_6_type
    )


def test_instance_is_missed_if_no_box_of_its_class_matches_it():
    boxes = [make_detections(BOX, ADJACENT, DISTANT, labels=[0, 0, 1], scores=[0.9, 0.1, 0.9])]
    ground_truth = [make_truth(BOX, ADJACENT, DISTANT, [80, 80, 90, 90], difficult=[0, 0, 0, 1])]
    assert score_training(boxes, [], make_dataset([1, 0]), ground_truth)["errors"][
        "missed_instances"
    ] == pytest.approx(100 / 3)


def test_tag_scores_exclude_unknown_tags_and_never_retrieve_an_image_without_a_box():
    images = make_dataset([1, 0], [0, 0], [1, 0], [1, 0], [-1, 0])
    metrics = score_tags(make_scored_detections(0.9, 0.8, 0.7, None, 1.0), images, [0.75, 0.5])
    assert metrics["ap"] == {"cat": pytest.approx(100 * (1 + 2 / 3) / 3), "dog": None}
    assert metrics["accuracy_per_class"] == {"cat": 25, "dog": 100}
    assert metrics["accuracy_without_boxes"] == (25 + 100) / 2
    assert metrics["precision_per_class"]["cat"] == 50
    assert metrics["recall_per_class"]["cat"] == pytest.approx(100 / 3)


def test_tag_ap_of_equal_scores_does_not_depend_on_the_order_of_the_images():
    for images in make_dataset([1, 0], [0, 0]), make_dataset([0, 0], [1, 0]):
        assert score_tags(make_scored_detections(0.5, 0.5), images)["map"] == 50


def test_threshold_lies_midway_between_separable_scores():
    thresholds = compute_display_thresholds(
        make_scored_detections(0.9, 0.8, 0.4, None), make_dataset([1, 0], [1, 0], [0, 1], [0, 0])
    )
    assert thresholds == pytest.approx([0.6, 0.5])


def test_one_low_scoring_positive_does_not_lower_the_threshold():
    images = make_dataset([1, 0], [1, 0], [1, 0], [0, 0])
    assert compute_display_thresholds(make_scored_detections(0.9, 0.8, 0.02, 0.01), images)[
        0
    ] == pytest.approx(0.65 * 0.8)


def test_images_without_ground_truth_are_excluded_and_counted():
    detections = [make_detections(DISTANT), make_detections(BOX), make_detections(DISTANT, scores=[0.5])]
    ground_truth, data = [None, make_truth(BOX), make_truth(BOX)], make_dataset(*[[1, 0]] * 3)
    counts = {"scored": 2, "total": 3}
    expected = score_detections(detections[1:], ground_truth[1:], CLASSES, False)
    assert score_detections(detections, ground_truth, CLASSES, False) == expected | {"map_images": counts}
    assert expected["map"] == 50
    metrics = score_training(detections, [], data, ground_truth)
    assert (metrics["corloc"], metrics["corloc_images"]) == (50, counts)
