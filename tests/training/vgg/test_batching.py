"""Resident images and batches of one input size must not change what a network computes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from micl.backbones.vgg import VGG16, VGGConfig, resize_image
from micl.data.images import open_image
from micl.distributed import collectives
from micl.engine.schedule import Schedule
from micl.training.vgg.inference import map_batches
from micl.training.vgg.inputs import TrunkInputs, resize_on_device
from micl.training.vgg.module import NetworkTraining, VGGModule

BACKBONE = VGG16("vgg16", pretrained=False, width=2)
LAYOUT = VGGConfig(48, 160, "vgg", frozen=4, kernel=2, dilation=1, width=8, dropout=0)
SETTINGS = NetworkTraining(LAYOUT, Schedule("sgd", 1e-3, 0, 2, 0, 100), 1, True, True, (1, 2))


class RecordingModule(VGGModule):
    def load(self, indices, generators, scale=1):
        return list(zip(indices, self.draw_flips(generators), strict=True)), scale


@pytest.fixture
def mixed_inputs(stage, data):
    """Images 0, 3 and 6 are declared portrait, and the other five landscape."""
    images = [
        replace(image, width=200 if index % 3 else 50, height=100) for index, image in enumerate(data.photos)
    ]
    return TrunkInputs(stage.context, BACKBONE, LAYOUT, images)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("size", [(160, 112), (81, 81), (32, 48), (100, 75)])
def test_device_resize_is_within_one_level_of_pillow(size, device):
    array = np.random.default_rng(0).integers(256, size=(75, 100, 3), dtype=np.uint8)
    source, expected = torch.from_numpy(array).permute(2, 0, 1), resize_image(Image.fromarray(array), size)
    actual = resize_on_device([source.contiguous().to(device)] * 2, [False, True], size).cpu()
    torch.testing.assert_close(actual, torch.stack([expected, expected.flip(-1)]), atol=1, rtol=0)


def test_device_resize_runs_on_the_meta_device():
    batch = resize_on_device([torch.empty(3, 9, 7, dtype=torch.uint8, device="meta")], [True], (16, 32))
    assert (batch.shape, batch.dtype, batch.is_meta) == ((1, 3, 32, 16), torch.uint8, True)


def test_resident_images_give_the_inputs_of_image_files(stage, data):
    file_inputs, resident_inputs = (
        TrunkInputs(stage.context, BACKBONE, LAYOUT, data.photos) for _ in range(2)
    )
    resident_inputs.resident_images = [
        resize_image(open_image(image.path), image.size) for image in data.photos
    ]
    for method, arguments in ("read_batch", ([2, 5], [True, False], 1.5)), ("read_input", (3, True)):
        actual, expected = (getattr(inputs, method)(*arguments) for inputs in (resident_inputs, file_inputs))
        torch.testing.assert_close(actual, expected, atol=1, rtol=0)


def test_each_batch_has_one_input_size_and_each_epoch_covers_every_image(stage, mixed_inputs):
    module = RecordingModule(stage, torch.nn.Identity(), SETTINGS, mixed_inputs)
    samples, scales = zip(*(module[batch_index] for batch_index in range(20)), strict=True)
    batches = [[index for index, _ in batch] for batch in samples]
    assert all(len(set(map(mixed_inputs.get_input_size, batch))) == 1 for batch in batches)
    for start in range(0, 20, 5):
        counts = Counter(index for batch in batches[start : start + 5] for index in batch)
        assert sorted(counts.values()) == [1] * 6 + [2] * 2
    assert batches[:5] != batches[5:10] and set(scales) == {1, 2}


def test_two_ranks_together_load_the_batch_of_one_rank(stage, mixed_inputs, monkeypatch):
    module = RecordingModule(stage, torch.nn.Identity(), SETTINGS, mixed_inputs)
    expected = [module[batch_index] for batch_index in range(12)]
    monkeypatch.setattr(collectives, "get_world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(collectives, "get_rank", lambda rank=rank: rank)
        assert [module[batch_index] for batch_index in range(12)] == [
            ([batch[rank]], scale) for batch, scale in expected
        ]


def test_inference_returns_each_result_at_the_index_of_its_image(mixed_inputs):
    results = map_batches("test", mixed_inputs, lambda _, batch: list(batch), cpu_batch_size=4)
    torch.testing.assert_close(results, list(map(mixed_inputs.read_input, range(8))))
