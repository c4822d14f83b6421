from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from timm.models.vgg import ConvMlp
from torch import nn
from torchvision.models.vgg import cfgs, make_layers
from torchvision.transforms.functional import normalize

from micl.backbones import vgg
from micl.backbones.vgg import VGG16, Trunk, VGGConfig
from micl.errors import InputError
from micl.models.vgg.dense import DeepLab
from micl.models.vgg.regions import Classifier

PRETRAINED, NARROW = VGG16("vgg16.tv_in1k"), VGG16("vgg16", pretrained=False, width=2)
LAYOUT = VGGConfig(600, 1000, "vgg", frozen=4, kernel=7, dilation=1, width=16, dropout=0)


@pytest.fixture
def imagenet(monkeypatch):
    """torchvision's convolutions and timm's fc layers, with random weights and 16 units instead of 4,096."""
    torch.manual_seed(0)
    source = SimpleNamespace(features=make_layers(cfgs["D"]), pre_logits=ConvMlp(512, 16, 7, drop_rate=0))
    for layer in source.features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    monkeypatch.setattr(vgg, "_load_imagenet_model", lambda name: source)
    monkeypatch.setattr(vgg, "FC_WIDTH", 16)
    return source


def make_pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_initialized_body_matches_the_source_network(imagenet):
    network, image = Classifier(PRETRAINED, LAYOUT, 3), make_pixels(1, 3, 32, 48)
    PRETRAINED.init_body(network.body)
    expected = imagenet.features[:-1](normalize(image / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    torch.testing.assert_close(network.body.trunk(image), expected, atol=1e-3, rtol=1e-4)
    pooled = torch.rand(2, 512, 7, 7)
    torch.testing.assert_close(network.body.forward_fc(pooled), imagenet.pre_logits(pooled).flatten(1))


@torch.no_grad()
def test_subsampled_fc6_preserves_the_response_to_a_constant_map(imagenet):
    imagenet.pre_logits.fc1.weight.copy_(torch.randn(16, 512, 1, 1) / 100)
    body = DeepLab(PRETRAINED, replace(LAYOUT, max_size=None, kernel=3, width=4), 3).body
    PRETRAINED.init_body(body)
    constant_map = torch.rand(1, 512, 1, 1).expand(-1, -1, 7, 7)
    expected = imagenet.pre_logits.fc1(constant_map).flatten()[::4]
    torch.testing.assert_close(body.fc6(constant_map)[0, :, 3, 3], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("pools", "side"), [("vgg", 20), ("three", 40), ("dilated", 40), ("deeplab", 41)])
def test_321_pixels_give_the_published_grid(pools, side):
    network = DeepLab(NARROW, replace(LAYOUT, max_size=None, pools=pools, kernel=3, dilation=12), 20)
    assert network(make_pixels(1, 3, 321, 321)).shape == (1, 21, side, side)


@pytest.mark.parametrize("pools", ["vgg", "three", "dilated", "deeplab"])
@pytest.mark.parametrize("frozen", [1, 4, 10, 13])
def test_trunk_continues_from_the_output_of_the_frozen_layers(pools, frozen):
    trunk, image = Trunk(NARROW, replace(LAYOUT, pools=pools, frozen=frozen)), make_pixels(1, 3, 48, 64)
    torch.testing.assert_close(trunk(trunk(image, frozen)), trunk(image))
    assert [layer.weight.requires_grad for layer in trunk.convs] == [False] * frozen + [True] * (13 - frozen)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((500, 375), (800, 608)), ((375, 500), (608, 800)), ((2000, 200), (992, 96)), ((9000, 2), (992, 16))],
)
def test_short_side_is_600_unless_the_long_side_exceeds_1000(size, expected):
    assert LAYOUT.compute_input_size(size) == expected


def test_aspect_ratio_step_gives_few_input_sizes_with_bounded_distortion():
    layout = replace(LAYOUT, aspect_ratio_step=4 / 3)
    sizes = {height: layout.compute_input_size((500, height)) for height in range(100, 501)}
    assert len(set(sizes.values())) == 7 and sizes[375] == sizes[333] == (800, 608)
    assert all(0.83 < width / height / (500 / original) < 1.2 for original, (width, height) in sizes.items())


def test_other_networks_and_widths_without_weights_are_rejected():
    with pytest.raises(InputError, match="not a VGG16"):
        VGG16("vgg16_bn.tv_in1k")
    with pytest.raises(InputError, match="pretrained=false"):
        VGG16("vgg16.tv_in1k", width=8)
