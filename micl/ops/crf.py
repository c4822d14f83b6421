"""The fully connected CRF of Krähenbühl and Koltun (2011)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from micl.errors import InputError
from micl.ops.lattice import PermutohedralLattice, compute_lattice_coordinates

_MIN_GAUSSIAN_SIGMA = 0.26
"""Below this sigma, a neighbor's weight is under 0.001 of the center's, so the filter is the identity."""


@dataclass(frozen=True)
class DenseCRF:
    """Mean-field inference with Potts costs. Spatial sigmas are in cells of the input grid."""

    steps: int
    bilateral_weight: float
    bilateral_xy: float
    bilateral_rgb: float
    gaussian_weight: float
    gaussian_xy: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_sigma = name.endswith(("_xy", "_rgb"))
            if not (value > 0 if is_sigma else value >= 0):
                expected = "greater than 0" if is_sigma else "at least 0"
                raise InputError(f"The CRF parameter {name}={value} must be {expected}.")

    @torch.no_grad()
    def __call__(self, log_probs: Tensor, pixels: Tensor) -> Tensor:
        """Returns float32 marginals (B, K, H, W) for `log_probs` (B, K, H, W) and `pixels` (B, 3, H, W).

        `pixels` range from 0 to 255.
        """
        if log_probs.ndim != 4 or pixels.shape != (len(log_probs), 3, *log_probs.shape[2:]):
            raise ValueError(
                "Expected log_probs (B, K, H, W) and pixels (B, 3, H, W), "
                f"got {tuple(log_probs.shape)} and {tuple(pixels.shape)}."
            )
        if not self.steps or not log_probs.numel():
            return log_probs.float().softmax(1)
        height, width = log_probs.shape[2:]
        x = torch.arange(width, device=pixels.device).view(1, 1, -1)
        y = torch.arange(height, device=pixels.device).view(1, -1, 1)
        colors = (pixels.float() / self.bilateral_rgb).unbind(1)
        bilateral_features = [x / self.bilateral_xy, y / self.bilateral_xy, *colors]
        bilateral_points = compute_lattice_coordinates(bilateral_features)
        gaussian_points = None
        if self.gaussian_weight and self.gaussian_xy >= _MIN_GAUSSIAN_SIGMA:
            gaussian_points = compute_lattice_coordinates([x / self.gaussian_xy, y / self.gaussian_xy])
        infer = self._infer_with_numba if log_probs.is_cpu else self._infer_with_torch
        return infer(log_probs.float().flatten(2), bilateral_points, gaussian_points).view(log_probs.shape)

    def _infer_with_numba(
        self, unary: Tensor, bilateral_points: Tensor, gaussian_points: Tensor | None
    ) -> Tensor:
        """Returns marginals (B, K, N) for the log probabilities `unary` (B, K, N), on the CPU.

        `bilateral_points` is (B, 5, N). `gaussian_points` is (1, 2, N), or None if that filter is the
        identity.
        """
        from micl.ops.crf_kernels import build_lattice, run_mean_field
        from micl.ops.jit import parallel_for

        self_weight = self.gaussian_weight if gaussian_points is None else 0
        gaussian_points = bilateral_points.new_empty(1, 2, 0) if gaussian_points is None else gaussian_points
        gaussian = build_lattice(gaussian_points[0].numpy(), float(self.gaussian_weight))
        marginals = unary.softmax(1).contiguous()
        arguments = float(self.bilateral_weight), gaussian, float(self_weight), self.steps
        points = bilateral_points.contiguous().numpy()
        parallel_for(run_mean_field, len(marginals), marginals.numpy(), points, *arguments)
        return marginals

    def _infer_with_torch(
        self, unary: Tensor, bilateral_points: Tensor, gaussian_points: Tensor | None
    ) -> Tensor:
        """Equivalent to `_infer_with_numba`, on any device and for the whole batch at once."""
        bilateral = PermutohedralLattice(bilateral_points, self.bilateral_weight)
        if gaussian_points is not None:
            gaussian = PermutohedralLattice(gaussian_points.expand(len(unary), -1, -1), self.gaussian_weight)
        unary = unary.mT.contiguous()
        marginals = unary.softmax(2)
        for _ in range(self.steps):
            smoothed = self.gaussian_weight * marginals if gaussian_points is None else gaussian(marginals)
            marginals = (unary + smoothed + bilateral(marginals)).softmax(2)
        return marginals.mT.contiguous()
