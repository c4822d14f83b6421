"""VOC AP on the ground-truth boxes of VOC07 test, with 100 synthetic detections per image."""

from collections.abc import Iterator

import numpy as np
import torch
from benchmarks.harness import Comparison, Options
from benchmarks.isolation import IsolatedBaseline

from micl.data.voc import VOC
from micl.evaluation.metrics import score_detections
from micl.structures import Detections, Photo
from micl.truth import Truth

BOXES_PER_IMAGE, JITTERED_COUNT, REPEAT_COUNT = 100, 30, 3
BASELINE = IsolatedBaseline("chainercv_voc.py", (("numpy", "six", "setuptools<70", "wheel"),))


def generate_comparisons(options: Options) -> Iterator[Comparison]:
    source = VOC(root=options.voc, train_split="test", eval_split=None)
    data = source.training()
    ground_truth, classes = source.truth(data), data.classes
    generator = torch.Generator().manual_seed(0)
    detections = [
        generate_detections(*entry, len(classes), generator)
        for entry in zip(data.photos, ground_truth, strict=True)
    ]
    detections = replace_scores_with_ranks(detections)
    columns = [
        [to_inclusive_boxes(entry.boxes) for entry in detections],
        [entry.labels.numpy() for entry in detections],
        [entry.scores.numpy() for entry in detections],
        [to_inclusive_boxes(entry.boxes) for entry in ground_truth],
        [entry.labels.numpy() for entry in ground_truth],
        [entry.difficult.numpy() for entry in ground_truth],
    ]

    def compute_ap(case: dict) -> np.ndarray:
        metrics = score_detections(detections, ground_truth, classes, case["eleven_point"], coco=False)
        return np.array(list(metrics["ap"].values())) / 100

    for metric_name, eleven_point, check in (
        ("11-point", True, check_eleven_point),
        ("area", False, check_area),
    ):
        cases = [{"columns": columns, "eleven_point": eleven_point}] * REPEAT_COUNT
        step = f"VOC AP, {metric_name}, {len(detections):,} images x {BOXES_PER_IMAGE} boxes"
        yield Comparison(step, "chainercv", compute_ap, BASELINE, cases, check, target_speedup=10)


def check_area(candidate: list[np.ndarray], baseline: list[dict]) -> tuple[bool, str]:
    error = np.abs(np.stack(candidate) - [result["ap"] for result in baseline]).max()
    return error <= 1e-6, f"AP within {error:.0e}"


def check_eleven_point(candidate: list[np.ndarray], baseline: list[dict]) -> tuple[bool, str]:
    """The baseline's recall grid steps by a float 0.1, so it misses recalls of exactly 0.3, 0.6 and 0.7."""
    exact = [
        np.mean([np.nan_to_num(precision)[recall >= step / 10].max(initial=0) for step in range(11)])
        for precision, recall in baseline[0]["curves"]
    ]
    error, grid_errors = np.abs(np.stack(candidate) - exact).max(), np.abs(candidate[0] - baseline[0]["ap"])
    return error <= 1e-6, (
        f"AP within {error:.0e} of its curves at recall k/10; its float grid changes "
        f"{(grid_errors > 1e-6).sum()} of {len(grid_errors)} classes, by up to {grid_errors.max():.0e}"
    )


def generate_detections(
    image_info: Photo, ground_truth: Truth, class_count: int, generator: torch.Generator
) -> Detections:
    """Returns random boxes, and jittered ground-truth boxes whose score decreases with the jitter."""

    def sample_uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator)

    object_indices = torch.randint(len(ground_truth.labels), (JITTERED_COUNT,), generator=generator)
    boxes, jitter = ground_truth.boxes[object_indices], sample_uniform(JITTERED_COUNT)
    extents = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    jittered = boxes + jitter[:, None] * extents * (sample_uniform(JITTERED_COUNT, 4) - 0.5)
    count = BOXES_PER_IMAGE - JITTERED_COUNT
    random_boxes = (sample_uniform(count, 2, 2).sort(1).values * torch.tensor(image_info.size)).flatten(1)
    return Detections(
        torch.cat([jittered, random_boxes]).round(),
        torch.cat([(1 - jitter) * sample_uniform(JITTERED_COUNT) ** 8, 0.3 * sample_uniform(count) ** 8]),
        torch.cat(
            [ground_truth.labels[object_indices], torch.randint(class_count, (count,), generator=generator)]
        ),
    )


def replace_scores_with_ranks(detections: list[Detections]) -> list[Detections]:
    """Removes ties, because the baseline's unstable sort makes its result on ties arbitrary."""
    ranks = Detections.join(detections).scores.argsort().argsort()
    scores = (ranks / len(ranks)).split(BOXES_PER_IMAGE)
    return [
        Detections(entry.boxes, image_scores, entry.labels)
        for entry, image_scores in zip(detections, scores, strict=True)
    ]


def to_inclusive_boxes(boxes: torch.Tensor) -> np.ndarray:
    """Converts to the baseline's convention, in which the right and bottom edges are inclusive."""
    return (boxes - torch.tensor([0, 0, 1, 1])).numpy()
