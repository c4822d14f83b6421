"""The training targets of a `DenseHead`: the assignment of an image's patches to instances."""

from dataclasses import dataclass

import numpy as np

from micl.ops.boxes import compute_cell_centers
from micl.structures import Detections

CENTER_FRACTION = 0.5
"""A box that contains no mask patch of its class is assigned this central fraction of its sides."""
NO_INSTANCE = -1


@dataclass(frozen=True)
class DenseTargets:
    """N patches and M instances, in NumPy arrays, which are compact and fast to index."""

    labels: np.ndarray
    """(N,): a flattened label map. A patch is never a negative for the class that it has here."""
    instance_ids: np.ndarray
    """(N,): the index of each patch's instance, or NO_INSTANCE."""
    boxes: np.ndarray
    """(M, 4), in cells."""
    classes: np.ndarray
    """(M,)"""
    negative_weights: np.ndarray
    """(C,): per class, the loss weight of the patches outside its instances and its mask."""

    @staticmethod
    def from_detections(
        detections: Detections, labels: np.ndarray, negative_weights: np.ndarray
    ) -> "DenseTargets":
        """Assigns to each box, in cells, the patches in it that have its class in the square map `labels`.

        A patch in several boxes goes to the box in which it is most central.
        """
        boxes, classes = detections.boxes.numpy(), detections.labels.numpy()
        centers, labels = compute_cell_centers(len(labels)).numpy(), labels.ravel()
        top_left, bottom_right = boxes[:, None, :2], boxes[:, None, 2:]
        distances = (abs(2 * centers - top_left - bottom_right) / (bottom_right - top_left + 0.5)).max(2)
        in_mask = (distances <= 1) & (labels == classes[:, None] + 1)
        in_center = distances <= distances.min(1, keepdims=True).clip(min=CENTER_FRACTION)
        costs = np.where(np.where(in_mask.any(1, keepdims=True), in_mask, in_center), distances, np.inf)
        instance_ids = np.vstack([np.full(len(labels), np.finfo(np.float32).max), costs]).argmin(0) - 1
        return DenseTargets(labels, instance_ids.astype(np.int16), boxes, classes, negative_weights)


def downsample_labels(labels: np.ndarray, side: int, background: int) -> np.ndarray:
    """Downsamples a square map, by an integer factor, to (side, side).

    Each block gives its most frequent value other than `background`, so that small objects are preserved.
    """
    factor = len(labels) // side
    blocks = labels.reshape(side, factor, side, factor).swapaxes(1, 2).reshape(side, side, -1)
    counts = (blocks[..., None] == blocks[..., None, :]).sum(-1) * (blocks != background)
    return np.take_along_axis(blocks, counts.argmax(-1)[..., None], -1)[..., 0]
