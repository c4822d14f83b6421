import pytest
import torch
from scipy.ndimage import median_filter
from torch import nn

from micl.saliency.grad import compute_background_saliency

TAGS = torch.tensor([[1, 0, 1], [-1, 1, 0], [0, 0, 0]], dtype=torch.int8)


def run_classifier(device="cpu"):
    torch.manual_seed(0)
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * 5 * 6, 8), nn.Tanh(), nn.Linear(8, 3), nn.Sigmoid())
    features = torch.randn(3, 4, 5, 6).to(device).requires_grad_()
    return head.to(device)(features), features


def test_equations_3_and_4_match_a_worked_example():
    # The derivatives of these linear outputs are their weights: (class, channel, 1, cell).
    weights = torch.tensor([[[[4.0, 1, 0]], [[1, -2, 1]]], [[[0, 0, 0.1]], [[0, 0, -0.5]]]])
    features = torch.ones(2, 2, 1, 3, requires_grad=True)
    outputs = features.flatten(1) @ weights.flatten(1).T
    maps = compute_background_saliency(outputs, features, torch.tensor([[1, 0], [1, 1]]))
    assert maps.tolist() == [[[0, 0.5, 0.75]], [[0, 0.5, 0]]]


def test_batch_matches_a_loop_over_images_and_classes():
    probabilities, features = run_classifier()
    expected = torch.ones(3, 5, 6)
    for image_index, label in (TAGS == 1).nonzero():
        gradient = torch.autograd.grad(probabilities[image_index, label], features, retain_graph=True)[0][
            image_index
        ].abs()
        expected[image_index] = expected[image_index].minimum(1 - gradient.amax(0) / gradient.max())
    torch.testing.assert_close(compute_background_saliency(probabilities, features, TAGS), expected)


def test_median_filter_matches_scipy():
    expected = median_filter(compute_background_saliency(*run_classifier(), TAGS), (1, 3, 3), mode="nearest")
    assert (compute_background_saliency(*run_classifier(), TAGS, median=True).numpy() == expected).all()


def test_saliency_runs_on_the_meta_device_with_cpu_tags():
    assert compute_background_saliency(*run_classifier("meta"), TAGS, median=True).shape == (3, 5, 6)


@pytest.mark.cuda
def test_cuda_matches_cpu():
    maps = [
        compute_background_saliency(*run_classifier(device), TAGS, median=True).cpu()
        for device in ("cuda", "cpu")
    ]
    torch.testing.assert_close(*maps, atol=1e-3, rtol=0)
