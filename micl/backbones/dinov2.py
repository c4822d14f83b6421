"""Frozen DINOv2 (Oquab et al., 2023), with the weights and blocks of timm."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from micl.backbones.frozen import Encoder
from micl.backbones.pretrained import create_timm_model
from micl.errors import InputError

PATCH = 14


@dataclass(frozen=True)
class DinoV2:
    name: str
    size: int
    """Each image or tile is resized to `size` x `size` pixels, so all have the same grid and cost."""
    layers: tuple[int, ...]
    """The one-based indices of the blocks whose outputs are concatenated."""

    def __post_init__(self) -> None:
        if self.size <= 0 or self.size % PATCH:
            raise InputError(f"backbone.size={self.size} must be a positive multiple of {PATCH}.")

    def build(self, pretrained: bool = True) -> "DinoV2Encoder":
        vit = create_timm_model(self.name, pretrained, img_size=self.size)
        if not self.layers or not set(self.layers) <= set(range(1, len(vit.blocks) + 1)):
            raise InputError(
                f"backbone.layers={list(self.layers)} must list blocks from 1 to {len(vit.blocks)}, the "
                f"depth of {self.name}."
            )
        return DinoV2Encoder(vit, self.layers).eval().requires_grad_(False)


class DinoV2Encoder(Encoder):
    """The saliency channel is the class token's attention to each patch in the last block."""

    mean: Tensor
    std: Tensor

    def __init__(self, vit: Any, layers: tuple[int, ...]) -> None:
        super().__init__()
        vit.blocks = vit.blocks[: max(layers)]
        for block in vit.blocks:
            if isinstance(block.mlp.act, nn.GELU):
                block.mlp.act = _InPlaceGELU()
        self.vit, self.layers = vit, layers
        self._int16_blocks: Callable[[slice, Tensor], Tensor] | None = None
        self.side = vit.patch_embed.grid_size[0]
        self.channels, self.top = vit.embed_dim * len(layers), vit.embed_dim
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(vit.pretrained_cfg[name])[:, None, None], False)

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        super().place(device, dtype)
        self._int16_blocks = None
        if dtype == torch.int16:
            # Imported here, because no other dtype needs numba, which is slow to import.
            from micl.backbones.integer.blocks import quantize_blocks

            self._int16_blocks = quantize_blocks(self.vit.blocks)
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        """Maps pixels (B, 3, size, size) uint8 to tokens (B, 1 + side², channels + 1)."""
        vit = self.vit
        x = vit._pos_embed(vit.patch_embed(((pixels - self.mean) / self.std).to(vit.cls_token.dtype)))
        outputs, last_block = [], vit.blocks[-1]
        for start, depth in pairwise(sorted({0, len(vit.blocks) - 1, *self.layers})):
            if depth == len(vit.blocks):
                attention = self._compute_cls_attention(last_block.attn, last_block.norm1(x))
            x = self._run_blocks(slice(start, depth), x)
            if depth in self.layers:
                outputs.append(vit.norm(x))
        tokens = torch.cat([*outputs, attention[..., None]], -1)
        return torch.cat([tokens[:, :1], tokens[:, vit.num_prefix_tokens :]], 1)

    def _run_blocks(self, block_range: slice, x: Tensor) -> Tensor:
        if self._int16_blocks:
            return self._int16_blocks(block_range, x)
        for block in list(self.vit.blocks)[block_range]:
            x = _add_scaled(x, block.attn(block.norm1(x)), block.ls1)
            x = _add_scaled(x, block.mlp(block.norm2(x)), block.ls2)
        return x

    def _compute_cls_attention(self, attn: Any, x: Tensor) -> Tensor:
        """Returns the class token's attention (B, tokens), averaged over heads, with a patch mean of 1."""
        weight, bias = attn.qkv.weight.chunk(3), attn.qkv.bias.chunk(3)
        query = nn.functional.linear(x[:, 0], weight[0], bias[0]).unflatten(-1, (attn.num_heads, -1))
        # Folding the query into the key weights avoids computing the keys. The key bias cancels in softmax.
        folded_query = torch.einsum("bhd,hdc->bhc", query, weight[1].unflatten(0, (attn.num_heads, -1)))
        prefix_count = self.vit.num_prefix_tokens
        attention = (folded_query @ x[:, prefix_count:].mT * attn.scale).softmax(-1).mean(1) * self.side**2
        return nn.functional.pad(attention, (prefix_count, 0))


class _InPlaceGELU(nn.GELU):
    """Its input is a block's largest tensor, and allocating an output costs more than the GELU itself."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(x)


def _add_scaled(x: Tensor, branch: Tensor, scale: Any) -> Tensor:
    """Returns `x + scale(branch)`, computed in one pass over memory."""
    return x + branch if isinstance(scale, nn.Identity) else torch.addcmul(x, branch, scale.gamma)
