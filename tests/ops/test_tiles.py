import numpy as np
import pytest
import torch

from micl.models.tiling import merge_tile_detections
from micl.ops.boxes import box_area
from micl.ops.tiles import MAX_TILES, compute_tile_window, count_tiles
from micl.structures import Detections


def list_windows(size):
    return [compute_tile_window(size, index, count_tiles(size)) for index in range(count_tiles(size))]


def detect_in_tiles(size, boxes, labels):
    """Simulates an exact detector: each tile reports the part of every box that it shows."""
    results = []
    for left, top, right, bottom in list_windows(size):
        shifted = torch.tensor(boxes, dtype=torch.float32) - torch.tensor([left, top] * 2)
        detections = Detections(shifted, torch.full((len(boxes),), 0.9), torch.tensor(labels))
        results.append(detections.rescale((right - left, bottom - top), (1, 1)).clip((1, 1)))
    return results


def get_confident_rows(detections):
    confident = detections[detections.scores > 0.1]
    return sorted(zip(confident.boxes.round().int().tolist(), confident.labels.tolist(), strict=True))


@pytest.mark.parametrize("size", [(500, 375), (1080, 1920), (200, 100), (1, 1)])
def test_a_near_square_image_is_one_tile(size):
    assert list_windows(size) == [(0, 0, *size)]


def test_tiles_are_square_and_overlap_by_half():
    assert list_windows((250, 100)) == [
        (0, 0, 100, 100),
        (50, 0, 150, 100),
        (100, 0, 200, 100),
        (150, 0, 250, 100),
    ]
    assert list_windows((100, 400))[-2:] == [(0, 250, 100, 350), (0, 300, 100, 400)]


@pytest.mark.parametrize("size", [(3, 1), (1, 7), (1001, 237), (20_000, 20), (1, 1_000_000)])
def test_a_bounded_number_of_nonempty_tiles_covers_any_image(size):
    windows = torch.tensor(list_windows(size))
    assert len(windows) <= MAX_TILES and (box_area(windows) > 0).all()
    assert [*windows[0, :2], *windows[-1, 2:]] == [0, 0, *size]
    assert (windows[1:, :2] <= windows[:-1, 2:]).all()


@pytest.mark.parametrize("is_tall", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_objects_of_any_length_are_merged_to_one_exact_box_each(is_tall, seed):
    rng = np.random.default_rng(seed)
    length = 100 * int(rng.choice([4, 10, 32]))
    edges = np.sort(rng.choice(np.arange(0, length + 1, 13), 8, replace=False)).reshape(4, 2).tolist()
    boxes = [[start, 10 + 5 * index, end, 90] for index, (start, end) in enumerate(edges)]
    size, labels = (length, 100), rng.integers(2, size=4).tolist()
    if is_tall:
        size, boxes = size[::-1], [[top, left, bottom, right] for left, top, right, bottom in boxes]
    merged = merge_tile_detections(detect_in_tiles(size, boxes, labels), size)
    assert get_confident_rows(merged) == sorted(zip(boxes, labels, strict=True))


def test_an_object_that_spans_the_most_tiles_is_one_box():
    size, boxes = (3200, 100), [[0, 20, 3200, 80]]
    assert get_confident_rows(merge_tile_detections(detect_in_tiles(size, boxes, [1]), size)) == [
        (boxes[0], 1)
    ]


def test_adjacent_objects_and_overlapping_classes_stay_separate():
    size, labels = (400, 100), [0, 0, 0, 1]
    boxes = [[60, 0, 148, 100], [148, 0, 203, 100], [203, 0, 330, 100], [60, 0, 148, 100]]
    merged = merge_tile_detections(detect_in_tiles(size, boxes, labels), size)
    assert get_confident_rows(merged) == sorted(zip(boxes, labels, strict=True))


def test_a_fragment_of_a_long_object_is_dropped_unless_its_class_differs():
    size, boxes = (400, 100), [[10, 20, 390, 80], [180, 30, 220, 60], [180, 30, 220, 60]]
    tiles = detect_in_tiles(size, boxes, [0, 0, 1])
    for tile in tiles:
        tile.scores[1:] = 0.8
    assert get_confident_rows(merge_tile_detections(tiles, size)) == [(boxes[0], 0), (boxes[2], 1)]


def test_tiles_without_detections_merge_to_none():
    assert len(merge_tile_detections([Detections.join([])] * 7, (400, 100))) == 0
