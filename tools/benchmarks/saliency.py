"""RoI saliency aggregation (MICL Eq. 6) against the loop that the paper describes."""

from collections.abc import Iterator

import torch
from benchmarks.harness import Comparison, Options
from torch import Tensor
from torch.nn.functional import interpolate

from micl.saliency.roi import aggregate_roi_maps

Case = tuple[Tensor, Tensor, Tensor, tuple[int, int]]


def generate_comparisons(options: Options) -> Iterator[Comparison]:
    torch.manual_seed(0)
    for count, height, width in ((2000, 38, 50), (20000, 38, 50), (2000, 120, 158)):
        corners = (torch.rand(count, 2, 2) * torch.tensor([width, height])).long().sort(1).values
        boxes = corners.flatten(1) + torch.tensor([0, 0, 1, 1])
        cases = [(torch.rand(count, 7, 7), boxes, torch.rand(count), (height, width))] * 5
        step = f"RoI saliency, {count:,} RoIs on {height} x {width}"
        yield Comparison(
            step,
            "a loop over `interpolate`",
            lambda case: aggregate_roi_maps(*case),
            aggregate_in_loop,
            cases,
            check_values,
        )


def aggregate_in_loop(case: Case) -> Tensor:
    maps, boxes, scores, shape = case
    total = torch.zeros(shape)
    for roi_map, (x1, y1, x2, y2), score in zip(
        maps[:, None, None], boxes.tolist(), scores.tolist(), strict=True
    ):
        total[y1:y2, x1:x2].add_(interpolate(roi_map, (y2 - y1, x2 - x1), mode="bilinear")[0, 0], alpha=score)
    return total


def check_values(candidate: list[Tensor], baseline: list[Tensor]) -> tuple[bool, str]:
    difference = float((candidate[0] - baseline[0]).abs().max() / baseline[0].max())
    return difference < 1e-4, f"values differ by {difference:.0g}"
