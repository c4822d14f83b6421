"""Adapts a user's `nn.Module` to the dense detector.

The module is built as `Head(in_channels, class_count, **keywords)`. Its `forward` maps standardized features
(B, N, in_channels) to the pair `logits` (B, N, class_count) and `regression` (B, N, 8). Training passes a
random sample of N patches, so the output for a patch must not depend on the others.
"""

import torch
from torch import Tensor, nn

from micl.config.components import Partial
from micl.errors import InputError
from micl.models.dense_head import REGRESSION_CHANNELS, DenseHead, DenseHeadConfig, MLPHead
from micl.models.patch_heads import PRIOR_LOGIT


class CustomHead(DenseHead):
    def __init__(self, build_module: Partial, channels: int, side: int, class_count: int) -> None:
        super().__init__(channels, side)
        self.module = build_module(channels, class_count)
        # The module's hidden features are not accessible, so RoI saliency reads its logits.
        self.classify = nn.Identity()

    def run_layers(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, regression = self.module(features)
        return logits.float(), logits + PRIOR_LOGIT, regression


def build_dense_head(
    config: DenseHeadConfig, custom_head: Partial | None, channels: int, side: int, class_count: int
) -> DenseHead:
    """Returns the user's head if there is one, and otherwise the MLP of `config`."""
    if custom_head is None:
        return MLPHead(config, channels, side, class_count)
    return CustomHead(custom_head, channels, side, class_count)


@torch.enable_grad()
def check_custom_head(build_module: Partial) -> None:
    """Raises `InputError` unless the module meets the interface, in one forward and backward pass."""
    name, batch_shape, channels, class_count = build_module.target.__name__, (2, 5), 384, 3
    expected_shapes = [(*batch_shape, class_count), (*batch_shape, REGRESSION_CHANNELS)]

    def make_error(problem: str) -> InputError:
        return InputError(
            f"training.head: {name} {problem}. A head is an nn.Module that is built as {name}(in_channels, "
            "class_count, **keywords), and maps features (B, N, in_channels) to logits (B, N, class_count) "
            f"and a regression (B, N, {REGRESSION_CHANNELS})."
        )

    if not issubclass(build_module.target, nn.Module):
        raise make_error("is not an nn.Module")
    try:
        with torch.random.fork_rng([]):
            module = build_module(channels, class_count)
            outputs = module(torch.randn(*batch_shape, channels))
    except Exception as error:  # The user's code can raise anything.
        raise make_error(
            f"fails with in_channels={channels} and class_count={class_count} ({error!r})"
        ) from error
    if not isinstance(outputs, tuple | list):
        raise make_error(f"returns a {type(outputs).__name__} instead of a pair of tensors")
    if (shapes := [tuple(getattr(output, "shape", ())) for output in outputs]) != expected_shapes:
        raise make_error(f"returns the shapes {shapes} instead of {expected_shapes}")
    if not all(output.requires_grad for output in outputs):
        raise make_error("has an output that depends on no trainable parameter")
    (outputs[0].sum() + outputs[1].sum()).backward()
    # DDP would fail on these in the second step, and only with several ranks.
    if unused := [
        key for key, value in module.named_parameters() if value.requires_grad and value.grad is None
    ]:
        raise make_error(f"does not use its trainable parameters {unused}")
