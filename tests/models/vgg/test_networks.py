"""Tests the networks against direct implementations of MICL's equations."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import interpolate
from torchvision.ops import nms

from micl.backbones.vgg import VGG16, VGGConfig
from micl.losses.bags import CrossEntropy
from micl.models.vgg.dense import DeepLab, GAPNetwork
from micl.models.vgg.detection import ClassWiseNMS
from micl.models.vgg.regions import Classifier, FastRCNN, MSCNetwork
from micl.saliency.cam import compute_cam
from micl.saliency.roi import compute_roi_saliency
from micl.training.vgg.detector import localize_classes
from micl.training.vgg.initializer import compute_background_maps

BACKBONE = VGG16("vgg16", pretrained=False, width=4)
LAYOUT = VGGConfig(64, None, "vgg", frozen=4, kernel=2, dilation=1, width=32, dropout=0.5)
DENSE_LAYOUT = replace(LAYOUT, pools="three", kernel=3)
FULL_IMAGE_ROI = torch.tensor([[0.0, 0, 1, 1]])
ROIS = torch.tensor([[0, 0, 4, 4], [0, 0, 2, 2], [1, 0, 4, 3], [2, 1, 4, 4], [1, 1, 3, 4]]) / 4


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)


def test_eq_1_weights_sum_to_one_in_each_image_of_a_batch(images):
    network = MSCNetwork(BACKBONE, LAYOUT, 3).eval()
    torch.nn.init.normal_(network.head.saliency.weight)
    for (logits, log_saliency), roi_count in zip(network(images, [ROIS, ROIS[:3]]), (5, 3), strict=True):
        assert log_saliency.shape == (3, roi_count) and log_saliency.std() > 0.1
        torch.testing.assert_close(log_saliency.exp().sum(1), torch.ones(3))
        p = (log_saliency.exp() * logits.sigmoid()).sum(1)
        torch.testing.assert_close(CrossEntropy()(logits, torch.ones(3), log_saliency), -p.log())


def test_msc_starts_as_the_classifier_on_the_whole_image(images):
    classifier, network = Classifier(BACKBONE, LAYOUT, 3).eval(), MSCNetwork(BACKBONE, LAYOUT, 3).eval()
    network.init_from_classifier(classifier)
    torch.testing.assert_close(network(images[:1], [FULL_IMAGE_ROI])[0][0].T, classifier(images[:1]))


def test_msc_can_start_with_a_new_classification_layer():
    classifier, network = Classifier(BACKBONE, LAYOUT, 3), MSCNetwork(BACKBONE, LAYOUT, 3)
    network.init_from_classifier(classifier, copy_head=False)
    torch.testing.assert_close(network.body.state_dict(), classifier.body.state_dict())
    assert not torch.equal(network.head.classification.weight, classifier.fc8.weight)


def test_stacked_images_give_the_outputs_and_gradients_of_one_image_at_a_time(images):
    network, results = FastRCNN(BACKBONE, LAYOUT, 3).eval(), []
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for inputs in images, images.unbind():
        logits, offsets = network(inputs, [ROIS, ROIS[1:4]])
        results.append(
            [logits, offsets, *torch.autograd.grad(logits.square().sum() + offsets.sum(), parameters)]
        )
    torch.testing.assert_close(*results)


def test_eq_5_reduces_to_cam_on_a_gap_network(images):
    network = GAPNetwork(BACKBONE, DENSE_LAYOUT, 3).eval()
    fc7 = network.body(images)
    logits, maps = network.fc8(fc7.mean((2, 3))), compute_cam(fc7, network.fc8.weight)
    torch.testing.assert_close(logits, network(images))
    for label in range(3):
        torch.testing.assert_close(compute_roi_saliency(logits[:, label], fc7) * 8 * 8, maps[:, label])


@pytest.mark.parametrize(("network_class", "layout"), [(GAPNetwork, DENSE_LAYOUT), (Classifier, LAYOUT)])
def test_eq_3_and_4_equal_the_gradient_of_each_probability(images, network_class, layout):
    network, tags = network_class(BACKBONE, layout, 3).eval(), torch.tensor([[1, 0, 1], [0, 1, -1]])
    background_maps = compute_background_maps(network, images, tags, 8)
    for image, classes, actual in zip(images, ([0, 2], [1]), background_maps, strict=True):
        conv4_1 = network.body.trunk(image[None], 8).detach()
        jacobian = torch.autograd.functional.jacobian(
            lambda features: network.forward_from(features, 8).sigmoid()[0], conv4_1
        )[classes, 0].abs()
        expected = 1 - torch.stack([gradient.amax(0) / gradient.max() for gradient in jacobian]).amax(0)
        medians = expected.unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(2).values
        torch.testing.assert_close(actual[1:-1, 1:-1], medians, atol=1e-4, rtol=0)


def test_eq_6_equals_a_reference_loop_over_rois(images):
    network = FastRCNN(BACKBONE, LAYOUT, 3).eval()
    torch.nn.init.normal_(network.scores.weight, std=0.1)
    features = network.body.trunk(images[:1]).detach()
    detections, maps = localize_classes(network, features, ROIS, [0, 2], len(ROIS), (8, 8))
    for label, actual, score in zip((0, 2), maps, detections.scores, strict=True):
        expected, best_score = torch.zeros(8, 8), 0
        for roi in ROIS:
            pooled = network.body.pool_rois(features, [roi[None]]).requires_grad_()
            logits = network.forward_heads(network.body.forward_fc(pooled))[0][0]
            p = logits.softmax(0)[label + 1]
            roi_map = (torch.autograd.grad(logits[label + 1], pooled)[0] * pooled).sum(1, keepdim=True)
            x1, y1, x2, y2 = (8 * roi).int().tolist()
            expected[y1:y2, x1:x2] += p * interpolate(roi_map, (y2 - y1, x2 - x1), mode="bilinear")[0, 0]
            best_score = max(best_score, p.item())
        torch.testing.assert_close(actual, expected.detach(), atol=1e-5, rtol=1e-3)
        assert score.item() == pytest.approx(best_score, abs=1e-5)


def test_roi_pools_exactly_the_cells_inside_it():
    body, cells = FastRCNN(BACKBONE, LAYOUT, 1).body, torch.arange(32.0).view(1, 1, 4, 8)
    assert torch.equal(
        body.pool_rois(cells, [torch.tensor([[2 / 8, 1 / 4, 4 / 8, 3 / 4]])]), cells[:, :, 1:3, 2:4]
    )


def test_suppression_is_nms_within_each_class():
    torch.manual_seed(0)
    corners, scores = torch.rand(200, 3, 2) * 60, torch.rand(200, 3)
    boxes = torch.cat([corners, corners + 30], 2)
    detections = ClassWiseNMS(overlap=0.3, min_score=0.2, limit=25)(boxes, scores)
    kept = [(scores[r, c].item(), c) for c in range(3) for r in nms(boxes[:, c], scores[:, c], 0.3)]
    assert (
        list(zip(detections.scores.tolist(), detections.labels.tolist(), strict=True))
        == sorted(kept)[::-1][:25]
    )


@pytest.mark.parametrize("network_class", [Classifier, GAPNetwork, DeepLab])
def test_whole_image_networks_run_on_the_meta_device(network_class, images):
    assert network_class(BACKBONE, DENSE_LAYOUT, 3).to("meta")(images.to("meta")).is_meta


@pytest.mark.parametrize("network_class", [MSCNetwork, FastRCNN])
def test_region_networks_run_on_the_meta_device(network_class, images):
    network = network_class(BACKBONE, LAYOUT, 3).to("meta")
    assert network(images.to("meta"), [ROIS.to("meta")] * 2)[0][0].is_meta
