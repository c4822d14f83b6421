"""The three roles on a few synthetic images, with narrow networks and random weights."""

import csv
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from micl.commands import dispatch
from micl.data.images import open_image
from micl.errors import InputError
from micl.losses.bags import CrossEntropy
from micl.ops.box_coder import decode_boxes
from micl.ops.boxes import flip_boxes, iou, rescale_boxes
from micl.structures import BACKGROUND, PRESENT, UNKNOWN, Detections, Localization, Round
from micl.training import committee
from micl.training.vgg.detector import FastRCNNModule
from micl.training.vgg.initializer import ClassifierModule
from micl.training.vgg.inputs import TrunkInputs
from micl.training.vgg.segmenter import SECModule
from micl.utils.devices import TrainerConfig

LEFT_BOX = torch.tensor([[0.05, 0.1, 0.45, 0.8]])
CACHED = ["backbone.cached=true"]


@dataclass(frozen=True)
class GridProposer:
    def __call__(self, pixels):
        spans = [(start / 4, stop / 4) for start in range(3) for stop in range(4, start + 1, -1)]
        boxes = np.float32([[x1, y1, x2, y2] for x1, x2 in spans for y1, y2 in spans])
        return boxes * np.float32(pixels.shape[1::-1] * 2)


class LearnedTemperatureLoss(torch.nn.Module):
    """A user's loss: it has a parameter, a buffer and no `rated` attribute."""

    def __init__(self):
        super().__init__()
        self.temperature, self.temperatures_seen = torch.nn.Parameter(torch.ones(())), []
        self.register_buffer("offset", torch.ones(1))

    def forward(self, logits, labels, log_weights, confidences):
        self.temperatures_seen.append(self.temperature.item())
        return CrossEntropy()((logits + self.offset) / self.temperature, labels, log_weights)


def load_settings(*overrides):
    return dispatch.load_settings("train", ["out=unused", *overrides], {})


def build_role(name, *overrides):
    role = getattr(load_settings("+experiment=paper_tiny", *overrides), name)
    return role if name == "segmenter" else replace(role, proposer=GridProposer())


def make_left_localizations(data):
    """Gives each image's first class `LEFT_BOX` and seeds in the left half. Its other classes get neither."""
    localizations = []
    for index, image in enumerate(data.photos):
        classes, labels = data.present(index)[:1], torch.full((6, 6), BACKGROUND, dtype=torch.int16)
        labels[:, :3] = (classes + 1).sum()
        boxes = rescale_boxes(LEFT_BOX, (1, 1), image.size)[: len(classes)]
        detections = Detections(boxes, torch.ones(len(classes)), classes)
        localizations.append(Localization(detections, labels, torch.zeros(0, 6, 6, dtype=torch.uint8)))
    return localizations


def make_round(data):
    localizations = make_left_localizations(data)
    return Round(localizations, localizations, [entry.detections for entry in localizations])


def make_sec_module(stage, role):
    data = stage.context.data
    inputs = TrunkInputs(stage.context, role.backbone, role.deeplab.layout, data.photos)
    return SECModule(stage, torch.nn.Identity(), role, inputs, make_left_localizations(data))


def make_detector_module(stage, role, later_round=False):
    inputs, targets = (
        role.get_inputs(stage.context, stage.context.data.photos),
        make_round(stage.context.data).selected,
    )
    return FastRCNNModule(stage, torch.nn.Identity(), role, inputs, targets, later_round)


def assert_localizes_tagged_classes(localizations, data):
    for index, (entry, image) in enumerate(zip(localizations, data.photos, strict=True)):
        classes, boxes, scores = data.present(index).tolist(), entry.detections.boxes, entry.detections.scores
        assert entry.detections.labels.tolist() == classes and len(entry.saliency) == len(classes)
        assert set(entry.labels[entry.labels > 0].tolist()) <= {label + 1 for label in classes}
        assert ((boxes >= 0) & (boxes <= torch.tensor(image.size * 2))).all()
        assert ((scores >= 0) & (scores <= 1)).all()


def test_recipe_has_the_settings_that_the_paper_states():
    settings = load_settings("recipe=paper")
    for seeds in settings.initializer.seeds, settings.detector.seeds:
        assert (seeds.object_threshold, seeds.background_threshold, seeds.min_background_fraction) == (
            0.2,
            0.9,
            0.1,
        )
    assert (settings.curriculum.policy.threshold, settings.curriculum.pairing.blend) == (0.5, 0.5)
    assert settings.initializer.loss == CrossEntropy() and not settings.detector.backbone.cached


def test_paper_cpu_networks_share_one_feature_cache(stage, data):
    settings = load_settings("+experiment=paper_cpu", "backbone.pretrained=false", "backbone.width=1")
    context = replace(stage.context, data=replace(data, photos=data.photos[:1], tags=data.tags[:1]))
    settings.segmenter.prepare(context, context.data.photos)
    for role in settings.initializer, settings.detector:
        replace(role, proposer=GridProposer()).prepare(context, context.data.photos)
    assert len(list(context.cache.root.glob("vgg-*"))) == 1


@pytest.mark.parametrize(
    "overrides",
    [
        ["initializer.grad_network=classifier", "initializer.class_softmax=true"],
        ["initializer.grad_network=gap", "initializer.class_softmax=false", *CACHED],
    ],
)
def test_initializer_gives_a_box_and_seeds_for_the_tagged_classes_only(stage, data, overrides):
    localizations = build_role("initializer", *overrides).localize(stage)
    assert_localizes_tagged_classes(localizations, data)
    assert (localizations[-1].labels == BACKGROUND).all()
    assert not (stage.directory / "member0").exists()


def test_tag_below_min_confidence_trains_neither_classifier(stage, data, monkeypatch):
    compute_confidences, load, tags_by_stage = committee._compute_confidences, ClassifierModule.load, {}

    def lower_first_image(*arguments):
        first, *others = compute_confidences(*arguments)
        return [torch.full_like(first, 0.6), *map(torch.ones_like, others)]

    def record_tags(module, *arguments):
        tags_by_stage[module.stage.name] = load(
            module, range(len(data)), [np.random.default_rng(0)] * len(data)
        )[1]
        return load(module, *arguments)

    monkeypatch.setattr(committee, "_compute_confidences", lower_first_image)
    monkeypatch.setattr(ClassifierModule, "load", record_tags)
    localizations = build_role("initializer", "loss=confidence_rated", "loss.min_confidence=0.7").localize(
        stage
    )
    expected = data.tags.clone()
    expected[0, data.present(0)] = UNKNOWN
    assert torch.equal(tags_by_stage["stage/gap"], expected) and torch.equal(
        tags_by_stage["stage/classifier"], expected
    )
    assert localizations[0].detections.scores.max().item() == pytest.approx(0.6)


def test_tag_without_seeds_and_box_is_excluded_from_the_expand_loss(stage, data):
    _, _, tags, _ = make_sec_module(stage, build_role("segmenter")).load([1], [np.random.default_rng(0)])
    seeded, *unseeded = tags[0, data.present(1)].tolist()
    assert seeded == PRESENT and set(unseeded) == {UNKNOWN}


def test_tag_with_a_box_but_no_seeds_stays_in_the_expand_loss(stage, data):
    module = make_sec_module(stage, build_role("segmenter"))
    module.seeds[1].labels.fill_(BACKGROUND)
    assert module.load([1], [np.random.default_rng(0)])[2][0, data.present(1)[0]] == PRESENT


def test_parameters_of_an_nn_module_loss_are_trained(stage):
    loss = LearnedTemperatureLoss()
    replace(build_role("initializer"), loss=loss).localize(stage)
    assert loss.temperatures_seen[0] == 1 != loss.temperatures_seen[-1]


def test_segmenter_lowers_the_seed_loss_and_gives_an_untagged_image_no_box(stage, data):
    schedule = [
        f"segmenter.deeplab.schedule.{key}" for key in ("optimizer=adamw", "min_steps=40", "drops=null")
    ]
    segmenter = build_role(
        "segmenter", *schedule, "segmenter.loss.constrain_weight=0", "segmenter.mask_crf.steps=0"
    )
    masks = segmenter.segment(stage, make_left_localizations(data), None)
    with (stage.directory / "losses.csv").open() as file:
        losses = [float(row["loss/seed"]) for row in csv.DictReader(file)]
    assert np.mean(losses[-8:]) < np.mean(losses[:8])
    assert all(mask.labels.shape == (13, 13) for mask in masks) and not len(masks[-1].detections)


def test_mask_box_is_the_largest_component_of_a_tagged_class():
    logits = torch.zeros(5, 13, 13)
    logits[0], logits[1] = 5, 50  # Class 0 is not tagged.
    logits[3, 1:7, 2:9], logits[3, 10:12, 10:12] = 10, 20
    segmenter = build_role("segmenter", "segmenter.mask_crf.steps=0")
    (mask,) = segmenter.compute_masks(
        logits[None], torch.zeros(1, 3, 13, 13), [torch.tensor([2])], [(130, 26)]
    )
    torch.testing.assert_close(mask.detections.top_per_class().boxes, torch.tensor([[20.0, 2, 90, 14]]))


def test_batched_masks_equal_single_image_masks():
    torch.manual_seed(0)
    logits, pixels, segmenter = (
        5 * torch.randn(4, 5, 7, 7),
        torch.randint(256, (4, 3, 13, 13)),
        build_role("segmenter"),
    )
    classes = [torch.tensor(labels, dtype=torch.int64) for labels in ([0, 3], [], [1], [1, 2])]
    for row, actual in enumerate(segmenter.compute_masks(logits, pixels, classes, [(50, 40)] * 4)):
        (expected,) = segmenter.compute_masks(logits[[row]], pixels[[row]], [classes[row]], [(50, 40)])
        assert torch.equal(actual.labels, expected.labels) and torch.equal(actual.saliency, expected.saliency)


@pytest.mark.parametrize("overrides", [[], CACHED])
def test_flip_applies_to_inputs_seeds_and_crf_pixels_together(stage, overrides):
    module = make_sec_module(stage, build_role("segmenter", *overrides, "segmenter.deeplab.layout.frozen=4"))
    inputs, seeds, _, pixels = module.load([0] * 8, [np.random.default_rng(seed) for seed in range(8)])
    flips = (seeds[:, 0, 0] == BACKGROUND).tolist()
    for batch in (inputs, seeds, pixels):
        assert torch.equal(batch[flips.index(True)], batch[flips.index(False)].flip(-1))


def test_flip_applies_to_the_targets_and_a_class_without_a_box_is_ignored(stage, data):
    module, flips = make_detector_module(stage, build_role("detector")), set()
    assert module.pool.tolist() == list(range(7))
    for seed in range(8):
        (pixels,), (rois,), labels, offsets, ignored = module.load([1], [np.random.default_rng(seed)])
        flips.add(flip := not torch.equal(pixels, module.inputs.read_input(1)))
        expected = flip_boxes(LEFT_BOX, 1) if flip else LEFT_BOX
        assert (iou(decode_boxes(rois, offsets)[labels > 0], expected) > 0.999).all()
        assert ignored[0].nonzero()[:, 0].tolist() == data.present(1)[1:].tolist() != []
    assert flips == {False, True}


@pytest.mark.parametrize(("later_round", "expected_steps"), [(False, 10), (True, 3)])
def test_later_rounds_train_for_their_fraction_of_the_schedule(stage, later_round, expected_steps):
    role = build_role(
        "detector", "detector.rcnn.schedule.min_steps=10", "detector.rcnn.later_round_fraction=0.3"
    )
    assert make_detector_module(stage, role, later_round).steps == expected_steps


@pytest.mark.parametrize("overrides", [[], CACHED])
def test_saved_model_gives_the_detections_of_the_run(stage, data, overrides):
    trained = build_role("detector", *overrides, "detector.suppression.limit=1").fit(
        stage, make_round(data), None
    )
    assert_localizes_tagged_classes(trained.relocalize(make_left_localizations(data)), data)
    network, images = stage.restore(trained.architecture.build(len(data.classes))), data.photos[:3]
    predictions = network.detect([open_image(image.path) for image in images])
    for actual, expected in zip(trained.detect(images), predictions, strict=True):
        torch.testing.assert_close(actual.boxes, expected.boxes, atol=0.1, rtol=0)
        torch.testing.assert_close(actual.scores, expected.scores, atol=1e-3, rtol=0)


def test_inference_in_gpu_batches_equals_inference_on_single_images(stage, data):
    trained = build_role("detector", "detector.suppression.limit=1").fit(stage, make_round(data), None)
    cpu_config, start = stage.context.trainer_config, make_left_localizations(data)
    gpu_like_config = SimpleNamespace(cuda=True, device=cpu_config.device, autocast=cpu_config.autocast)
    batched = replace(
        trained, stage=replace(stage, context=replace(stage.context, trainer_config=gpu_like_config))
    )
    for actual, expected in zip(batched.detect(data.photos), trained.detect(data.photos), strict=True):
        torch.testing.assert_close(vars(actual), vars(expected), atol=1e-3, rtol=0)
    for actual, expected in zip(batched.relocalize(start), trained.relocalize(start), strict=True):
        torch.testing.assert_close(vars(actual.detections), vars(expected.detections), atol=1e-3, rtol=0)
        torch.testing.assert_close(actual.saliency, expected.saliency, atol=1, rtol=0)


def test_round_without_pseudo_boxes_keeps_the_previous_weights(stage, data):
    detector, empty_round = (
        build_role("detector"),
        replace(make_round(data), selected=[Detections.join([])] * len(data)),
    )
    first = detector.fit(stage, make_round(data), None)
    second = detector.fit(stage.create_child("second"), empty_round, stage)
    torch.testing.assert_close(second.network.state_dict(), first.network.state_dict())


def test_training_changes_every_convolution_after_conv2(stage, data):
    detector = build_role("detector")
    before = detector.architecture.build(len(data.classes)).body.trunk
    detector.backbone.init_trunk(before)
    after = detector.fit(stage, make_round(data), None).network.body.trunk
    unchanged = [
        torch.equal(old.weight, new.weight) for old, new in zip(before.convs, after.convs, strict=True)
    ]
    assert unchanged == [True] * 4 + [False] * 9


def test_features_above_the_cache_limit_are_rejected_before_any_is_computed(stage, data):
    cache = replace(stage.context.cache, limit_gb=1e-6)
    with pytest.raises(InputError, match="limit"):
        build_role("detector", *CACHED).get_inputs(replace(stage.context, cache=cache), data.photos)
    assert not list(cache.root.rglob("*.npy"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["initializer.msc.layout.width=8"], "same value"),
        ([*CACHED, "initializer.grad_network=gap", "initializer.gap.layout.frozen=10"], "Raise it to 10"),
        (["segmenter.deeplab.layout.max_size=500"], "square"),
        (["initializer.gap.layout.max_size=500"], "square"),
        (["detector.rcnn.layout.frozen=14"], "frozen"),
        (["detector.rcnn.scales=[1,2]", "detector.rcnn.batch_by_size=false"], "batch_by_size=true"),
    ],
)
def test_invalid_settings_are_rejected_before_training(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings("+experiment=paper_tiny", *overrides)


@pytest.mark.cuda
def test_roles_train_on_cuda_and_the_detector_matches_the_cpu(stage, data):
    gpu_stage = replace(
        stage, context=replace(stage.context, trainer_config=TrainerConfig("cuda", 1, precision="32"))
    )
    start = replace(build_role("initializer"), loss=LearnedTemperatureLoss()).localize(
        gpu_stage.create_child("start")
    )
    assert_localizes_tagged_classes(start, data)
    assert len(build_role("segmenter").segment(gpu_stage.create_child("segmenter"), start, None)) == len(data)
    detector, images = build_role("detector", "detector.suppression.limit=1"), data.photos[:4]
    trained = detector.fit(gpu_stage, make_round(data), None)
    assert_localizes_tagged_classes(trained.relocalize(start), data)
    cpu_detections = detector.fit(stage, make_round(data), None).detect(images)
    for actual, expected in zip(trained.detect(images), cpu_detections, strict=True):
        torch.testing.assert_close(actual.scores, expected.scores, atol=1e-3, rtol=0)
