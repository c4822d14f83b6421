import pytest
import torch

from micl.structures import ABSENT, PRESENT, UNKNOWN, Localization
from micl.training.frozen.tiled_data import TiledData
from tests.training.frozen.helpers import build_detections, build_stage

OBJECTS = [(0, (0, 0, 1, 1)), (1, (1, 1, 2, 2))]


def transpose_localization(entry):
    detections = build_detections(
        *zip(entry.detections.labels, entry.detections.boxes[:, [1, 0, 3, 2]].tolist(), strict=True)
    )
    return Localization(detections, entry.labels.T, entry.saliency.mT)


def build_localization():
    """Returns the result for a 96 x 32 image, with 4 cells per stride: class 0 left, and class 1 right."""
    labels = torch.zeros(4, 24, dtype=torch.int16)
    labels[1:3, 2:6], labels[:2, 20:] = 1, 2
    saliency = 255 * torch.stack([labels == 1, labels == 2]).byte()
    return Localization(build_detections((0, (8, 8, 24, 24)), (1, (80, 0, 96, 16))), labels, saliency)


def test_a_tag_stays_present_only_in_the_highest_scoring_tiles_of_a_long_image(tmp_path):
    tiled = TiledData.from_stage(build_stage(tmp_path, [(32, 32), (32, 80)], [OBJECTS, OBJECTS[:1]]))
    scores = torch.tensor([[0, 0], [0.01, 0.9], [0.2, 0], [0.11, 0], [0.09, 0]])
    tags = tiled.assign_tags(lambda indices: scores[indices]).tiles.tags
    assert tags[:, 0].tolist() == [PRESENT, UNKNOWN, PRESENT, PRESENT, UNKNOWN]
    assert tags[:, 1].tolist() == [PRESENT, ABSENT, ABSENT, ABSENT, ABSENT]
    assert (tiled.tiles.tags[:, 0] == PRESENT).all()


def test_a_near_square_image_passes_through_unchanged(tmp_path):
    stage, entry = build_stage(tmp_path, [(64, 32)], [OBJECTS]), build_localization()
    tiled = TiledData.from_stage(stage).assign_tags_by_saliency([entry])
    assert tiled.tiles.photos == stage.context.data.photos and (tiled.tiles.tags == PRESENT).all()
    assert tiled.split_localizations([entry])[0] is entry is tiled.merge_localizations([entry])[0]


@pytest.mark.parametrize("is_tall", [False, True])
def test_splitting_and_merging_restores_a_localization(tmp_path, is_tall):
    entry = transpose_localization(build_localization()) if is_tall else build_localization()
    stage = build_stage(tmp_path, [(32, 96) if is_tall else (96, 32)], [OBJECTS])
    tiled = TiledData.from_stage(stage).assign_tags_by_saliency([entry])
    assert [tiled.tiles.present(index).tolist() for index in range(5)] == [[0], [0], [], [], [1]]
    tiles = tiled.split_localizations([entry])
    assert [tile.saliency.shape for tile in tiles] == [(count, 4, 4) for count in (1, 1, 0, 0, 1)]
    (merged,) = tiled.merge_localizations(tiles)
    assert torch.equal(merged.labels, entry.labels) and torch.equal(merged.saliency, entry.saliency)
    torch.testing.assert_close(merged.detections.top_per_class().boxes, entry.detections.boxes)
    assert merged.detections.scores.tolist() == [1, 1]


def test_a_tile_gets_the_visible_part_of_a_box_unless_that_is_a_sliver(tmp_path):
    tiled = TiledData.from_stage(build_stage(tmp_path, [(96, 32)], [OBJECTS]))
    tiles = tiled.split_detections([build_detections((0, (30, 4, 50, 20)))])
    assert [tile.boxes.tolist() for tile in tiles] == [[], [[14, 4, 32, 20]], [[0, 4, 18, 20]], [], []]


def test_an_off_center_box_keeps_its_score_if_it_is_the_only_one_of_its_class(tmp_path):
    tiled = TiledData.from_stage(build_stage(tmp_path, [(96, 32)], [OBJECTS[:1]]))
    maps = torch.zeros(4, 4, dtype=torch.int16), torch.zeros(1, 4, 4, dtype=torch.uint8)
    tiles = [Localization(build_detections(), *maps)] * 5
    tiles[2] = Localization(build_detections((0, (26, 0, 30, 8), 0.8)), *maps)
    detections = tiled.merge_localizations(tiles)[0].detections
    assert detections.boxes.round().tolist() == [[58, 0, 62, 8]]
    assert detections.scores.item() == pytest.approx(0.8)
