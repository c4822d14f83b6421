"""Frozen DINOv2-S against timm's float32 forward pass, one image at a time. Needs only torch and timm."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import timm
import torch
from benchmarks.harness import Comparison, Options, SkippedComparison
from torch import Tensor

from micl.backbones.dinov2 import DinoV2
from micl.backbones.frozen import Encoder, resize_to_square
from micl.data.images import open_image

BACKBONE = DinoV2("vit_small_patch14_reg4_dinov2.lvd142m", size=378, layers=(8, 12))
IMAGE_COUNT = 20
TOLERANCES = {torch.float32: 1e-4, torch.int16: 3e-3}
"""The maximum relative L2 error of any image."""
BFLOAT16_MARGIN = 1.25
"""The bfloat16 error depends on the image, so its tolerance is this multiple of timm's bfloat16 error."""


def generate_comparisons(options: Options) -> Iterator[Comparison | SkippedComparison]:
    torch.manual_seed(0)
    vit, cases = build_reference_vit(options.weights), load_cases(options)
    for dtype, target_speedup in ((torch.float32, 1), (torch.int16, 2), (torch.bfloat16, 2.5)):
        step = f"DINOv2-S, {BACKBONE.size} x {BACKBONE.size}, {str(dtype).removeprefix('torch.')}"
        if dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported():
            yield SkippedComparison(step, "timm, float32", "this CPU has no bfloat16")
            continue
        encoder = BACKBONE.build(pretrained=False)
        encoder.vit.load_state_dict(vit.state_dict())
        candidate = partial(run_encoder, encoder.place(torch.device("cpu"), dtype))
        tolerance = TOLERANCES.get(dtype) or BFLOAT16_MARGIN * compute_bfloat16_error(vit, cases)
        yield Comparison(
            step,
            "timm, float32",
            candidate,
            partial(run_reference_vit, vit),
            cases,
            partial(check_features, tolerance),
            target_speedup,
        )


def build_reference_vit(weights: str | None) -> Any:
    """Returns timm's model at a fixed size, so that it does not resize its position embedding per image."""
    source = {} if weights in (None, "random") else {"pretrained_cfg_overlay": {"file": weights}}
    vit = timm.create_model(BACKBONE.name, weights != "random", img_size=BACKBONE.size, **source)
    if weights == "random":
        # Initial LayerScale values are near zero, which would hide errors in the blocks.
        for name, parameter in vit.named_parameters():
            if name.endswith("gamma"):
                torch.nn.init.uniform_(parameter, 0.1, 1)
    return vit.eval()


def load_cases(options: Options) -> list[Tensor]:
    """Returns VOC images, or random pixels without --voc. The time does not depend on the content."""
    count, size = options.image_count or IMAGE_COUNT, BACKBONE.size
    if options.voc is None:
        return list(torch.randint(256, (count, 1, size, size, 3), dtype=torch.uint8).movedim(-1, 2))
    paths = sorted((options.voc / "JPEGImages").glob("*.jpg"))[-count:]
    return [resize_to_square([open_image(path)], size) for path in paths]


@torch.inference_mode()
def run_encoder(encoder: Encoder, pixels: Tensor) -> Tensor:
    """Returns the patch features. The class token and its attention are also computed and timed."""
    return encoder(pixels)[:, 1:, :-1]


@torch.inference_mode()
def run_reference_vit(vit: Any, pixels: Tensor) -> Tensor:
    mean, std = (torch.tensor(vit.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    indices = [layer - 1 for layer in BACKBONE.layers]
    inputs = ((pixels / 255 - mean) / std).to(vit.cls_token.dtype)
    layers = vit.forward_intermediates(inputs, indices, norm=True, output_fmt="NLC", intermediates_only=True)
    return torch.cat(layers, -1)


def compute_max_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    return max(float((a - b).norm() / b.norm()) for a, b in zip(actual, expected, strict=True))


def compute_bfloat16_error(vit: Any, cases: list[Tensor]) -> float:
    """Returns timm's error in pure bfloat16. Autocast would keep the residual stream in float32."""
    actual, expected = (
        [run_reference_vit(model, pixels) for pixels in cases] for model in (deepcopy(vit).bfloat16(), vit)
    )
    return compute_max_error(actual, expected)


def check_features(tolerance: float, candidate: list[Tensor], baseline: list[Tensor]) -> tuple[bool, str]:
    error = compute_max_error(candidate, baseline)
    return (
        error < tolerance,
        f"features differ by {error:.1e} of their norm, where {tolerance:.1e} is allowed",
    )
