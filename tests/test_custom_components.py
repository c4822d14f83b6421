import json
import signal

import pytest
import torch

import micl
from micl.engine.module import StageModule
from tests import small_runs
from tests.custom_components import RandomPatches


@pytest.mark.slow
def test_custom_components_survive_a_resume_on_two_ranks_and_give_the_model_of_one(tmp_path, monkeypatch):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    overrides = [*small_runs.make_overrides(tmp_path, small_runs.FAST), "backbone.patch=6"]
    for key, class_name, override in (
        ("loss", "Tempered", "temperature=2"),
        ("curriculum.policy", "FirstBoxes", "count=3"),
    ):
        overrides += [
            f"{key}._target_=tests.custom_components.{class_name}",
            f"{key}.{override}",
            f"{key}.trace={tmp_path}",
        ]

    def interrupt(module, *_):
        if (module.stage.name, module.step) == ("start/msc", 1):
            signal.raise_signal(signal.SIGINT)

    uninterrupted = micl.train(*overrides, out=whole)
    monkeypatch.setattr(StageModule, "on_train_batch_end", interrupt)
    with pytest.raises(KeyboardInterrupt):
        micl.train(*overrides, out=resumed)
    assert (resumed / "stages/start/msc/checkpoint.pt").exists()
    micl.train(*overrides, "trainer.devices=2", out=resumed)

    traces = {f"{component} on rank {rank}" for component in ("loss 2.0", "policy 3") for rank in (0, 1)}
    assert {path.name for path in tmp_path.glob("* on rank *")} == traces
    loaded, image_path = (
        micl.load(resumed, accelerator="cpu", precision="32", allow_custom_code=True),
        min(tmp_path.rglob("*.jpg")),
    )
    assert (type(backbone := loaded.model.architecture.backbone), backbone.patch) == (RandomPatches, 6)
    actual, expected = (model.predict(image_path, min_score=0) for model in (loaded, uninterrupted))
    torch.testing.assert_close(actual.scores[:3], expected.scores[:3], rtol=0.01, atol=1e-4)
    one, two = (json.loads((run / "detections.json").read_text()) for run in (whole, resumed))
    assert two["images"] == one["images"]
    assert {box["image_id"] for box in two["annotations"]} == {image["id"] for image in one["images"]}
