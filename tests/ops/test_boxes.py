import torch
from torchvision import ops

from micl.ops.boxes import compute_cell_centers, expand_boxes, flip_boxes, generalized_iou, iou, rescale_boxes
from micl.structures import Detections


def make_random_boxes(count, seed):
    return (
        (50 * torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(seed)))
        .sort(1)
        .values.flatten(1)
    )


def test_iou_and_giou_match_torchvision():
    a, b = make_random_boxes(40, 0), make_random_boxes(30, 1)
    torch.testing.assert_close(iou(a[:, None], b), ops.box_iou(a, b))
    torch.testing.assert_close(generalized_iou(a[:, None], b), ops.generalized_box_iou(a, b))


def test_cell_centers_are_in_row_major_order():
    assert compute_cell_centers(2).tolist() == [[0.5, 0.5], [1.5, 0.5], [0.5, 1.5], [1.5, 1.5]]


def test_each_edge_expands_by_a_fraction_of_the_box_size():
    assert expand_boxes(torch.tensor([10.0, 20, 30, 60]), 0.25).tolist() == [5, 10, 35, 70]


def test_rescaling_scales_each_axis_independently():
    assert rescale_boxes(torch.tensor([10.0, 20, 30, 60]), (40, 80), (80, 20)).tolist() == [20, 5, 60, 15]


def test_flipping_mirrors_x_and_keeps_the_corner_order():
    assert flip_boxes(torch.tensor([10.0, 20, 30, 60]), 100).tolist() == [70, 20, 90, 60]


def test_relative_score_filter_is_per_class():
    detections = Detections(
        make_random_boxes(5, 0), torch.tensor([0.9, 0.3, 0.5, 0.1, 0.1]), torch.tensor([4, 4, 4, 1, 1])
    )
    assert torch.equal(detections.filter_by_relative_score(0.5).boxes, detections.boxes[[0, 2, 3, 4]])
    assert torch.equal(detections.filter_by_relative_score(1).boxes, detections.boxes[[3, 0]])
