"""Converts timm's transformer blocks to the layout of the int16 kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from micl.backbones.integer import kernels
from micl.backbones.integer.matmul import PANEL_WIDTH, allocate_panels, quantize_panel
from micl.ops.jit import parallel_for

_LAYERS = "norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"
_PARAMETERS = {"ls1.gamma", "ls2.gamma"} | {
    f"{name}.{parameter}" for name in _LAYERS for parameter in ("weight", "bias")
}


def quantize_blocks(blocks: Sequence[Any]) -> Callable[[slice, Tensor], Tensor] | None:
    """Returns a function that applies a slice of `blocks` to tokens (B, N, channels).

    Returns None if the kernels do not support the blocks' architecture.
    """
    if not all(map(is_supported_block, blocks)):
        return None
    return partial(_forward_batch, list(map(IntegerBlock, blocks)))


def is_supported_block(block: Any) -> bool:
    """Returns whether `block` has the architecture of DINOv2-S, B and L. DINOv2-g has a gated MLP."""
    return (
        dict(block.named_parameters()).keys() == _PARAMETERS
        and isinstance(block.mlp.act, nn.GELU)
        and block.mlp.fc1.out_features == block.mlp.fc2.in_features
        and block.attn.head_dim % PANEL_WIDTH == block.mlp.fc1.out_features % PANEL_WIDTH == 0
    )


class IntegerBlock:
    """One block's quantized weights, with the attention scale and LayerScale folded in."""

    def __init__(self, block: Any) -> None:
        attn, mlp = block.attn, block.mlp
        self.head_count = attn.num_heads
        output_scale = torch.tensor([attn.scale, 1, 1]).repeat_interleave(attn.qkv.in_features)
        self.pre_attention = _convert_norm(block.norm1), _quantize_linear(attn.qkv, output_scale)
        self.post_attention = (
            _quantize_linear(attn.proj, block.ls1.gamma),
            _convert_norm(block.norm2),
            _quantize_linear(mlp.fc1, 1),
            _quantize_linear(mlp.fc2, block.ls2.gamma),
        )


def _forward_batch(blocks: Sequence[IntegerBlock], block_range: slice, x: Tensor) -> Tensor:
    return torch.stack([_forward_image(blocks[block_range], tokens) for tokens in x])


def _forward_image(blocks: Sequence[IntegerBlock], tokens: Tensor) -> Tensor:
    """Applies `blocks` to one image's `tokens` (N, channels)."""
    token_count, channels = tokens.shape
    x = _to_panels(nn.functional.pad(tokens, (0, 0, 0, -token_count % PANEL_WIDTH))).numpy()
    mask = np.where(np.arange(len(x) * PANEL_WIDTH) < token_count, 0, -np.inf).astype(np.float32)
    qkv, attended = torch.empty(len(x), 3 * channels, PANEL_WIDTH).numpy(), torch.empty(x.shape).numpy()
    for block in blocks:
        parallel_for(kernels.project_qkv, len(x), x, *block.pre_attention, qkv)
        head_dim = channels // block.head_count
        parallel_for(kernels.compute_attention, block.head_count, qkv, head_dim, mask, attended)
        parallel_for(kernels.add_residual_branches, len(x), x, attended, *block.post_attention)
    return torch.from_numpy(x).mT.flatten(0, 1)[:token_count]


def _to_panels(matrix: Tensor) -> Tensor:
    """Rearranges `matrix` (N, depth) to (N / PANEL_WIDTH, depth, PANEL_WIDTH)."""
    return matrix.unflatten(0, (-1, PANEL_WIDTH)).mT.contiguous()


def _convert_norm(layer: nn.LayerNorm) -> kernels.Norm:
    return kernels.Norm(layer.weight.numpy(), layer.bias.numpy(), layer.eps)


def _quantize_linear(layer: nn.Linear, output_scale: Tensor | float) -> kernels.Linear:
    """Returns `layer` with int16 weights, and its outputs multiplied by `output_scale`."""
    weight = allocate_panels(layer.out_features // PANEL_WIDTH, layer.in_features)
    for index, panel in enumerate(_to_panels(layer.weight).numpy()):
        quantize_panel(panel, weight, index)
    torch.from_numpy(weight.scales).view(-1).mul_(output_scale)
    return kernels.Linear(weight, (layer.bias * output_scale).numpy())
