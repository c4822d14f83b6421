import math

import pytest
import torch
from torchvision.ops import batched_nms

from micl.ops.nms import ITERATION_COUNT, PRE_NMS_TOP_K, ClusterNMS


@pytest.mark.parametrize(("box_count", "class_count"), [(1, 1), (60, 3), (100, 5)])
def test_each_image_matches_torchvision_on_the_top_candidates(box_count, class_count):
    generator = torch.Generator().manual_seed(box_count)
    boxes = (20 * torch.rand(3, box_count, 2, 2, generator=generator)).sort(2).values.flatten(2)
    scores = torch.rand(3, box_count, class_count, generator=generator)
    outputs = ClusterNMS(0.45, PRE_NMS_TOP_K)(boxes, scores)
    for index in range(3):
        top = scores[index].flatten().argsort(descending=True)[:PRE_NMS_TOP_K]
        candidates = boxes[index, top // class_count], scores[index].flatten()[top], top % class_count
        keep = batched_nms(*candidates, 0.45)
        is_detection = outputs[1][index] > 0
        for actual, expected in zip(outputs, candidates, strict=True):
            assert torch.equal(actual[index, is_detection], expected[keep])


def test_suppressed_box_does_not_suppress_others():
    left = torch.arange(ITERATION_COUNT + 1.0)
    chain = torch.stack([left, torch.zeros_like(left), left + 4, torch.ones_like(left)], 1)
    boxes, scores, _ = ClusterNMS(0.5, 10)(chain[None], (1 - left / 10).view(1, -1, 1))
    assert torch.equal(boxes[scores > 0], chain[::2])


def test_limit_keeps_the_highest_scores():
    boxes = torch.tensor([[[0.0, 0, 1, 1], [2, 0, 3, 1], [4, 0, 5, 1]]])
    kept_boxes, scores, _ = ClusterNMS(0.5, 2)(boxes, torch.tensor([[[0.25], [0.75], [0.5]]]))
    assert torch.equal(kept_boxes, boxes[:, 1:]) and scores.tolist() == [[0.75, 0.5]]


def test_soft_nms_decays_scores_within_a_class_only():
    # The IoU is 1/3 between adjacent boxes, and 0 between the first and the third.
    boxes = torch.tensor([[[0.0, 0, 2, 1], [1, 0, 3, 1], [2, 0, 4, 1]]])
    scores = torch.tensor([[[0.9, 0], [0.8, 0.1], [0.7, 0]]])
    _, decayed, labels = ClusterNMS(0.5, 4, decay=9)(boxes, scores)
    assert decayed[0].tolist() == pytest.approx([0.9, 0.7 * math.exp(-math.exp(-1)), 0.8 * math.exp(-1), 0.1])
    assert labels.tolist() == [[0, 0, 0, 1]]
