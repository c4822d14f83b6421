"""The callbacks of every stage: loss logging, and checkpointing that also handles stop signals."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from micl.distributed import collectives
from micl.engine.checkpoint import AsyncCheckpointWriter, copy_state_dict
from micl.engine.module import StageModule
from micl.engine.stage import Stage
from micl.engine.stage_logger import StageLogger
from micl.errors import InputError

FLUSH_INTERVAL_SECONDS = 10
"""Losses stay on the device for this long, since reading one synchronizes the host with the GPU."""
MAX_LOSS_ROWS = 500


def make_divergence_error(stage: Stage) -> InputError:
    return InputError(f"Training diverged in {stage.name}. Lower its schedule.lr, and use a new `out`.")


class LossLoggingCallback(pl.Callback):
    """Averages the loss terms over windows of steps, and advances the progress bar."""

    def __init__(
        self, module: StageModule, logger: StageLogger, advance_progress: Callable[[], None]
    ) -> None:
        self.module, self.logger, self.advance_progress = module, logger, advance_progress
        self._window_size = math.ceil(module.steps / MAX_LOSS_ROWS)
        self._window: list[Tensor] = []
        self._pending_rows: list[tuple[int, float, Tensor]] = []
        self._names: list[str] = []
        self._lr = 0.0

    def on_before_optimizer_step(self, trainer: pl.Trainer, _: Any, optimizer: torch.optim.Optimizer) -> None:
        self._lr = float(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(
        self, trainer: pl.Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._names = self._names or [f"loss/{name}" for name in outputs["names"]]
        self._window.append(outputs["terms"])
        if self.logger.tracker.callbacks:  # Only the user's callbacks read these, and they cost a collective.
            terms = collectives.all_reduce_sum(outputs["terms"])
            trainer.callback_metrics.update(zip(self._names, terms, strict=True), loss=terms.sum())
        if is_step_boundary(trainer, batch_idx):
            self.advance_progress()
            if self.module.step == self.module.steps or self.module.step % self._window_size == 0:
                self._pending_rows.append((self.module.step, self._lr, torch.stack(self._window).mean(0)))
                self._window = []

    def flush(self) -> None:
        """Logs the completed windows, or raises if a loss is not finite. Every rank must call it."""
        if not self._pending_rows:
            return
        steps, lrs, local_means = zip(*self._pending_rows, strict=True)
        self._pending_rows = []
        means = collectives.all_reduce_sum(torch.stack(local_means)).cpu()
        if not means.isfinite().all():
            raise make_divergence_error(self.module.stage)
        accumulation = self.module.stage.context.trainer_config.accumulate_grad_batches
        rows = [
            {"step": step, "photos": step * self.module.schedule.batch * accumulation, "rate": lr}
            | {name: float(f"{value:.6g}") for name, value in zip(self._names, values, strict=True)}
            for step, lr, values in zip(steps, lrs, means.tolist(), strict=True)
        ]
        collectives.run_on_rank_zero(lambda: self.logger.log_losses(rows))


class CheckpointCallback(pl.Callback):
    """Restores `checkpoint`, writes a new one periodically, and stops training after a signal.

    It runs after the user's callbacks, so that a checkpoint holds their state at the end of the step.
    """

    def __init__(
        self,
        module: StageModule,
        checkpoint: dict[str, Any],
        loss_logging: LossLoggingCallback,
        received_signals: Sequence[int],
    ) -> None:
        self.module, self.loss_logging, self.received_signals = module, loss_logging, received_signals
        self.interrupted = False
        self._checkpoint, self._logger = checkpoint, loss_logging.logger
        self._writer = AsyncCheckpointWriter(module.stage.checkpoint_path)
        self._last_save_time = self._last_flush_time = time.monotonic()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._logger.tracker.load_callback_states(self._checkpoint.get("callbacks", {}))

    def on_fit_start(self, trainer: pl.Trainer, _: Any) -> None:
        if not self._checkpoint:
            return
        optimizer = trainer.optimizers[0]
        scheduler: Any = trainer.lr_scheduler_configs[0].scheduler
        state = self._checkpoint.pop("optimizer")
        # Whether the optimizer is fused depends on the device, which may have changed.
        state["param_groups"] = [
            current | {key: value for key, value in saved.items() if key != "fused"}
            for current, saved in zip(optimizer.param_groups, state["param_groups"], strict=True)
        ]
        optimizer.load_state_dict(state)
        if self.module.schedule.scheduler is None:
            # The built-in schedule is a function of the step. Its base lr follows the world size.
            scheduler.last_epoch = self.module.step - 1
            scheduler.step()
        else:
            scheduler.load_state_dict(self._checkpoint["scheduler"])
        if self._checkpoint.get("precision_plugin"):
            trainer.precision_plugin.load_state_dict(self._checkpoint["precision_plugin"])

    def on_train_batch_end(
        self, trainer: pl.Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not is_step_boundary(trainer, batch_idx):
            return
        now, interval = time.monotonic(), self.module.stage.context.trainer_config.checkpoint_seconds
        self.interrupted, trainer.should_stop, should_save, should_flush, has_failed = (
            collectives.all_reduce_any(
                bool(self.received_signals),
                bool(trainer.should_stop or self.received_signals),
                now - self._last_save_time >= interval,
                now - self._last_flush_time >= FLUSH_INTERVAL_SECONDS,
                self._writer.has_failed(),
            )
        )
        should_save |= self.interrupted
        if should_save or should_flush:
            self.loss_logging.flush()
            self._last_flush_time = time.monotonic()
        if should_save or has_failed:
            collectives.run_on_rank_zero(lambda: self._writer.submit(self._collect_state(trainer)))
            self._last_save_time = time.monotonic()

    def on_train_end(self, trainer: pl.Trainer, _: Any) -> None:
        self.loss_logging.flush()
        collectives.run_on_rank_zero(self._writer.wait)

    def close(self) -> None:
        self._writer.close()

    def _collect_state(self, trainer: pl.Trainer) -> dict[str, Any]:
        return self._logger.get_history(trainer) | {
            "step": self.module.step,
            "step_count": self.module.steps,
            "weights": self.module.network.state_dict(),
            "auxiliary_weights": self.module.get_auxiliary_modules().state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
            "scheduler": copy_state_dict(trainer.lr_scheduler_configs[0].scheduler),
            "precision_plugin": trainer.precision_plugin.state_dict(),
            "callbacks": self._logger.tracker.get_callback_states(),
        }


def restore_module(module: StageModule, checkpoint: dict[str, Any]) -> None:
    """Sets the weights and the step of `module` from `checkpoint`, which may have another world size."""
    module.network.load_state_dict(checkpoint.pop("weights"))
    if "step" in checkpoint:
        module.get_auxiliary_modules().load_state_dict(checkpoint["auxiliary_weights"])
        module.step = checkpoint["step"] * module.steps // checkpoint["step_count"]
    else:  # Run format 1 counts images.
        module.step = checkpoint["photos"] // module.schedule.batch


def is_step_boundary(trainer: pl.Trainer, batch_idx: int) -> bool:
    """Returns whether the batch ended with an optimizer step, and not with gradient accumulation."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0
