"""Resizing, normalization and quantization of saliency maps and label maps."""

from torch import Tensor
from torch.nn.functional import interpolate

from micl.structures import Localization


def resize_bilinear(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resizes `maps` (K, h, w) to float32 (K, *shape)."""
    return interpolate(maps[:, None].float(), shape, mode="bilinear")[:, 0]


def resize_nearest(labels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resizes `labels` (B, h, w) to (B, *shape), and keeps their dtype."""
    return interpolate(labels[:, None].float(), shape, mode="nearest-exact")[:, 0].to(labels.dtype)


def resize_localization(localization: Localization, grid_size: int) -> Localization:
    """Resizes the label map and the saliency maps to (grid_size, grid_size), for a different backbone."""
    grid = (grid_size, grid_size)
    if localization.labels.shape == localization.saliency.shape[1:] == grid:
        return localization
    saliency = resize_bilinear(localization.saliency, grid).round().byte()
    return Localization(localization.detections, resize_nearest(localization.labels[None], grid)[0], saliency)


def normalize_by_max(maps: Tensor) -> Tensor:
    """Divides each of `maps` (..., H, W) by its maximum."""
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=1e-12)


def quantize_maps(maps: Tensor) -> Tensor:
    """Converts `maps` (K, h, w) to uint8 for `Localization`: negative values become 0, each maximum 255."""
    return (255 * normalize_by_max(maps.clamp(min=0))).round().byte()
