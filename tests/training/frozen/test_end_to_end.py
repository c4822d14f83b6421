import json

import pytest
import torch

import micl
from micl.ops.boxes import iou
from tests.training.frozen.helpers import CLASSES, OVERRIDES, draw_image, sample_objects

SIZES = [(128, 32), (320, 32), (32, 320), (32, 128)] * 3


@pytest.mark.slow
def test_two_ranks_train_a_custom_head_and_loss_on_long_images_alone(tmp_path):
    objects = sample_objects(SIZES)
    for index, (size, entry) in enumerate(zip(SIZES, objects, strict=True)):
        (directory := tmp_path / "images" / CLASSES[entry[0][0]]).mkdir(parents=True, exist_ok=True)
        draw_image(size, entry).save(directory / f"{index}.png")
    micl.train(
        *OVERRIDES,
        *(
            "data=folders",
            f"data.root={tmp_path / 'images'}",
            "data.holdout=0",
            f"store.root={tmp_path / 'cache'}",
        ),
        *(
            "trainer.accelerator=cpu",
            "trainer.precision=32",
            "trainer.devices=2",
            "segmenter.splitter.passes=0",
        ),
        "initializer.msc.loss._target_=tests.training.frozen.test_msc.MaxPoolingLoss",
        "detector.training.head._target_=tests.models.test_custom_head.TwoLayerHead",
        "detector.training.head.width=64",
        "detector.training.schedule.lr=0.01",
        "initializer.msc.schedule.lr=0.003",
        "detector.training.schedule.min_steps=120",
        "detector.collages.share=0",  # ColorEncoder's distances are wrong for a row of objects.
        "curriculum.max_rounds=1",
        out=tmp_path / "run",
    )
    architecture = json.loads((tmp_path / "run/model/model.json").read_text())["architecture"]
    assert architecture["head"]["width"] == 64
    detector = micl.load(tmp_path / "run", allow_custom_code=True, accelerator="cpu", precision="32")
    for size, ((label, box),) in zip(SIZES[:4], sample_objects(SIZES[:4], seed=1), strict=True):
        prediction = detector.predict(draw_image(size, [(label, box)]), min_score=0)
        assert prediction.names[0] == CLASSES[label] and iou(prediction.boxes[0], torch.tensor(box)) > 0.5
