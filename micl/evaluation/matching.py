"""Matches detections to ground truth for all images at once, without a loop over images.

The boxes of all images are concatenated, and labeled with the index of their (image, class) pair:
`image_index * class_count + class_index`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from micl.ops.boxes import iou
from micl.structures import PRESENT, Detections, TaggedPhotos
from micl.truth import Truth

IOU_THRESHOLD = 0.5
_NO_OBJECTS = Truth(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), torch.zeros(0, dtype=torch.bool))


def select_annotated_images(
    detections: Sequence[Detections], ground_truth: Sequence[Truth | None]
) -> tuple[list[Detections], list[Truth]]:
    """Drops the images whose ground truth is None, where a detection is neither correct nor incorrect."""
    if len(detections) != len(ground_truth):
        raise ValueError(
            f"detections has {len(detections)} images, but ground_truth has {len(ground_truth)}."
        )
    return (
        [entry for entry, truth in zip(detections, ground_truth, strict=True) if truth is not None],
        [truth for truth in ground_truth if truth is not None],
    )


def concatenate_detections(detections: Sequence[Detections], class_count: int) -> Detections:
    """Returns all boxes in image order, labeled by pair."""
    joined = Detections.join(detections).cpu()
    return replace(joined, labels=joined.labels + _compute_pair_offsets(detections, class_count))


def concatenate_ground_truth(ground_truth: Sequence[Truth | None], class_count: int) -> Truth:
    """Returns all objects, labeled and stably sorted by pair. An entry of None contributes no objects.

    The boxes are float64, so that an IoU of exactly 0.5 is not rounded.
    """
    entries = [truth or _NO_OBJECTS for truth in ground_truth]
    labels = torch.cat([truth.labels for truth in (_NO_OBJECTS, *entries)])
    boxes = torch.cat([truth.boxes for truth in (_NO_OBJECTS, *entries)])
    difficult = torch.cat([truth.difficult for truth in (_NO_OBJECTS, *entries)])
    pairs, order = (labels + _compute_pair_offsets(entries, class_count)).sort(stable=True)
    return Truth(boxes[order].double(), pairs, difficult[order])


def _compute_pair_offsets(entries: Sequence[Detections] | Sequence[Truth], class_count: int) -> Tensor:
    box_counts = torch.tensor([entry.labels.shape[0] for entry in entries], dtype=torch.int64)
    return (torch.arange(len(entries)) * class_count).repeat_interleave(box_counts)


def find_present_pairs(data: TaggedPhotos) -> Tensor:
    """Returns the ascending indices of the pairs whose tag is PRESENT."""
    return (data.tags.flatten() == PRESENT).nonzero()[:, 0]


def remove_difficult(objects: Truth) -> Truth:
    keep = ~objects.difficult
    return Truth(objects.boxes[keep], objects.labels[keep], objects.difficult[keep])


def find_candidate_matches(keys: Tensor, sorted_keys: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the indices (i, j) of all `keys[i] == sorted_keys[j]`, in batches without a repeated `i`.

    Batch k has the k-th match of each key, so memory stays linear in the number of boxes.
    """
    key_indices, sorted_indices = torch.arange(len(keys)), torch.searchsorted(sorted_keys, keys)
    padded_keys = torch.cat([sorted_keys, sorted_keys.new_tensor([-1])])
    while len(equal := (padded_keys[sorted_indices] == keys[key_indices]).nonzero()[:, 0]):
        key_indices, sorted_indices = key_indices[equal], sorted_indices[equal]
        yield key_indices, sorted_indices
        sorted_indices = sorted_indices + 1


def find_best_matches(detections: Detections, objects: Truth) -> tuple[Tensor, Tensor]:
    """Returns each detection's highest IoU within its pair, and that object's index or -1, each (N,).

    The first object wins a tie.
    """
    best_ious = torch.zeros(len(detections), dtype=torch.float64)
    best_indices = torch.full((len(detections),), -1)
    for box_indices, object_indices in find_candidate_matches(detections.labels, objects.labels):
        ious = iou(detections.boxes[box_indices].double(), objects.boxes[object_indices])
        improved = (ious > best_ious[box_indices]).nonzero()[:, 0]
        best_ious[box_indices[improved]] = ious[improved]
        best_indices[box_indices[improved]] = object_indices[improved]
    return best_ious, best_indices


def select_top_boxes(detections: Detections, pairs: Tensor) -> Detections:
    """Returns the top-scoring box of each of `pairs`, or an empty box with score -inf if it has none."""
    padding = Detections(torch.zeros(len(pairs), 4), torch.full((len(pairs),), -torch.inf), pairs)
    return Detections.join([detections[torch.isin(detections.labels, pairs)], padding]).top_per_class()


def compute_class_means(values: Tensor, pairs: Tensor, class_count: int) -> Tensor:
    """Returns the (class_count,) float64 means of `values` by the class of `pairs`; NaN if there are none."""
    labels = pairs % class_count
    sums = torch.zeros(class_count, dtype=torch.float64).index_add_(0, labels, values.double())
    return sums / labels.bincount(minlength=class_count)
