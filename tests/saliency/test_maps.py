import torch

from micl.saliency.maps import normalize_by_max, quantize_maps, resize_bilinear, resize_localization
from micl.structures import Detections, Localization


def test_resizing_a_label_map_introduces_no_new_labels():
    labels = torch.tensor([[-1, 7], [0, 3]], dtype=torch.int16)
    for class_count in (0, 2):
        saliency = torch.full((class_count, 2, 2), 200, dtype=torch.uint8)
        resized = resize_localization(Localization(Detections.join([]), labels, saliency), 4)
        assert torch.equal(resized.labels, labels.repeat_interleave(2, 0).repeat_interleave(2, 1))
        assert torch.equal(resized.saliency, torch.full((class_count, 4, 4), 200, dtype=torch.uint8))


def test_bilinear_resizing_samples_at_cell_centers():
    assert resize_bilinear(torch.tensor([[[0, 8]]], dtype=torch.uint8), (1, 4)).tolist() == [[[0, 2, 6, 8]]]


def test_each_map_is_normalized_by_its_own_maximum():
    maps = torch.tensor([[[1.0, 4]], [[10, 5]], [[0, 0]]])
    assert normalize_by_max(maps).tolist() == [[[0.25, 1]], [[1, 0.5]], [[0, 0]]]


def test_quantization_clips_negative_values_and_maps_the_maximum_to_255():
    assert quantize_maps(torch.tensor([[[-3.0, 1, 5]], [[-1, -2, -3]]])).tolist() == [
        [[0, 51, 255]],
        [[0, 0, 0]],
    ]
