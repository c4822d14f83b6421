import torch

from micl.pipelines.stage_results import load_or_compute
from micl.structures import Detections, Localization
from tests import toy_stage as toy


def list_tensors(result):
    return [[*vars(entry.detections).values(), entry.labels, entry.saliency] for entry in result]


def test_a_result_is_computed_once_and_round_trips_including_untagged_images(tmp_path):
    result = [
        Localization(
            Detections(torch.rand(count, 4), torch.rand(count), torch.arange(count)),
            torch.randint(-1, 3, (3, 2 + count), dtype=torch.int16),
            torch.randint(256, (count, 4, 5), dtype=torch.uint8),
        )
        for count in (2, 0, 1)
    ]
    single_result = iter([result])
    for _ in range(2):
        loaded = load_or_compute(toy.make_stage(tmp_path), single_result.__next__)
        torch.testing.assert_close(list_tensors(loaded), list_tensors(result), rtol=0, atol=0)
