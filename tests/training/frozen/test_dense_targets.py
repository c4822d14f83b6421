import numpy as np
import torch

from micl.structures import Detections
from micl.training.frozen.dense_targets import DenseTargets, downsample_labels


def build_targets(boxes, classes, labels, class_count=3):
    boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    detections = Detections(boxes, torch.ones(len(boxes)), torch.tensor(classes).long())
    return DenseTargets.from_detections(
        detections, np.array(labels, np.int16), np.ones(class_count, np.float32)
    )


def test_a_box_is_assigned_the_patches_of_its_class_within_it():
    labels = [[1, 1, 1, 1], [1, 0, 2, 1], [0, 0, 0, 0], [1, 0, 0, 0]]
    instance_ids = build_targets([[0, 0, 2, 2], [2, 0, 4, 2]], [0, 0], labels).instance_ids.reshape(4, 4)
    assert instance_ids.tolist() == [[0, 0, 1, 1], [0, -1, -1, 1], [-1] * 4, [-1] * 4]


def test_a_box_smaller_than_a_patch_and_without_a_mask_is_assigned_one_patch():
    targets = build_targets([[2.1, 1.1, 2.3, 1.3]], [2], np.zeros((4, 4)))
    assert np.flatnonzero(targets.instance_ids == 0).tolist() == [6]


def test_downsampling_takes_the_most_frequent_foreground_label():
    labels = np.array([[0, 0, 2, 1], [0, 3, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    assert downsample_labels(labels, 2, 0).tolist() == [[3, 1], [0, 0]]
