import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from micl.losses.fast_rcnn import RoISampler, fast_rcnn_loss
from micl.ops.box_coder import decode_boxes
from micl.structures import Detections

SAMPLER = RoISampler(rois=64, foreground_fraction=0.25, foreground_iou=0.5, background_iou=0.1)


def make_boxes(count):
    corners = torch.rand(count, 2) * 40
    return torch.cat([corners, corners + 20 + torch.rand(count, 2) * 40], 1)


@pytest.mark.parametrize("seed", range(5))
def test_sample_is_a_quarter_foreground_and_otherwise_overlapping_background(seed):
    torch.manual_seed(seed)
    targets = Detections(make_boxes(2), torch.ones(2), torch.tensor([3, 0]))
    rois, labels, offsets = SAMPLER(make_boxes(2000), targets, np.random.default_rng(seed))
    best_iou, best_target = box_iou(rois, targets.boxes).max(1)
    is_foreground = labels > 0
    assert (len(rois.unique(dim=0)), is_foreground.sum()) == (64, 16)
    assert torch.equal(is_foreground, best_iou >= 0.5) and best_iou.min() >= 0.1
    assert torch.equal(labels[is_foreground] - 1, targets.labels[best_target[is_foreground]])
    torch.testing.assert_close(
        decode_boxes(rois[is_foreground], offsets[is_foreground]), targets.boxes[best_target[is_foreground]]
    )


def test_target_without_overlapping_proposals_is_sampled_as_foreground():
    targets = Detections(torch.tensor([[200.0, 200, 220, 230]]), torch.ones(1), torch.tensor([1]))
    sample = SAMPLER(make_boxes(10), targets, np.random.default_rng(0))
    assert torch.equal(sample.rois, targets.boxes) and sample.labels.tolist() == [2]


def test_loss_equals_a_worked_example():
    logits = torch.tensor([[1.0, 1, 2], [6, 1, 1]]).log()
    offsets = torch.tensor([[[9.0, 9, 9, 9], [0.5, -3, 0, 1]], [[9, 9, 9, 9], [9, 9, 9, 9]]])
    terms = fast_rcnn_loss(logits, offsets, torch.tensor([2, 0]), torch.zeros(2, 4), torch.zeros(2, 2).bool())
    assert terms["class"].tolist() == pytest.approx([-math.log(2 / 4), -math.log(6 / 8)])
    assert terms["box"].tolist() == pytest.approx([0.125 + 2.5 + 0.5, 0])


def test_ignored_class_is_not_trained_as_background():
    logits = torch.zeros(1, 3, requires_grad=True)
    ignored = torch.tensor([[False, True]])
    fast_rcnn_loss(logits, torch.zeros(1, 2, 4), torch.tensor([0]), torch.zeros(1, 4), ignored)[
        "class"
    ].backward()
    assert logits.grad.tolist() == [[-0.5, 0.5, 0]]
