import numpy as np
import pytest
import torch

from micl.ops.boxes import iou
from micl.structures import ABSENT, BACKGROUND, PRESENT, UNKNOWN, UNLABELED, Localization
from micl.training.frozen.features import get_training_features
from micl.training.frozen.segmenter import SECModule, build_patch_mask
from tests.training.frozen.helpers import (
    PATCH,
    build_detections,
    build_stage,
    compose_settings,
    sample_objects,
)


@pytest.fixture(scope="module")
def segmenter():
    return compose_settings("segmenter.splitter.passes=0").segmenter


def build_seeds(size, label, box):
    """Seeds the background, and the object without its top row of patches."""
    left, top, right, bottom = (edge // PATCH for edge in box)
    labels = torch.full((size[1] // PATCH, size[0] // PATCH), BACKGROUND, dtype=torch.int16)
    labels[top, left:right], labels[top + 1 : bottom, left:right] = UNLABELED, label + 1
    return Localization(build_detections(), labels, 255 * (labels == label + 1)[None].byte())


def test_a_patch_joins_the_mask_above_a_quarter_coverage_with_the_extent_of_its_pixels():
    foreground = torch.zeros(8, 8)
    foreground[:4, 2:4], foreground[5:, 4:], foreground[4, :3] = 1, 1, 1
    mask = build_patch_mask(
        torch.tensor([[[1, 1], [1, 0.5]]]), torch.stack([1 - foreground, foreground]), torch.tensor([3])
    )
    assert (mask.cells.tolist(), mask.classes.tolist()) == ([0, 3], [3, 3])
    assert mask.extents.tolist() == [[0.5, 0, 1, 1], [1, 1.25, 2, 2]]
    np.testing.assert_allclose(mask.weights, [0.5 * 1, 0.75 * 0.5])
    assert mask.fine_labels.tolist() == [[0, 4, 0, 0], [0, 4, 0, 0], [0, 0, 0, 0], [0, 0, 4, 4]]


def test_a_tag_without_seeds_is_unknown_to_the_loss(tmp_path, segmenter):
    box = (0, 0, 12, 12)
    stage = build_stage(tmp_path, [(32, 32)] * 2, [[(0, box), (1, box)], [(0, box)]])
    features = get_training_features(stage.context, segmenter.backbone)
    module = SECModule(stage, torch.nn.Identity(), segmenter, features, [build_seeds((32, 32), 0, box)] * 2)
    assert module.load([0, 1], [])[2].tolist() == [[PRESENT, UNKNOWN], [PRESENT, ABSENT]]


@pytest.mark.parametrize("sizes", [[(32, 32)] * 6, [(128, 32), (32, 128), (32, 32)] * 2])
def test_partial_seeds_grow_to_whole_objects(tmp_path, segmenter, sizes):
    objects = sample_objects(sizes)
    seeds = [build_seeds(size, *entry[0]) for size, entry in zip(sizes, objects, strict=True)]
    results = segmenter.segment(build_stage(tmp_path, sizes, objects), seeds, None)
    for ((label, box),), result in zip(objects, results, strict=True):
        assert result.detections.labels.tolist() == [label]
        assert iou(result.detections.boxes[0], torch.tensor(box)) > 0.8  # The seeds alone have at most 0.75.
        assert result.labels.unique().tolist() == [BACKGROUND, label + 1]
