import numpy as np
import pytest
import torch

from micl.ops.boxes import compute_cell_centers
from micl.saliency.instances import VoteClustering

CENTERS = compute_cell_centers(8)
BOXES = torch.tensor([[0.0, 0, 5, 8], [5, 0, 8, 8]])
"""Two adjacent instances, of 40 and 24 patches."""
INSTANCE_IDS = (CENTERS[:, 0] > 5).long()


def test_noisy_votes_split_adjacent_instances_and_an_outlier_patch_is_unassigned():
    votes = BOXES[INSTANCE_IDS] + 0.2 * torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    votes[0] = torch.tensor([5.5, 0, 8, 8])
    boxes, instance_ids, _ = VoteClustering(0.36, 0.05, 8)(votes, torch.ones(64), CENTERS)
    assert instance_ids.tolist() == [-1, *INSTANCE_IDS[1:].tolist()]
    assert abs(boxes - BOXES.numpy()).max() < 0.15


@pytest.mark.parametrize(("min_support", "limit", "count"), [(0.55, 8, 2), (0.65, 8, 1), (0.05, 1, 1)])
def test_min_support_and_limit_drop_the_smaller_instance(min_support, limit, count):
    clustering = VoteClustering(0.36, min_support, limit)
    boxes, instance_ids, ious = clustering(BOXES[INSTANCE_IDS], torch.ones(64), CENTERS)
    is_kept = count > INSTANCE_IDS
    np.testing.assert_allclose(boxes, BOXES[:count], atol=1e-5)
    np.testing.assert_array_equal(instance_ids, INSTANCE_IDS.where(is_kept, -1))
    np.testing.assert_allclose(ious, is_kept.float(), atol=1e-5)


def test_instances_are_ordered_by_weighted_support():
    weights = torch.tensor([1.0, 2.0])[INSTANCE_IDS]
    boxes, _, _ = VoteClustering(0.36, 0.05, 8)(BOXES[INSTANCE_IDS], weights, CENTERS)
    np.testing.assert_allclose(boxes, BOXES.flip(0), atol=1e-5)


def test_single_patch_is_one_instance():
    boxes, instance_ids, _ = VoteClustering(0.36, 0.05, 8)(BOXES[:1], torch.ones(1), CENTERS[:1])
    np.testing.assert_allclose(boxes, BOXES[:1], atol=1e-5)
    assert instance_ids.tolist() == [0]
