import math
from dataclasses import replace

import pytest
import torch
from torchvision.ops import batched_nms

from micl.losses.bags import CrossEntropy
from micl.models.dense_head import BoxVoting, DenseHeadConfig, DenseOutput, MLPHead
from micl.models.msc import MSCHead
from micl.ops.boxes import iou
from micl.ops.nms import ClusterNMS

SIDE = 13
BOX_VOTING = BoxVoting(
    candidates=49,
    steps=3,
    overlap=0.45,
    precision_power=3,
    support_power=0.3,
    size_power=0.05,
    doubt_power=0.3,
)
BOXES, LABELS = torch.tensor([[1.0, 2, 5, 11], [5, 2, 9, 11], [10, 10, 13, 13]]), [0, 0, 1]


@pytest.fixture
def head():
    return MLPHead(DenseHeadConfig(4, 0), 4, SIDE, 2)


def build_output(head, noise):
    """Each patch in one of BOXES predicts it. Half of the edges are off by `noise`, with a high scale."""
    centers, generator = head.centers, torch.Generator().manual_seed(0)
    logits, log_ltrb = torch.full((SIDE**2, 2), -9.0), torch.ones(SIDE**2, 4)
    for box, label in zip(BOXES, LABELS, strict=True):
        distances = torch.cat([centers - box[:2], box[2:] - centers], 1)
        inside = (distances > 0).all(1)
        logits[inside, label], log_ltrb[inside] = 5, distances[inside].log1p()
    is_noisy = 1.0 * (torch.rand(SIDE**2, 4, generator=generator) < 0.5)
    return DenseOutput(None, logits[None], (log_ltrb + noise * is_noisy)[None], 2 * is_noisy[None] - 2)


@pytest.mark.parametrize("noise", [0, 0.15])
def test_box_voting_separates_adjacent_objects_and_follows_the_precise_votes(head, noise):
    boxes, scores, labels = ClusterNMS(0.45, 10)(*BOX_VOTING(head, build_output(head, noise)))
    assert (scores[0, :3] > 0.6).all() and (scores[0, 3:] < 0.1).all()
    overlaps, matches = iou(BOXES[:, None], boxes[0, :3]).max(1)
    assert (overlaps > 0.99).all() and labels[0, matches].tolist() == LABELS


def test_a_masked_class_scores_zero(head):
    output = build_output(head, 0)
    _, scores = BOX_VOTING(head, output, torch.tensor([[False, True]]))
    assert scores[..., 0].max() == 0
    torch.testing.assert_close(
        scores[..., 1].max(), BOX_VOTING(head, output)[1][..., 1].max(), atol=1e-4, rtol=0
    )


def test_a_score_is_the_probability_times_support_and_size_over_uncertainty(head):
    output = build_output(head, 0)
    logits = output.logits.clone()
    logits[0, head.centers[:, 1] < 5] = -30  # A third of the first box, which is 4 x 9, does not vote.
    boxes, scores = BOX_VOTING(head, replace(output, logits=logits, log_scale=torch.zeros(1, SIDE**2, 4)))
    probability, uncertainty = 1 / (1 + math.exp(-5)), 2 / 4 + 2 / 9
    quality = (probability * 2 / 3) ** 0.3 * (36 / SIDE**2) ** 0.05 / uncertainty**0.3
    score = scores[0, iou(BOXES[0], boxes[0]) > 0.99, 0].max()
    assert score.item() == pytest.approx(math.tanh(probability * quality), abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_any_output_gives_finite_boxes_and_scores_between_0_and_1(head, seed):
    torch.manual_seed(seed)
    logits, log_ltrb, log_scale = (3**seed * torch.randn(2, SIDE**2, width) for width in (2, 4, 4))
    log_ltrb = log_ltrb.clamp(-5, math.log(2 * SIDE))
    boxes, scores = BOX_VOTING(
        head, DenseOutput(None, logits, log_ltrb, log_scale.clamp(-6, 6) + log_ltrb - 1)
    )
    assert boxes.isfinite().all() and ((scores >= 0) & (scores <= 1)).all()


def test_soft_nms_decays_a_box_by_the_remaining_weight_of_higher_scoring_boxes_of_its_class():
    boxes = torch.tensor([[[0.0, 0, 6, 1], [2, 0, 8, 1], [4, 0, 10, 1], [0, 0, 6, 1.1]]])
    scores = torch.tensor([[[0.9, 0], [0.8, 0], [0.7, 0], [0.6, 0.5]]])
    _, decayed, labels = ClusterNMS(0.75, 5, decay=2)(boxes, scores)
    second = math.exp(-2 * 0.5**2)
    third = math.exp(-2 * (0.2**2 + second * 0.5**2))
    assert decayed[0].tolist() == pytest.approx([0.9, 0.5, 0.8 * second, 0.7 * third, 0])
    assert labels[0, :4].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("seed", range(5))
def test_cluster_nms_equals_torchvision_batched_nms(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes = (20 * torch.rand(60, 2, 2, generator=generator)).sort(1).values.flatten(1)
    scores = torch.rand(60, 3, generator=generator)
    kept_boxes, kept_scores, kept_labels = ClusterNMS(0.45, 200)(boxes[None], scores[None])
    all_boxes, all_labels = boxes.repeat_interleave(3, 0), torch.arange(3).repeat(60)
    expected = batched_nms(all_boxes, scores.flatten(), all_labels, 0.45)
    assert torch.equal(kept_boxes[kept_scores > 0], all_boxes[expected])
    assert torch.equal(kept_labels[kept_scores > 0], all_labels[expected])


def test_msc_saliency_sums_to_one_and_weights_the_proposal_scores():
    torch.manual_seed(0)
    logits, log_saliency = MSCHead(6, 3)(torch.randn(2, 9, 6))
    torch.testing.assert_close(log_saliency.exp().sum(-1), torch.ones(2, 3))
    probabilities = (log_saliency.exp() * logits.sigmoid()).sum(-1)
    torch.testing.assert_close(CrossEntropy()(logits, torch.ones(2, 3), log_saliency), -probabilities.log())
