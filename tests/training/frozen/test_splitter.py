from dataclasses import replace

import numpy as np
import pytest
import torch

from micl.ops.boxes import compute_cell_centers
from micl.training.frozen.splitter import PatchMask, find_connected_instances
from tests.training.frozen.helpers import SIDE, ColorBackbone, build_stage, compose_settings, sample_objects


@pytest.fixture(scope="module")
def splitter():
    # ColorEncoder's distances are wrong for a row of objects, so the copy-paste image is not repeated.
    overrides = "detector.collages.weight=0", "segmenter.splitter.training.schedule.min_steps=80"
    return compose_settings(*overrides).segmenter.splitter


def build_mask(*objects):
    """Returns the mask of the (class, box in cells) `objects`, in which every patch is fully covered."""
    labels = np.zeros((SIDE, SIDE), np.int16)
    for label, (left, top, right, bottom) in objects:
        labels[top:bottom, left:right] = label + 1
    y, x = labels.nonzero()
    extents = np.stack([x, y, x + 1, y + 1], 1).astype(np.float32)
    fine_labels = labels.repeat(2, 0).repeat(2, 1)
    return PatchMask(y * SIDE + x, labels[y, x] - 1, np.ones(len(x), np.float32), extents, fine_labels)


def test_components_are_4_connected_per_class_and_scored_by_area():
    mask = build_mask((0, (0, 0, 2, 2)), (0, (2, 2, 3, 4)), (1, (3, 2, 7, 4)))
    detections = find_connected_instances(mask, SIDE).detections
    assert detections.boxes.tolist() == [[0, 0, 2, 2], [2, 2, 3, 4], [3, 2, 7, 4]]
    assert detections.labels.tolist() == [0, 0, 1] and (64 * detections.scores).tolist() == [4, 2, 8]


def test_an_instance_of_two_patches_is_neither_a_target_nor_background():
    mask = build_mask((0, (0, 0, 2, 2)), (1, (4, 0, 6, 1)))
    targets = find_connected_instances(mask, SIDE).to_targets(mask, SIDE, np.ones(2))
    assert targets.instance_ids[:6].tolist() == [0, 0, -1, -1, -1, -1]
    assert targets.labels[:6].tolist() == [1, 1, 0, 0, 2, 2]


def test_votes_split_one_component_into_two_instances(splitter):
    mask, boxes = build_mask((1, (0, 0, 8, 4))), torch.tensor([[0.0, 0, 5, 4], [5, 0, 8, 4]])
    expected_ids = (mask.cells % SIDE >= 5).astype(int)
    instances = splitter.cluster_votes(mask, boxes[expected_ids], compute_cell_centers(SIDE), 0)
    assert instances.instance_ids.tolist() == expected_ids.tolist()
    assert torch.equal(instances.detections.boxes, boxes) and instances.detections.labels.tolist() == [1, 1]
    torch.testing.assert_close(
        instances.detections.scores, (torch.tensor([20, 12]) / 64) ** splitter.size_power
    )


def test_a_box_interpolates_between_its_extent_and_its_mean_vote(splitter):
    votes = torch.tensor([0.0, 0, 8, 4]).expand(16, 4)
    instances = splitter.cluster_votes(build_mask((0, (0, 0, 4, 4))), votes, compute_cell_centers(SIDE), 0.25)
    torch.testing.assert_close(instances.detections.boxes, torch.tensor([[0.0, 0, 5, 4]]))
    assert instances.detections.scores.item() == pytest.approx(0.5 * (16 / 64) ** splitter.size_power)


@pytest.mark.parametrize("passes", [0, 2])
def test_isolated_objects_and_empty_masks_survive_the_passes(tmp_path, splitter, passes):
    objects = [*sample_objects([(32, 32)] * 9), []]
    cell_objects = [[(label, [edge // 4 for edge in box]) for label, box in entry] for entry in objects]
    stage = build_stage(tmp_path, [(32, 32)] * 10, objects)
    results = replace(splitter, passes=passes, vote_weight=0).split_masks(
        stage, ColorBackbone(), [build_mask(*entry) for entry in cell_objects], None
    )
    rows = [list(zip(entry.labels.tolist(), entry.boxes.tolist(), strict=True)) for entry in results]
    assert rows == cell_objects
    assert sorted(path.name for path in stage.directory.glob("*")) == ["votes1", "votes2"][:passes]
