"""Selective Search on VOC07 val images. micl's implementation was tuned on train."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from benchmarks.harness import Comparison, Options
from benchmarks.isolation import IsolatedBaseline
from torch import Tensor

from micl.data.images import open_image
from micl.data.voc import VOC
from micl.ops.boxes import iou, rescale_boxes
from micl.proposals.search import SelectiveSearch

IMAGE_COUNT, LARGE_IMAGE_COUNT = 120, 10
LARGE_SIZE = (4000, 3000)
BASELINE = IsolatedBaseline("opencv_search.py", (("opencv-contrib-python-headless",),))

Proposals = list[np.ndarray] | list[Tensor]


def generate_comparisons(options: Options) -> Iterator[Comparison]:
    cv2.setNumThreads(options.thread_count)
    voc = VOC(root=options.voc, train_split="val", eval_split=None)
    val, count = voc.training(), options.image_count or IMAGE_COUNT
    subset = slice(None, None, max(len(val) // count, 1))
    val = replace(val, photos=val.photos[subset][:count], tags=val.tags[subset][:count])
    object_boxes = [ground_truth.boxes[~ground_truth.difficult] for ground_truth in voc.truth(val)]
    cases = [np.asarray(open_image(image_info.path)) for image_info in val.photos]
    fast, check = SelectiveSearch("fast"), partial(check_recall, object_boxes)
    yield Comparison(
        f"Selective Search, fast, {len(cases)} images", "OpenCV", fast, BASELINE, cases, check, 10
    )

    quality, check = SelectiveSearch("quality"), partial(check_higher_iou, object_boxes)
    yield Comparison("Selective Search, quality", "micl, fast", quality, fast, cases, check)

    # Each case holds an image at both sizes.
    paired_cases = [(cv2.resize(pixels, LARGE_SIZE), pixels) for pixels in cases[:LARGE_IMAGE_COUNT]]
    yield Comparison(
        f"Selective Search, fast, {LARGE_SIZE[0]} x {LARGE_SIZE[1]}",
        "micl, at VOC's size",
        lambda case: rescale_boxes(torch.from_numpy(fast(case[0])), LARGE_SIZE, case[1].shape[1::-1]),
        lambda case: fast(case[1]),
        paired_cases,
        partial(check_similar_iou, object_boxes[:LARGE_IMAGE_COUNT]),
    )


class ProposalMetrics(NamedTuple):
    recall_50: float
    recall_70: float
    recall_90: float
    best_iou: float
    box_count: float


def compute_metrics(object_boxes: list[Tensor], proposals: Proposals) -> ProposalMetrics:
    pairs = zip(object_boxes, proposals, strict=True)
    best_ious = torch.cat(
        [iou(targets[:, None], torch.as_tensor(boxes)).amax(1) for targets, boxes in pairs]
    ).numpy()
    recalls = ((best_ious >= threshold).mean() for threshold in (0.5, 0.7, 0.9))
    return ProposalMetrics(*recalls, best_ious.mean(), np.mean([len(boxes) for boxes in proposals]))


def format_metrics(object_boxes: list[Tensor], candidate: ProposalMetrics, baseline: ProposalMetrics) -> str:
    names = ("recall at 0.5", "at 0.7", "at 0.9", "mean best IoU")
    comparisons = ", ".join(
        f"{name} {a:.3f} / {b:.3f}" for name, a, b in zip(names, candidate, baseline, strict=False)
    )
    boxes = f"boxes {candidate.box_count:,.0f} / {baseline.box_count:,.0f}"
    return f"{sum(map(len, object_boxes))} objects, micl / baseline: {comparisons}, {boxes}"


def check_recall(object_boxes: list[Tensor], *proposal_sets: Proposals) -> tuple[bool, str]:
    """Checks that recall at IoU 0.5 and 0.7 is at most 0.01 below the baseline's, with no more boxes."""
    candidate, baseline = (compute_metrics(object_boxes, proposals) for proposals in proposal_sets)
    shortfall = max(baseline.recall_50 - candidate.recall_50, baseline.recall_70 - candidate.recall_70)
    passed = bool(shortfall <= 0.01 and candidate.box_count <= baseline.box_count)
    return passed, format_metrics(object_boxes, candidate, baseline)


def check_higher_iou(object_boxes: list[Tensor], *proposal_sets: Proposals) -> tuple[bool, str]:
    candidate, baseline = (compute_metrics(object_boxes, proposals) for proposals in proposal_sets)
    return bool(candidate.best_iou > baseline.best_iou), format_metrics(object_boxes, candidate, baseline)


def check_similar_iou(object_boxes: list[Tensor], *proposal_sets: Proposals) -> tuple[bool, str]:
    """Compares IoU with the ground truth, since a change of one gray level already alters many proposals."""
    candidate, baseline = (compute_metrics(object_boxes, proposals) for proposals in proposal_sets)
    passed = bool(candidate.best_iou > baseline.best_iou - 0.03)
    return passed, format_metrics(object_boxes, candidate, baseline)
