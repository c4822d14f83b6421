import random
from fractions import Fraction

import pytest
import torch

from micl.evaluation.voc import compute_voc_curves
from micl.structures import Detections
from micl.truth import Truth

BOX, DISTANT = [0, 0, 10, 10], [50, 50, 60, 60]


def to_tensors(rows, dtype):
    return (
        torch.tensor([row[0] for row in rows], dtype=torch.float32).view(-1, 4),
        torch.tensor([row[1] for row in rows], dtype=torch.int64),
        torch.tensor([row[2] for row in rows], dtype=dtype),
    )


def compute_curves(detections, objects, class_count=1):
    """Each image is a list of (box, class, score) and of (box, class, difficult)."""
    columns = [to_tensors(rows, torch.float32) for rows in detections]
    predictions = [Detections(boxes, scores, labels) for boxes, labels, scores in columns]
    return compute_voc_curves(
        predictions, [Truth(*to_tensors(rows, torch.bool)) for rows in objects], class_count
    )


def get_pixels(box):
    return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}


def compute_reference_ap(detections, objects, label):
    """The devkit's procedure, in exact fractions, with overlap counted pixel by pixel."""
    object_count = sum(
        class_index == label and not difficult for rows in objects for _, class_index, difficult in rows
    )
    ranked = [
        (score, image_index, box)
        for image_index, rows in enumerate(detections)
        for box, class_index, score in rows
        if class_index == label
    ]
    matched, points, false_positive_count = set(), [], 0
    for _, image_index, box in sorted(ranked, key=lambda row: -row[0]):
        best_iou, match, ignored = 0, None, False
        for index, (object_box, class_index, difficult) in enumerate(objects[image_index]):
            overlap = Fraction(
                len(get_pixels(box) & get_pixels(object_box)), len(get_pixels(box) | get_pixels(object_box))
            )
            if class_index == label and overlap > best_iou:
                best_iou, match, ignored = overlap, (image_index, index), difficult
        if best_iou >= Fraction(1, 2) and ignored:
            continue
        if best_iou >= Fraction(1, 2) and match not in matched:
            matched.add(match)
        else:
            false_positive_count += 1
        points.append(
            (
                Fraction(len(matched), object_count),
                Fraction(len(matched), len(matched) + false_positive_count),
            )
        )

    def interpolate_precision(recall):
        return max((precision for reached, precision in points if reached >= recall), default=0)

    eleven_point_ap = sum(interpolate_precision(Fraction(k, 10)) for k in range(11)) / 11
    return float(eleven_point_ap), float(
        sum(interpolate_precision(Fraction(k + 1, object_count)) for k in range(object_count)) / object_count
    )


@pytest.mark.parametrize("seed", range(20))
def test_ap_equals_the_reference_with_ties_and_difficult_objects(seed):
    rng = random.Random(seed)

    def sample_rows(max_count, values):
        corners = [(rng.randrange(2), rng.randrange(2)) for _ in range(rng.randrange(max_count))]
        boxes = [[x, y, x + rng.randint(2, 4), y + rng.randint(2, 4)] for x, y in corners]
        return [(box, rng.randrange(3), rng.choice(values)) for box in boxes]

    detections = [sample_rows(12, [-1.5, -0.25, -0.0, 0.0, 0.25, 0.5, 3.0]) for _ in range(25)]
    objects = [sample_rows(7, [False, False, True]) for _ in range(25)]
    for label, curve in enumerate(compute_curves(detections, objects, 3)):
        assert (curve.eleven_point, curve.area) == pytest.approx(
            compute_reference_ap(detections, objects, label), abs=1e-12
        )


def test_difficult_match_is_neither_true_nor_false_positive():
    detections = [(DISTANT, 0, 0.9), (DISTANT, 0, 0.8), (BOX, 0, 0.7)]
    assert compute_curves([detections], [[(BOX, 0, False), (DISTANT, 0, True)]])[0].area == 1


def test_second_match_is_a_false_positive_even_near_an_unmatched_object():
    objects = [(BOX, 0, False), ([0, 0, 10, 12], 0, False)]
    assert compute_curves([[(BOX, 0, 0.9), (BOX, 0, 0.8)]], [objects])[0].area == 0.5


def test_recall_of_exactly_three_tenths_reaches_its_grid_point():
    detections = [[(BOX, 0, 1.0)]] * 3 + [[]] * 7
    assert compute_curves(detections, [[(BOX, 0, False)]] * 10)[0].eleven_point == pytest.approx(4 / 11)


def test_lists_of_different_lengths_are_rejected():
    with pytest.raises(ValueError, match="1 images, but ground_truth has 2"):
        compute_curves([[]], [[], []])
