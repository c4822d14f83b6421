import numpy as np
import pytest
from PIL import Image

from micl.structures import Photo
from micl.training.frozen.instance_pool import SourceImages, build_instance_pools
from tests.training.frozen.test_dense_targets import build_targets

SIDE = 20


def write_source_images(directory, *images):
    """Each image is a list of (class, box in cells). Class 0 is red and class 1 is green, on black."""
    rows = []
    for index, objects in enumerate(images):
        labels = np.zeros((SIDE, SIDE), np.int16)
        for label, (left, top, right, bottom) in objects:
            labels[top:bottom, left:right] = label + 1
        colors = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8)[labels]
        Image.fromarray(colors.repeat(20, 0).repeat(20, 1)).save(path := directory / f"{index}.png")
        targets = build_targets([box for _, box in objects], [label for label, _ in objects], labels, 2)
        rows.append((Photo(path, path.name, 400, 400, index), targets, labels))
    return SourceImages(*zip(*rows, strict=True), SIDE)


def test_sources_are_large_and_isolated_and_anchors_are_alone_in_their_image(tmp_path):
    images = write_source_images(
        tmp_path,
        [(0, (5, 5, 11, 11))],
        [(0, (0, 5, 8, 15))],
        [(0, (0, 0, 20, 15))],
        [(0, (2, 2, 9, 9)), (0, (8, 2, 15, 9))],
        [(0, (5, 5, 8, 8)), (1, (12, 12, 14, 14))],
    )
    (pool,) = build_instance_pools(images)
    assert (pool.sources, pool.anchors) == ([(0, 0), (1, 0)], [(0, 0), (4, 0)])
    assert pool.sampling_weight == pytest.approx((1 + 4) ** 0.5)


def test_a_crop_keeps_the_aspect_ratio_and_is_transparent_outside_its_class(tmp_path):
    images = write_source_images(tmp_path, [(1, (5, 5, 15, 10)), (0, (5, 5, 10, 10))])
    crops = [images.crop_instance(0, 0, 40, np.random.default_rng(seed)) for seed in range(8)]
    for crop, label in crops:
        assert label == 1 and crop.shape == (20, 40, 4)
        assert (crop[crop[..., 3] == 255, 1] > 200).all() and (crop[crop[..., 0] == 255, 3] < 128).all()
    assert {int(crop[10, 5, 3]) for crop, _ in crops} == {0, 255}  # Both flips occur.
