"""RoI pooling with its backward pass, at Fast R-CNN's size, on Selective Search boxes."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmarks.harness import Comparison, Options
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torchvision.ops import roi_align, roi_pool

from micl.data.images import open_image
from micl.ops.pooling import box_average, roi_max_pool
from micl.proposals.search import SelectiveSearch

ROI_COUNT, CHANNELS, SHORT_SIDE, STRIDE = 2000, 512, 600, 16
CHECK_STRIDE = 20
"""An output takes 200 MB, so the check uses every 20th RoI, and the whole gradient."""

Case = tuple[Tensor, Tensor]
Result = tuple[Tensor, Tensor]


def generate_comparisons(options: Options) -> Iterator[Comparison]:
    paths = sorted((options.voc / "JPEGImages").glob("*.jpg"))[-(options.image_count or 3) :]
    cases = [make_case(path) for path in paths]
    sizes = f"{ROI_COUNT:,} x {CHANNELS}"

    gradient = torch.rand(ROI_COUNT, CHANNELS, 7, 7)
    candidate, baseline = (partial(run_forward_backward, pool, gradient) for pool in (roi_max_pool, roi_pool))
    yield Comparison(
        f"RoI max pooling, {sizes} x 7 x 7",
        "`roi_pool`",
        candidate,
        baseline,
        cases,
        check_equal,
        target_speedup=5,
    )

    # The adaptive `sampling_ratio` is the one that estimates the mean. 2 is what detectors use for speed.
    for size, samples in ((1, -1), (7, -1), (7, 2)):
        gradient = torch.rand(ROI_COUNT, CHANNELS, size, size)
        candidate = partial(
            run_forward_backward, roi_average_pool, gradient.contiguous(memory_format=torch.channels_last)
        )
        baseline = partial(
            run_forward_backward, partial(roi_align, sampling_ratio=samples, aligned=True), gradient
        )
        name = "`roi_align`, " + ("adaptive" if samples < 0 else f"{samples} x {samples} samples")
        yield Comparison(
            f"RoI average pooling, {sizes} x {size} x {size}",
            name,
            candidate,
            baseline,
            cases,
            check_close,
            10,
        )
    yield from generate_scaling_comparisons(cases[0])


def generate_scaling_comparisons(case: Case) -> Iterator[Comparison]:
    """Compares one call on ten times the RoIs with ten calls. A speedup of at least 1 means linear cost."""
    cases = [(case[0][:, :64], case[1].repeat(10, 1))] * 5
    for name, pool, layout in (
        ("max", roi_max_pool, torch.contiguous_format),
        ("average", roi_average_pool, torch.channels_last),
    ):
        gradient = torch.rand(10 * ROI_COUNT, 64, 7, 7).contiguous(memory_format=layout)
        single_call, chunked = (
            partial(runner, pool, gradient) for runner in (run_forward_backward, run_in_ten_chunks)
        )
        step = f"RoI {name} pooling, {10 * ROI_COUNT:,} x 64 x 7 x 7"
        yield Comparison(step, "micl, in ten calls", single_call, chunked, cases, check_equal)


def run_in_ten_chunks(pool: Callable[..., Tensor], gradient: Tensor, case: Case) -> Result:
    chunks = zip(gradient.chunk(10), case[1].chunk(10), strict=True)
    values, gradients = zip(
        *(run_forward_backward(pool, chunk_gradient, (case[0], rois)) for chunk_gradient, rois in chunks),
        strict=True,
    )
    return torch.cat(values), torch.stack(gradients).sum(0)


def make_case(path: Path) -> Case:
    """Returns a smooth random feature map that is half zeros, as after a ReLU, and the image's proposals."""
    image = open_image(path)
    scale = SHORT_SIDE / min(image.size)
    boxes = torch.from_numpy(SelectiveSearch("quality")(np.asarray(image))) * scale
    rois = torch.cat([torch.zeros(ROI_COUNT, 1), boxes[torch.arange(ROI_COUNT) % len(boxes)]], 1)
    width, height = (int(np.ceil(side * scale / STRIDE)) + 4 for side in image.size)
    noise = torch.randn(1, CHANNELS, height, width, generator=torch.Generator().manual_seed(0))
    return avg_pool2d(noise, 5, 1).relu(), rois


def roi_average_pool(features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
    pooled = box_average(features.permute(0, 2, 3, 1), rois[None, :, 1:] * scale, size)
    return pooled.squeeze(0).permute(0, 3, 1, 2)


def run_forward_backward(pool: Callable[..., Tensor], gradient: Tensor, case: Case) -> Result:
    features = case[0].detach().requires_grad_()
    pooled = pool(features, case[1], gradient.shape[-1], 1 / STRIDE)
    return pooled.detach()[::CHECK_STRIDE].clone(), *torch.autograd.grad(pooled, features, gradient)


def compute_relative_errors(candidate: list[Result], baseline: list[Result]) -> list[float]:
    """Returns the maximum relative L2 error over the cases, of the values and of the gradients."""
    pairs = list(zip(candidate, baseline, strict=True))
    return [max(float((a[index] - b[index]).norm() / b[index].norm()) for a, b in pairs) for index in (0, 1)]


def check_equal(candidate: list[Result], baseline: list[Result]) -> tuple[bool, str]:
    values, gradients = compute_relative_errors(candidate, baseline)
    return values == 0 and gradients < 1e-4, f"values differ by {values:.0g}, gradients by {gradients:.0g}"


def check_close(candidate: list[Result], baseline: list[Result]) -> tuple[bool, str]:
    """`roi_align` samples an interpolated map, so it only approximates the exact mean over cells."""
    values, gradients = compute_relative_errors(candidate, baseline)
    return max(values, gradients) < 0.2, f"values differ by {values:.0%}, gradients by {gradients:.0%}"
