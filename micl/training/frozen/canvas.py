"""The target image of copy-paste augmentation, with per-pixel class and instance maps."""

import cv2
import numpy as np
from PIL import Image

from micl.structures import BACKGROUND
from micl.training.frozen.dense_targets import NO_INSTANCE, DenseTargets, downsample_labels

WIDTH, HEIGHT = 512, 400
MIN_VISIBLE_FRACTION = 0.4
"""An instance with a smaller visible fraction is assigned no patches."""


class Canvas:
    def __init__(self, image: Image.Image, targets: DenseTargets, side: int) -> None:
        """Resizes `image` and its `targets`, which are on a grid of `side` x `side`, to WIDTH x HEIGHT."""
        size, self.side, self.negative_weights = (WIDTH, HEIGHT), side, targets.negative_weights
        self.pixels = np.array(image.resize(size, Image.Resampling.BILINEAR))
        self.labels = _resize_nearest(targets.labels.reshape(side, side), size)
        self.instance_ids = _resize_nearest(targets.instance_ids.reshape(side, side), size)
        self.boxes, self.classes = list(targets.boxes * np.tile(size, 2) / side), list(targets.classes)
        self.full_areas = list(self._count_visible_pixels())

    def _count_visible_pixels(self) -> np.ndarray:
        return np.bincount(self.instance_ids.ravel() + 1, minlength=len(self.boxes) + 1)[1:]

    def paste(self, crop: np.ndarray, label: int, left: int, top: int) -> None:
        """Composites the RGBA `crop` over the canvas as an instance of class `label`, and clips it."""
        full_area = int((crop[..., 3] > 127).sum())
        crop = crop[max(0, -top) : max(0, HEIGHT - top), max(0, -left) : max(0, WIDTH - left)]
        left, top, mask = max(0, left), max(0, top), crop[..., 3] > 127
        if not mask.any():
            return
        window = np.s_[top : top + mask.shape[0], left : left + mask.shape[1]]
        alpha = crop[..., 3:] / np.float32(255)
        self.pixels[window] = self.pixels[window] * (1 - alpha) + crop[..., :3] * alpha
        self.labels[window][mask], self.instance_ids[window][mask] = label + 1, len(self.boxes)
        self.boxes.append(_compute_bounding_box(mask) + np.array([left, top, left, top]))
        self.classes.append(label)
        self.full_areas.append(full_area)

    def build_targets(self) -> DenseTargets:
        """Returns the targets on the patch grid. An occluded instance's box covers its visible pixels."""
        side, boxes = self.side, np.array(self.boxes, np.float32).reshape(-1, 4)
        visible_areas = self._count_visible_pixels()
        for index in np.flatnonzero((visible_areas > 0) & (visible_areas < self.full_areas)):
            visible_box = _compute_bounding_box(self.instance_ids == index)
            boxes[index, :2] = np.maximum(boxes[index, :2], visible_box[:2])
            boxes[index, 2:] = np.minimum(boxes[index, 2:], visible_box[2:])
        boxes *= np.tile([side / WIDTH, side / HEIGHT], 2)
        labels, instance_ids = (
            downsample_labels(_resize_nearest(grid, (2 * side, 2 * side)), side, background).ravel()
            for grid, background in ((self.labels, BACKGROUND), (self.instance_ids, NO_INSTANCE))
        )
        # NO_INSTANCE indexes the appended False.
        is_visible = np.append(visible_areas >= MIN_VISIBLE_FRACTION * np.array(self.full_areas), False)
        instance_ids = np.where(is_visible[instance_ids], instance_ids, NO_INSTANCE)
        return DenseTargets(
            labels, instance_ids, boxes, np.array(self.classes, np.int64), self.negative_weights
        )


def _resize_nearest(grid: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(grid.astype(np.int16), size, interpolation=cv2.INTER_NEAREST_EXACT)


def _compute_bounding_box(mask: np.ndarray) -> np.ndarray:
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return np.array([left, top, left + width, top + height])
