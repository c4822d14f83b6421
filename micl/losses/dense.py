"""Box regression losses of the dense head. Each returns one value per patch."""

import torch
from torch import Tensor


def distance_loss(log_ltrb: Tensor, centers: Tensor, targets: Tensor) -> Tensor:
    """Returns the L1 error (...) of `log_ltrb` (..., 4) for patch `centers` (..., 2) and boxes (..., 4).

    The error is taken on log(1 + distance), which limits the influence of a few wrong target boxes.
    """
    distances = torch.cat([centers - targets[..., :2], targets[..., 2:] - centers], -1)
    return (log_ltrb - distances.clamp(min=-0.7).log1p()).abs().sum(-1)


def uncertainty_loss(log_scale: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
    """Returns the Laplace negative log-likelihood (...) of the edge errors. All arguments are (..., 4).

    Only `log_scale` receives a gradient.
    """
    return ((boxes.detach() - targets).abs() * (-log_scale).exp() + log_scale).mean(-1)
