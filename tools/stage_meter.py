"""A Lightning callback that measures each network's training, for `paper-speed` and `gpu-check`."""

import time
from dataclasses import dataclass

import pytorch_lightning as pl
import torch


@dataclass(frozen=True)
class StageMeasurement:
    images_per_second: float
    peak_gpu_gigabytes: float
    first_loss: float
    last_loss: float
    """The losses are means over the first and the last fifth of the steps."""


class StageMeter(pl.Callback):
    """The rate excludes the first half of the steps, during which cuDNN selects its algorithms."""

    def __init__(self) -> None:
        self.measurements: dict[str, StageMeasurement] = {}

    def on_train_start(self, trainer: pl.Trainer, module) -> None:
        self.losses: list[torch.Tensor] = []
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(module.device)

    def on_train_batch_start(self, trainer: pl.Trainer, module, *_) -> None:
        if module.step == module.steps // 2:
            self.start_time, self.start_batch_count = read_clock(module.device), len(self.losses)

    def on_train_batch_end(self, trainer: pl.Trainer, module, outputs, *_) -> None:
        self.losses.append(outputs["terms"])

    def on_train_end(self, trainer: pl.Trainer, module) -> None:
        if module.step < module.steps:  # A signal interrupted training.
            return
        seconds = read_clock(module.device) - self.start_time
        image_count = (len(self.losses) - self.start_batch_count) * module.schedule.batch
        peak_bytes = torch.cuda.max_memory_allocated(module.device) if module.device.type == "cuda" else 0
        losses, fifth = torch.stack(self.losses).sum(1), max(1, len(self.losses) // 5)
        self.measurements[module.stage.name] = StageMeasurement(
            image_count / seconds,
            peak_bytes / 1e9,
            losses[:fifth].mean().item(),
            losses[-fifth:].mean().item(),
        )


def read_clock(device: torch.device) -> float:
    """Returns the time in seconds, after `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
