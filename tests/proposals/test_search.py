import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from skimage import data
from torchvision.ops import box_iou

from micl.errors import InputError
from micl.proposals.backends import OpenCVSearch, PackageSearch
from micl.proposals.ranking import SuppressionConfig, rank_boxes
from micl.proposals.search import MODES, SelectiveSearch

requires_contrib = pytest.mark.skipif(not hasattr(cv2, "ximgproc"), reason="needs OpenCV's contrib wheel")
PROPOSERS = [
    SelectiveSearch("fast"),
    SelectiveSearch("quality"),
    PackageSearch(),
    pytest.param(OpenCVSearch(), marks=requires_contrib),
]


def compute_iou(a, b):
    return box_iou(torch.from_numpy(a), torch.from_numpy(b)).numpy()


def assert_valid(boxes, pixels):
    height, width = pixels.shape[:2]
    assert boxes.dtype == np.float32
    assert boxes[0].tolist() == [0, 0, width, height]
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= (width, height)).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert len(np.unique(boxes, axis=0)) == len(boxes)


@pytest.mark.parametrize("proposer", PROPOSERS, ids=str)
def test_every_backend_recalls_the_objects_deterministically(proposer, scene):
    pixels, objects = scene
    boxes = proposer(pixels)
    assert_valid(boxes, pixels)
    assert compute_iou(objects, boxes).max(1).min() > 0.8
    assert np.array_equal(boxes, proposer(pixels))


@pytest.mark.parametrize("proposer", PROPOSERS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 2), (20, 20), (15, 150)])
def test_tiny_flat_and_gray_images_give_valid_boxes(proposer, shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    for pixels in (noise, noise[..., :1].repeat(3, 2), np.zeros_like(noise), np.full_like(noise, 255)):
        assert_valid(proposer(pixels), pixels)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(400, 400), (1, 300_000)])
def test_noise_stays_within_max_boxes(mode, shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    boxes = SelectiveSearch(mode)(pixels)
    assert_valid(boxes, pixels)
    assert 1 < len(boxes) <= MODES[mode].suppression.max_boxes


def test_search_uses_less_memory_than_a_large_image(scene):
    pixels, objects = scene
    large = cv2.resize(pixels, (4000, 3000), interpolation=cv2.INTER_NEAREST)
    SelectiveSearch()(pixels)  # Compiles.
    tracemalloc.start()
    boxes = SelectiveSearch()(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 3
    assert_valid(boxes, large)
    assert compute_iou(objects * np.float32(4000 / 240), boxes).max(1).min() > 0.85


def test_threads_give_the_same_boxes_as_one_call():
    pixels = data.astronaut()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(SelectiveSearch(), [pixels] * 3))
    assert len(results[0]) > 1000
    assert all(np.array_equal(boxes, SelectiveSearch()(pixels)) for boxes in results)


def test_ranking_puts_later_merges_first_and_drops_near_duplicates_and_thin_boxes():
    full, half, near_duplicate, small = [0, 0, 100, 100], [0, 0, 50, 100], [0, 0, 52, 100], [60, 60, 80, 80]
    hierarchies = [np.float32([small, [0, 0, 2, 90], half, full]), np.float32([near_duplicate, full])]
    assert rank_boxes(hierarchies, SuppressionConfig(9, 0.9, 0.9, 0.05)).tolist() == [full, half, small]
    assert rank_boxes(hierarchies, SuppressionConfig(9, 0.99, 0.99, 0.05)).tolist() == [
        full,
        half,
        near_duplicate,
        small,
    ]
    assert rank_boxes(hierarchies, SuppressionConfig(4, 0.99, 0.8, 0.05)).tolist() == [full, half, small]
    assert rank_boxes(hierarchies, SuppressionConfig(2, 0.9, 0.9, 0.05)).tolist() == [full, half]


@pytest.mark.parametrize(
    "pixels", [np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), "u1")]
)
def test_arrays_other_than_uint8_rgb_are_refused(pixels):
    with pytest.raises(InputError, match="uint8 RGB"):
        SelectiveSearch()(pixels)


def test_missing_backend_error_names_the_package(monkeypatch, scene):
    monkeypatch.delattr(cv2, "ximgproc", raising=False)
    monkeypatch.setitem(sys.modules, "selectivesearch", None)
    with pytest.raises(InputError, match="pip install opencv-contrib"):
        OpenCVSearch()(scene[0])
    with pytest.raises(InputError, match="pip install selectivesearch"):
        PackageSearch()(scene[0])
