import pytest
import torch
from torch import nn

from micl.losses.bags import CrossEntropy
from micl.models.patch_heads import PatchMSC
from micl.structures import PRESENT, UNKNOWN
from micl.training.committee import BagSupervision
from micl.training.frozen.features import get_training_features
from micl.training.frozen.msc import MSCModule
from tests.training.frozen.helpers import PATCH, ColorBackbone, build_stage, compose_settings, sample_objects

SIZES = [(32, 32)] * 6
OBJECTS = sample_objects(SIZES)


class MaxPoolingLoss(nn.Module):
    def forward(self, logits, labels, log_weights, confidences):
        bag_logits = (logits + log_weights).amax(-1)
        return nn.functional.binary_cross_entropy_with_logits(bag_logits, labels, reduction="none")


@pytest.fixture(scope="module")
def msc():
    return compose_settings().initializer.msc


@pytest.fixture
def stage(tmp_path):
    return build_stage(tmp_path, SIZES, OBJECTS)


@pytest.fixture
def bags(stage, msc):
    return msc.build_bags(get_training_features(stage.context, ColorBackbone()))


def test_the_proposals_include_the_object_and_the_whole_image(bags, msc):
    assert bags.boxes.shape == (len(SIZES), msc.candidates, 4)
    for boxes, ((_, expected),) in zip(bags.boxes, OBJECTS, strict=True):
        assert expected in (PATCH * boxes).tolist() and boxes[0].tolist() == [0, 0, 8, 8]


def test_the_loss_is_equation_1_summed_over_the_known_tags(stage, bags, msc):
    tags, network = stage.context.data.tags, PatchMSC(2, 4, 2)
    tags[1, 0] = UNKNOWN
    module = MSCModule(stage, network, msc.schedule, bags, BagSupervision(CrossEntropy(), tags), ())
    total, count = module.compute_losses(module.load([0, 1], []))["bags"]
    logits, log_saliency = network(bags.features.load_patches([0, 1]), bags.boxes[:2])
    probabilities = (logits.sigmoid() * log_saliency.exp()).sum(2)
    expected = -(probabilities[0, 0] * (1 - probabilities[0, 1]) * probabilities[1, 1]).log()
    assert count == 2 and total.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("loss", [CrossEntropy(), MaxPoolingLoss()])
def test_a_bag_loss_or_a_module_trains_msc_to_recognize_the_tags(stage, bags, msc, loss):
    tags = stage.context.data.tags
    network = msc.fit(stage, bags, BagSupervision(loss, tags))
    logits, log_saliency = network(bags.features.load_patches(range(len(SIZES))), bags.boxes)
    assert torch.equal(
        (logits.sigmoid() * log_saliency.exp()).sum(2).argmax(1), (tags == PRESENT).int().argmax(1)
    )
