"""Bounding boxes of the connected components of a mask."""

import cv2
import numpy as np
import torch
from torch import Tensor

from micl.ops import boxes
from micl.structures import Detections


def find_components(mask: np.ndarray) -> Tensor:
    """Returns (x1, y1, x2, y2, area) for each 4-connected component of `mask` (H, W), largest first."""
    stats = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=4)[2][1:].astype(np.float32)
    stats[:, 2:4] += stats[:, :2]
    return torch.from_numpy(stats[np.argsort(-stats[:, 4], kind="stable")])


def find_component_boxes(
    labels: Tensor, classes: Tensor, size: tuple[int, int], limit: int = 8
) -> Detections:
    """Returns the boxes of the `limit` largest components of each of `classes`. MICL section 3.2.

    `labels` (H, W) is a label map, and the boxes are scaled to an image of `size` (width, height). A score is
    the fraction of the image that the component covers, so a class's top box is its largest component.
    """
    label_map, detections = labels.cpu().numpy(), []
    for label in classes.tolist():
        components = find_components(label_map == label + 1)[:limit]
        image_boxes = boxes.rescale_boxes(components[:, :4], (label_map.shape[1], label_map.shape[0]), size)
        scores = components[:, 4] / label_map.size
        detections.append(Detections(image_boxes, scores, torch.full((len(components),), label)))
    return Detections.join(detections)
