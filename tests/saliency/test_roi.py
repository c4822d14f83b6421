import pytest
import torch
from torch.nn.functional import interpolate

from micl.saliency.cam import compute_cam
from micl.saliency.roi import aggregate_roi_maps, compute_roi_saliency


def make_rois(count=40, size=7, device="cpu"):
    """Returns maps, integer boxes and scores on a 20 x 30 grid. Boxes range from one cell to most of it."""
    torch.manual_seed(0)
    start = torch.randint(10, (count, 2))
    end = (start + torch.randint(1, 25, (count, 2))).minimum(torch.tensor([30, 20]))
    tensors = torch.randn(count, size, size), torch.cat([start, end], 1), torch.rand(count)
    return [tensor.to(device) for tensor in tensors]


def test_equation_5_reduces_to_cam_on_a_gap_network():
    torch.manual_seed(0)
    features, head = torch.randn(2, 6, 4, 4, requires_grad=True), torch.nn.Linear(6, 3)
    scores = head(features.mean((2, 3)))
    maps = torch.stack([compute_roi_saliency(scores[:, label], features) for label in range(3)], 1)
    torch.testing.assert_close(maps * 16, compute_cam(features, head.weight))


def test_equation_5_matches_a_worked_example():
    pooled = torch.tensor([[[[1.0, 2]], [[3, -1]]]], requires_grad=True)
    assert compute_roi_saliency(pooled.square().sum((1, 2, 3)), pooled).tolist() == [
        [[2 * (1 + 9), 2 * (4 + 1)]]
    ]


@pytest.mark.parametrize(("count", "size"), [(40, 7), (40, 1), (0, 3), (2500, 3)])
def test_equation_6_matches_a_reference_loop(count, size):
    maps, boxes, scores = make_rois(count, size)
    expected = torch.zeros(20, 30)
    for roi_map, (x1, y1, x2, y2), score in zip(maps, boxes.tolist(), scores, strict=True):
        expected[y1:y2, x1:x2] += (
            score * interpolate(roi_map[None, None], (y2 - y1, x2 - x1), mode="bilinear")[0, 0]
        )
    torch.testing.assert_close(
        aggregate_roi_maps(maps, boxes, scores, (20, 30)), expected, atol=1e-4, rtol=1e-4
    )


def test_partially_covered_cell_is_weighted_by_the_covered_fraction():
    boxes = torch.tensor([[0.5, 0, 2.25, 0.5], [3, -5, 9, 9], [1, 0, 1, 1]])
    result = aggregate_roi_maps(torch.ones(3, 2, 2), boxes, torch.tensor([4.0, 7, 9]), (1, 4))
    torch.testing.assert_close(result, torch.tensor([[1, 2, 0.5, 7]]))


def test_saliency_and_aggregation_run_on_the_meta_device():
    pooled = torch.empty(40, 5, 7, 7, device="meta", requires_grad=True)
    maps = compute_roi_saliency(pooled.sum((1, 2, 3)), pooled)
    assert aggregate_roi_maps(maps, *make_rois(device="meta")[1:], (20, 30)).shape == (20, 30)


@pytest.mark.cuda
def test_cuda_matches_cpu_under_autocast():
    with torch.autocast("cuda", torch.bfloat16):
        result = aggregate_roi_maps(*make_rois(device="cuda"), (20, 30))
    torch.testing.assert_close(result.cpu(), aggregate_roi_maps(*make_rois(), (20, 30)), atol=1e-4, rtol=1e-4)
