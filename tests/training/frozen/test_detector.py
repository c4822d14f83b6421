import pytest
import torch
from torch import nn

from micl.data.images import open_image
from micl.ops.boxes import iou
from micl.structures import BACKGROUND, Localization, Photo, Round
from micl.training.frozen.detector import compute_class_saliency
from micl.training.frozen.tiled_data import TiledData
from tests.training.frozen.helpers import (
    SIDE,
    build_detections,
    build_stage,
    compose_settings,
    draw_image,
    sample_objects,
)

SIZES = [(32, 32), (32, 32), (128, 32), (32, 128)] * 4
OBJECTS = sample_objects(SIZES)


def build_round(sizes, objects):
    """Returns a round with exact masks and boxes. The masks have two cells per patch side."""
    entries = []
    for size, ((label, box),) in zip(sizes, objects, strict=True):
        labels = torch.zeros(size[1] // 2, size[0] // 2, dtype=torch.int16)
        labels[box[1] // 2 : box[3] // 2, box[0] // 2 : box[2] // 2] = label + 1
        entries.append(Localization(build_detections((label, box)), labels, 255 * (labels > 0)[None].byte()))
    return Round(entries, entries, [entry.detections for entry in entries])


@pytest.fixture(scope="module")
def detector():
    return compose_settings("detector.training.schedule.min_steps=120", "detector.collages.share=0").detector


@pytest.fixture(scope="module")
def trained(tmp_path_factory, detector):
    stage = build_stage(tmp_path_factory.mktemp("detector"), SIZES, OBJECTS)
    return detector.fit(stage, build_round(SIZES, OBJECTS), None)


def test_a_tagged_class_that_is_not_selected_is_ignored(tmp_path, detector):
    box = (0, 0, 16, 8)
    stage = build_stage(tmp_path, [(32, 32)] * 2, [[(0, box), (1, box)], [(0, box)]])
    curriculum_round = build_round([(32, 32)] * 2, [[(0, box)]] * 2)
    first, second = detector.build_targets(TiledData.from_stage(stage), curriculum_round, SIDE).targets
    assert first.negative_weights.tolist() == [detector.outside_weight, 0]
    assert second.negative_weights.tolist() == [detector.outside_weight, 1]
    assert first.boxes.tolist() == [[0, 0, 4, 2]] and (first.instance_ids == 0).sum() == 8


def test_saliency_is_the_classs_positive_evidence_within_its_boxes():
    feature_map = torch.zeros(14, 28, 2)
    feature_map[:7, :, 1], feature_map[7:10, :, 1], feature_map[10:, :, 1] = 1, 0.2, -1
    saliency = compute_class_saliency(nn.Identity(), feature_map, build_detections((1, (0, 0, 14, 14))))
    expected = torch.zeros(1, 14, 28)
    expected[0, :7, :14], expected[0, 7:10, :14] = 1, 0.2 / 0.4
    torch.testing.assert_close(saliency, expected, atol=1e-4, rtol=0)
    assert not compute_class_saliency(nn.Identity(), feature_map, build_detections()).any()


def test_relocalization_gives_one_box_and_seeds_for_each_tag(trained):
    results = trained.relocalize(build_round(SIZES, OBJECTS).detector)
    for ((label, box),), result in zip(OBJECTS, results, strict=True):
        confident = result.detections.filter_by_relative_score(0.5)
        assert confident.labels.tolist() == [label] and iou(confident.boxes[0], torch.tensor(box)) > 0.7
        assert result.labels.clamp(min=0).unique().tolist() == [BACKGROUND, label + 1]


def test_scoring_and_predict_find_the_same_object_in_a_long_image(tmp_path, trained):
    sizes, images = [(32, 32), (320, 32), (32, 320), (128, 32)], []
    objects = sample_objects(sizes, seed=1)
    for index, size in enumerate(sizes):
        draw_image(size, objects[index]).save(path := tmp_path / f"{index}.png")
        images.append(Photo(path, path.name, *size, index))
    with torch.no_grad():
        predicted = trained.network.detect([open_image(image_info.path) for image_info in images])
    for ((label, box),), scored, expected in zip(objects, trained.detect(images), predicted, strict=True):
        scored, expected = scored[scored.scores > 0.3], expected[expected.scores > 0.3]
        torch.testing.assert_close(vars(scored), vars(expected), atol=1e-3, rtol=0)
        assert scored.labels.tolist() == [label] and iou(scored.boxes[0], torch.tensor(box)) > 0.7


def test_a_finished_stage_returns_its_head_without_a_round(trained, detector):
    restored = detector.fit(trained.stage, None, None)
    torch.testing.assert_close(restored.network.state_dict(), trained.network.state_dict(), atol=0, rtol=0)
