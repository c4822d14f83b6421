"""Boxes of height 1, whose IoU is that of their x intervals."""

import torch

from micl.structures import Detections


def make_detections(*rows):
    """Each row is (left, right, score, label)."""
    left, right, scores, labels = torch.tensor(rows, dtype=torch.float32).view(-1, 4).unbind(1)
    boxes = torch.stack([left, torch.zeros_like(left), right, torch.ones_like(left)], 1)
    return Detections(boxes, scores, labels.long())


def get_intervals(detections):
    return detections.boxes[:, ::2].tolist()
