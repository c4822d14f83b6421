"""The optimizer, learning rate schedule and duration of one network's training."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from micl.config.components import Partial
from micl.errors import InputError
from micl.utils.devices import TrainerConfig

WARMUP_FRACTION = 0.05
MOMENTUM = 0.9
MAX_STEP_REDUCTION = 4
"""Linear scaling holds only while the learning rate stays stable, and VGG16 has no normalization layers."""
STEP_COUNT_PARAMETERS = ("T_max", "total_steps")
"""The names under which torch's schedulers take the total number of steps."""


@dataclass(frozen=True)
class Schedule:
    optimizer: Literal["adamw", "sgd"] | Partial
    """`adamw`, `sgd` with momentum 0.9, or the `_target_` of any torch optimizer."""
    lr: PositiveFloat
    """The base learning rate."""
    weight_decay: NonNegativeFloat
    """The optimizer's weight decay."""
    batch: PositiveInt
    """The global batch size: images per batch, summed over all ranks."""
    epochs: NonNegativeFloat
    """Passes over the training images."""
    min_steps: PositiveInt
    """The minimum number of optimizer steps, which applies when `epochs` gives fewer."""
    drops: tuple[float, ...] | None = None
    """Milestones, as fractions of the steps, at which lr is divided by 10. Null is warm-up, then cosine."""
    warmup: bool = False
    """Whether a schedule with `drops` also begins with a linear warm-up."""
    scheduler: Partial | None = None
    """The `_target_` of any torch scheduler. It advances once per step, and replaces `drops` and `warmup`."""

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, Partial):
            _check_target(self.optimizer, Optimizer, "optimizer")
            for name in sorted({"lr", "weight_decay"} & self.optimizer.keywords.keys()):
                raise InputError(f"Set schedule.{name} instead of schedule.optimizer.{name}.")
        if self.scheduler is not None:
            _check_target(self.scheduler, LRScheduler, "scheduler")
        if isinstance(self.optimizer, Partial) or self.scheduler is not None:
            # A trial construction reports invalid arguments now, and not hours later when the stage starts.
            parameters = [{"params": [torch.zeros(1, 1, requires_grad=True)]}]
            optimizer = self.build_optimizer(parameters, TrainerConfig("cpu"))
            self.build_scheduler(optimizer, self.min_steps)

    def scale_to_world_size(self, world_size: int) -> "Schedule":
        """Returns the schedule for `world_size` ranks. It changes only if they outnumber `batch`.

        Each rank then takes one image, so the batch grows k times. The step count is divided by
        r = min(k, MAX_STEP_REDUCTION), and after a warm-up lr is multiplied by r for SGD (Goyal et al., 2017)
        or by sqrt(r) for adaptive optimizers (Malladi et al., 2022). With a `scheduler`, whose arguments
        count steps, r is 1.
        """
        if (growth := world_size / self.batch) <= 1:
            return self
        reduction = 1 if self.scheduler else min(growth, MAX_STEP_REDUCTION)
        is_sgd = self.optimizer == "sgd" or getattr(self.optimizer, "target", None) is SGD
        return replace(
            self,
            batch=world_size,
            lr=self.lr * (reduction if is_sgd else math.sqrt(reduction)),
            epochs=self.epochs * (growth / reduction),
            min_steps=math.ceil(self.min_steps / reduction),
            warmup=True,
        )

    def count_steps(self, image_count: int, accumulation: int = 1) -> int:
        """Returns the number of optimizer steps, each of which takes `accumulation` batches."""
        return max(self.min_steps, math.ceil(self.epochs * image_count / (self.batch * accumulation)))

    def get_lr_factor(self, step: int, step_count: int) -> float:
        """Returns the built-in schedule's multiplier of `lr` at the zero-based `step`."""
        warmup_factor = min(1, (step + 1) / (WARMUP_FRACTION * step_count))
        if self.drops is None:
            return warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2
        milestones_passed = sum(step >= fraction * step_count for fraction in self.drops)
        return (warmup_factor if self.warmup else 1) * 0.1**milestones_passed

    def build_optimizer(self, parameter_groups: list[Any], config: TrainerConfig) -> Optimizer:
        # Lightning's mixed precision rejects gradient clipping with a fused optimizer.
        can_fuse = not (config.gradient_clip_val and config.dtype != torch.float32)
        if isinstance(self.optimizer, Partial):
            if self.optimizer.keywords.get("fused") and not can_fuse:
                raise InputError(
                    "trainer.gradient_clip_val in mixed precision requires schedule.optimizer.fused=false."
                )
            accepted = inspect.signature(self.optimizer.target).parameters
            decay = {"weight_decay": self.weight_decay} if "weight_decay" in accepted else {}
            return _call_partial(self.optimizer, parameter_groups, lr=self.lr, **decay)
        if self.optimizer == "sgd":
            fused = (can_fuse and config.cuda) or None
            return SGD(parameter_groups, self.lr, MOMENTUM, weight_decay=self.weight_decay, fused=fused)
        return AdamW(parameter_groups, self.lr, weight_decay=self.weight_decay, fused=can_fuse or None)

    def build_scheduler(self, optimizer: Optimizer, step_count: int) -> LRScheduler:
        if self.scheduler is None:
            return LambdaLR(optimizer, lambda step: self.get_lr_factor(step, step_count))
        return _build_configured_scheduler(self.scheduler, optimizer, step_count)


def _build_configured_scheduler(scheduler: Partial, optimizer: Optimizer, step_count: int) -> LRScheduler:
    unset = inspect.signature(scheduler.target).parameters.keys() - scheduler.keywords.keys()
    keywords: dict[str, Any] = {name: step_count for name in STEP_COUNT_PARAMETERS if name in unset}
    if "schedulers" in scheduler.keywords:  # SequentialLR and ChainedScheduler
        keywords["schedulers"] = [
            _build_configured_scheduler(nested, optimizer, step_count)
            for nested in scheduler.build_keywords()["schedulers"]
        ]
    return _call_partial(scheduler, optimizer=optimizer, **keywords)


def _call_partial(partial: Partial, *arguments: Any, **keywords: Any) -> Any:
    try:
        return partial(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        raise InputError(f"{partial.target.__name__} rejects the schedule's arguments: {error}") from error


def _check_target(partial: Partial, base: type, key: str) -> None:
    if not issubclass(partial.target, base):
        raise InputError(
            f"schedule.{key}._target_: {partial.target.__name__} is not a subclass of {base.__name__}."
        )
