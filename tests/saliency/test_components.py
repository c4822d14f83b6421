import numpy as np
import pytest
import torch
from scipy import ndimage

from micl.saliency.components import find_component_boxes, find_components

LABEL_MAP = torch.tensor([[3, 0, 3, 3], [0, 1, 3, 3]])


@pytest.mark.parametrize("seed", range(3))
def test_components_match_scipy_and_are_sorted_by_area(seed):
    mask = np.random.default_rng(seed).random((12, 17)) < 0.45
    labels, _ = ndimage.label(mask)
    expected = [
        [columns.start, rows.start, columns.stop, rows.stop, int((labels == label).sum())]
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1)
    ]
    components = find_components(mask)
    assert sorted(components.tolist()) == sorted(expected)
    assert (components[:, 4].diff() <= 0).all()


def test_empty_mask_has_no_components():
    assert find_components(np.zeros((3, 4), bool)).shape == (0, 5)


def test_boxes_are_scaled_to_the_image_and_scored_by_area_fraction():
    detections = find_component_boxes(LABEL_MAP, torch.tensor([2, 5]), (40, 100))
    assert detections.boxes.tolist() == [[20, 0, 40, 100], [0, 0, 10, 50]]
    assert (detections.scores.tolist(), detections.labels.tolist()) == ([0.5, 0.125], [2, 2])


def test_limit_keeps_the_largest_components_of_each_class():
    detections = find_component_boxes(LABEL_MAP, torch.tensor([0, 2]), (4, 2), limit=1)
    assert detections.boxes.tolist() == [[1, 1, 2, 2], [2, 0, 4, 2]]
