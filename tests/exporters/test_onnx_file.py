import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from skimage.data import astronaut

import micl
from micl.backbones.dinov2 import DinoV2
from micl.inference.model_directory import Model
from micl.models.dense_head import DenseHeadConfig
from micl.models.frozen_detector import FrozenArchitecture
from micl.models.tiling import crop_tiles
from micl.ops.nms import ClusterNMS
from tests.color_detector import save_model
from tests.models.test_dense_head import BOX_VOTING

SIDE = 84


def save_untrained_model(directory):
    """Saves one block of DINOv2 and a dense head with soft-NMS, with noise on the zero-initialized layers."""
    backbone = DinoV2("vit_small_patch14_reg4_dinov2.lvd142m", SIDE, (1,))
    box_voting, nms = replace(BOX_VOTING, candidates=9), ClusterNMS(0.75, 100, decay=2)
    architecture = FrozenArchitecture(backbone, DenseHeadConfig(320, 2), box_voting, nms)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        network = architecture.build(2)
        for weight in network.head.parameters():
            weight += 0.02 * torch.randn_like(weight)
    Model(architecture, network, ("cat", "é"), [0.25, 0.5], []).save(directory)
    return directory


def test_onnx_runtime_gives_the_boxes_and_scores_of_predict(tmp_path):
    model = save_untrained_model(tmp_path / "model")
    path = micl.export(model=model, format="onnx", out=tmp_path / "a.onnx")
    onnx.checker.check_model(path)
    session, detector = (
        onnxruntime.InferenceSession(path),
        micl.load(model, accelerator="cpu", precision="32"),
    )
    metadata = session.get_modelmeta().custom_metadata_map
    assert [json.loads(metadata[key]) for key in ("classes", "thresholds")] == [["cat", "é"], [0.25, 0.5]]
    assert session.get_inputs()[0].shape[0] == SIDE
    assert micl.__path__[0].encode() not in path.read_bytes()
    for size in [(200, 150), (90, 160), (20, 20), (600, 150), (60, 600), (900, 9)]:
        image = Image.fromarray(astronaut()).resize(size)
        tiles = [
            tile.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=2) for tile in crop_tiles(image)
        ]
        boxes, scores, labels = session.run(None, {"pixels": np.hstack(tiles), "size": np.array(size)})
        expected = detector.predict(image, min_score=0)
        assert len(scores) == len(expected) > 3
        # Scores that differ in their last bits may swap, so each box is compared with its nearest.
        errors = abs(boxes[:, None] - expected.boxes.numpy()).max(2) / max(size)
        nearest = (errors + (labels[:, None] != expected.labels.numpy())).argmin(0)
        assert labels[nearest].tolist() == expected.labels.tolist()
        np.testing.assert_allclose(scores[nearest], expected.scores, rtol=1e-3)
        np.testing.assert_allclose(boxes[nearest], expected.boxes, rtol=0, atol=1e-5 * max(size))


def test_another_architecture_is_refused(tmp_path):
    with pytest.raises(micl.InputError, match=r"cannot export Colo.*recipe=fast"):
        micl.export(
            model=save_model(tmp_path), format="onnx", out=tmp_path / "a.onnx", allow_custom_code=True
        )
    assert not (tmp_path / "a.onnx").exists()
