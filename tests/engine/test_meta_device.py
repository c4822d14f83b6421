"""Runs a step of every network on the `meta` device, whose tensors have no data.

As on a GPU, a tensor created on the wrong device fails there. So does reading a value on the host.
"""

from copy import deepcopy

import pytest
import torch

import micl
from micl.commands import dispatch
from micl.engine import trainer
from tests import small_runs

META = torch.device("meta")


@pytest.mark.parametrize("recipe", [small_runs.FAST, small_runs.PAPER], ids=["fast", "paper"])
def test_every_training_step_stays_on_its_device_and_reaches_every_parameter(recipe, tmp_path, monkeypatch):
    stage_names = set()

    def train_step_on_meta(module, _):
        cpu_network, module.network = module.network, deepcopy(module.network).to(META)
        module.training_step(module.transfer_batch_to_device(module[0], META, 0), 0)["loss"].backward()
        gradients = [parameter.grad for parameter in module.network.parameters() if parameter.requires_grad]
        assert all(gradient is not None and gradient.is_meta for gradient in gradients)
        stage_names.add(module.stage.name)
        module.network = cpu_network
        return True

    monkeypatch.setattr(trainer, "_train_module", train_step_on_meta)
    overrides = [
        *small_runs.make_overrides(tmp_path, recipe),
        "curriculum.max_rounds=1",
        "until=round1/detector",
    ]
    micl.train(*overrides, out=tmp_path / "run")
    assert len(stage_names) >= 5


def test_frozen_detector_runs_from_pixels_to_boxes_on_its_device():
    detector = dispatch.load_settings("train", ["recipe=fast", "out=run"], {}).detector
    model, size = detector.architecture.build(3).to(META).eval(), detector.backbone.size
    outputs = model(torch.zeros(2, 3, size, size, dtype=torch.uint8, device=META))
    assert all(output.is_meta for output in outputs)
