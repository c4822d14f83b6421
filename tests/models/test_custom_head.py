import pytest
import torch
from PIL import Image
from torch import nn

import micl
from micl.backbones.dinov2 import DinoV2
from micl.config.components import Partial
from micl.inference.model_directory import Model
from micl.models.custom_head import check_custom_head
from micl.models.dense_head import DenseHeadConfig
from micl.models.frozen_detector import FrozenArchitecture
from micl.ops.nms import ClusterNMS
from tests.models.test_dense_head import BOX_VOTING
from tests.training.frozen.helpers import compose_settings


class TwoLayerHead(nn.Module):
    def __init__(self, in_channels, class_count, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(in_channels, width), nn.GELU(), nn.Linear(width, class_count + 8)
        )

    def forward(self, features):
        output = self.layers(features)
        return output[..., :-8], output[..., -8:]


class SwappedOutputs(TwoLayerHead):
    def forward(self, features):
        return super().forward(features)[::-1]


class DetachedRegression(TwoLayerHead):
    def forward(self, features):
        logits, regression = super().forward(features)
        return logits, regression.detach()


class UnusedLayer(TwoLayerHead):
    def __init__(self, in_channels, class_count):
        super().__init__(in_channels, class_count)
        self.extra = nn.Linear(1, 1, bias=False)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (dict, "is not an nn.Module"),
        (nn.ReLU, "fails with in_channels=384"),
        (nn.Linear, "returns a Tensor instead of a pair"),
        (SwappedOutputs, r"returns the shapes \[\(2, 5, 8\), \(2, 5, 3\)\]"),
        (DetachedRegression, "depends on no trainable parameter"),
        (UnusedLayer, "does not use .*extra.weight"),
    ],
)
def test_a_head_that_breaks_the_interface_is_refused_with_the_cause(target, message):
    with pytest.raises(micl.InputError, match=message):
        check_custom_head(Partial(target))


def test_the_interface_is_checked_when_the_config_is_composed():
    with pytest.raises(micl.InputError, match=r"training\.head: Linear returns a Tensor"):
        compose_settings("detector.training.head._target_=torch.nn.Linear")


@torch.no_grad()
def test_a_saved_custom_head_needs_allow_custom_code_and_predicts_the_same(tmp_path):
    backbone, head = (
        DinoV2("vit_small_patch14_reg4_dinov2.lvd142m", 56, (1,)),
        Partial(TwoLayerHead, {"width": 5}),
    )
    architecture = FrozenArchitecture(backbone, DenseHeadConfig(4, 0), BOX_VOTING, ClusterNMS(0.45, 10), head)
    network, image = architecture.build(2).eval(), Image.linear_gradient("L").convert("RGB")
    Model(architecture, network, ("a", "b"), [0.5, 0.5], []).save(tmp_path)
    with pytest.raises(micl.InputError, match=r"TwoLayerHead.*allow_custom_code"):
        Model.load(tmp_path)
    loaded = Model.load(tmp_path, allow_custom_code=True).network
    (detections,), (expected,) = loaded.detect([image]), network.detect([image])
    assert loaded.head.module.layers[0].out_features == 5 and len(expected) > 0
    torch.testing.assert_close(vars(detections), vars(expected))
