from dataclasses import replace

import torch

from micl.ops.crf import DenseCRF
from micl.saliency.refinement import MaskRefiner

CRF = DenseCRF(5, 4, 12, 8, 1, 1)


def test_mask_excludes_a_salient_margin_that_has_the_background_color():
    pixels, maps = torch.zeros(3, 48, 48), torch.full((1, 12, 12), 0.05)
    pixels[:, 16:32, 16:32], maps[:, 3:9, 3:9], maps[:, 4:8, 4:8] = 200, 0.5, 1
    mask = MaskRefiner(CRF, 0.42, 2)(maps, pixels).argmax(0)
    assert torch.equal(mask == 1, pixels[0] > 0)


def test_without_crf_steps_probabilities_are_proportional_to_saliency_to_the_power_of_sharpness():
    maps = torch.tensor([[[1.0, 0.5]], [[0.5, 0.25]]])
    probabilities = MaskRefiner(replace(CRF, steps=0), threshold=0.5, sharpness=2)(maps, torch.zeros(3, 1, 2))
    expected = torch.tensor([[1 / 6, 4 / 9], [4 / 6, 4 / 9], [1 / 6, 1 / 9]])
    torch.testing.assert_close(probabilities[:, 0], expected)


def test_image_with_no_classes_is_all_background():
    probabilities = MaskRefiner(CRF, 0.42, 2)(torch.zeros(0, 2, 3), torch.zeros(3, 8, 12))
    torch.testing.assert_close(probabilities, torch.ones(1, 8, 12))
