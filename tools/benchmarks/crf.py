"""The dense CRF on real images, with the sizes and parameters of SEC's loss and of its final masks."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks.harness import Comparison, Options
from benchmarks.isolation import IsolatedBaseline
from PIL import Image
from torch.nn.functional import interpolate

from micl.data.images import open_image
from micl.losses.sec import SECLoss
from micl.ops.crf import DenseCRF

MASK_CRF = DenseCRF(10, 10, 80, 13, 3, 3)
LOSS_CRF = replace(MASK_CRF, bilateral_xy=80 / 12, gaussian_xy=3 / 12)
BASELINE = IsolatedBaseline("densecrf.py", (("numpy", "pydensecrf2==1.1"),))

CONFIGURATIONS = [
    # CRF, (images, classes, height, width), active classes, batch count, target speedup
    (LOSS_CRF, (15, 21, 41, 41), 21, 8, 2),
    (LOSS_CRF, (15, 21, 41, 41), 4, 8, 2),
    (LOSS_CRF, (16, 21, 27, 27), 4, 8, None),
    (MASK_CRF, (1, 4, 375, 500), 4, 4, None),
    (replace(MASK_CRF, bilateral_xy=253, gaussian_xy=9.5), (1, 4, 1186, 1581), 4, 1, None),
]


def generate_comparisons(options: Options) -> Iterator[Comparison]:
    images = sorted((options.voc / "JPEGImages").glob("*.jpg"), reverse=True)[: options.image_count]
    torch.manual_seed(0)
    for crf, shape, active_count, batch_count, target_speedup in CONFIGURATIONS:
        indices = np.arange(batch_count * shape[0]).reshape(batch_count, -1) % len(images)
        cases = [make_case([images[index] for index in row], crf, shape, active_count) for row in indices]

        def check(
            candidate: list[np.ndarray], baseline: list[np.ndarray], cases: Any = cases
        ) -> tuple[bool, str]:
            labels, expected = np.concatenate(candidate).argmax(1), np.concatenate(baseline).argmax(1)
            initial_labels = np.concatenate([case["energies"] for case in cases]).argmin(1)
            equal, changed = (labels == expected).mean(), (initial_labels != expected).mean()
            return equal >= 0.98, f"{equal:.2%} of labels equal; the CRF changes {changed:.0%}"

        step = f"CRF, {' x '.join(map(str, shape))}, {active_count} active classes"
        yield Comparison(step, "pydensecrf2", run_crf, BASELINE, cases, check, target_speedup)
    cases = [make_case(images[:16], LOSS_CRF, (min(16, len(images)), 21, 27, 27), 4)] * 8
    step = f"SEC's losses and gradient, {' x '.join(map(str, cases[0]['energies'].shape))}, CRF included"

    def check_loss(candidate: list[torch.Tensor], baseline: list[np.ndarray]) -> tuple[bool, str]:
        expected = compute_constrain_loss(cases[0], lambda *_: torch.from_numpy(baseline[0]))
        difference = float((candidate[0] / expected - 1).abs().max())
        return difference < 0.02, f"constrain losses differ by {difference:.1%}"

    yield Comparison(step, "pydensecrf2, the CRF alone", compute_constrain_loss, BASELINE, cases, check_loss)


def make_case(paths: list[Path], crf: DenseCRF, shape: tuple[int, ...], active_count: int) -> dict[str, Any]:
    """Returns images with random smooth class scores.

    The scores ignore edges, so the CRF changes many labels.
    """
    pixels = [open_image(path).resize(shape[:1:-1], Image.Resampling.BILINEAR) for path in paths]
    logits = 2 * torch.randn(*shape[:2], 6, 6)
    logits[:, active_count:] -= 12
    log_probs = interpolate(logits, shape[2:], mode="bicubic").log_softmax(1)
    return {"parameters": asdict(crf), "energies": (-log_probs).numpy(), "pixels": np.stack(pixels)}


def run_crf(case: dict[str, Any]) -> np.ndarray:
    pixels = torch.from_numpy(case["pixels"]).permute(0, 3, 1, 2)
    return DenseCRF(**case["parameters"])(-torch.from_numpy(case["energies"]), pixels).numpy()


def compute_constrain_loss(case: dict[str, Any], crf: Any = LOSS_CRF) -> torch.Tensor:
    """Backpropagates all three SEC losses, and returns the one that depends on the CRF."""
    logits = (-torch.from_numpy(case["energies"])).requires_grad_()
    seeds = torch.randint(-1, 4, logits[:, 0].shape)
    tags = (torch.arange(logits.shape[1] - 1) < 3).expand(len(logits), -1).to(torch.int8)
    pixels = torch.from_numpy(case["pixels"]).permute(0, 3, 1, 2)
    losses = SECLoss(crf, 0.996, 0.999, 1, 1, 1)(logits, seeds, tags, pixels)
    sum(losses.values()).sum().backward()
    return losses["constrain"].detach()
