import math

import pytest
import torch

from micl.models.patch_heads import PatchMSC
from micl.ops.boxes import iou
from micl.structures import BACKGROUND
from micl.training.frozen.initializer import compute_msc_scores, propose_component_boxes
from tests.training.frozen.helpers import build_stage, compose_settings, sample_objects


@pytest.fixture(scope="module")
def initializer():
    return compose_settings("loss=bce").initializer


def test_each_threshold_proposes_the_components_above_it():
    maps = torch.zeros(1, 4, 6)
    maps[0, :2, :2], maps[0, :2, 2], maps[0, 3, 5] = 1, 0.35, 0.45
    expected = [[0, 0, 3, 2], [5, 3, 6, 4], [0, 0, 2, 2], [5, 3, 6, 4], [0, 0, 2, 2]]
    assert propose_component_boxes(maps).tolist() == expected
    assert propose_component_boxes(maps[:0]).shape == (0, 4)


def test_padding_does_not_change_an_images_msc_scores():
    torch.manual_seed(0)
    msc, patches = PatchMSC(3, 4, 2), torch.randn(2, 16, 4)
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 1, 4, 3], [0, 2, 3, 4]])
    log_scores, probabilities = compute_msc_scores(msc, patches, [boxes[:2], boxes])[0]
    logits, log_saliency = msc(patches[:1], boxes[None, :2])
    expected = (logits.sigmoid() * log_saliency.exp())[0]
    torch.testing.assert_close((log_scores.exp(), probabilities), (expected, expected.sum(1)))


def test_the_box_that_fits_the_map_ranks_first_with_the_tags_confidence(initializer):
    maps = torch.zeros(1, 8, 8)
    maps[0, 2:6, 2:6] = 1
    boxes = torch.tensor([[0.0, 0, 8, 8], [3, 3, 4, 4], [2, 2, 6, 6], [2, 2, 6, 5]])
    detections = initializer.rank_boxes(
        boxes, torch.zeros(1, 4), torch.tensor([0.7]), maps, torch.tensor([1])
    )
    assert detections.boxes[0].tolist() == [2, 2, 6, 6] and detections.scores[0] == pytest.approx(0.7)
    assert detections.labels.tolist() == [1] * 3  # NMS has removed the last box.


def test_msc_scores_rank_boxes_that_fit_equally(initializer):
    maps = torch.zeros(1, 8, 8)
    maps[0, 1:3, 1:3] = maps[0, 5:7, 5:7] = 1
    boxes, log_scores = torch.tensor([[1.0, 1, 3, 3], [5, 5, 7, 7]]), torch.tensor([[-4.0, -1]])
    detections = initializer.rank_boxes(boxes, log_scores, torch.ones(1), maps, torch.tensor([0]))
    assert torch.equal(detections.boxes, boxes.flip(0))
    assert detections.scores.tolist() == pytest.approx([1, math.exp(-3 * initializer.msc_power)])


@pytest.mark.parametrize("sizes", [[(32, 32)] * 8, [(128, 32), (320, 32), (32, 320), (32, 128)] * 2])
def test_tags_alone_give_each_object_a_box_and_seeds(tmp_path, initializer, sizes):
    objects = sample_objects(sizes)
    results = initializer.localize(build_stage(tmp_path, sizes, objects))
    for size, ((label, box),), result in zip(sizes, objects, results, strict=True):
        top = result.detections.top_per_class()
        assert top.labels.tolist() == [label] and iou(top.boxes[0], torch.tensor(box)) > 0.7
        y, x = (result.labels == label + 1).nonzero().T + 0.5
        seeds = torch.stack([x * size[0] / result.labels.shape[1], y * size[1] / result.labels.shape[0]], 1)
        assert len(seeds) and ((seeds > torch.tensor(box[:2])) & (seeds < torch.tensor(box[2:]))).all()
        assert (result.labels == BACKGROUND).any()
