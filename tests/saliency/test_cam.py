import pytest
import torch

from micl.saliency.cam import compute_cam


def test_equation_2_matches_a_worked_example():
    features = torch.tensor([[[[1.0, 2]], [[10, 20]]]])
    assert compute_cam(features, torch.tensor([[1.0, 0], [3, -1]])).tolist() == [[[[1, 2]], [[-7, -14]]]]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_maps_keep_the_device_and_dtype_of_the_features(device):
    maps = compute_cam(torch.ones(2, 3, 4, 5, device=device).bfloat16(), torch.ones(6, 3, device=device))
    assert (maps.shape, maps.device.type, maps.dtype) == ((2, 6, 4, 5), device, torch.bfloat16)
