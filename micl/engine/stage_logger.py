"""The Lightning logger of one stage, which also forwards metrics to the loggers of the whole run."""

import csv
import io
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from torch.utils.tensorboard import SummaryWriter

from micl.distributed import collectives
from micl.engine.stage import Stage
from micl.engine.tracking import Tracker, flatten_scalars
from micl.utils.files import write_text

LossRow = Mapping[str, float]
"""One row of `losses.csv`: `step`, `photos` (images seen), `rate` (learning rate) and `loss/TERM`."""


class StageLogger(Logger):
    """Writes `losses.csv` and TensorBoard events in the stage's directory, on rank 0.

    The run's loggers receive each metric as `STAGE/NAME`. The Trainer never sees them, as it would finalize
    them at the end of every stage.
    """

    def __init__(self, stage: Stage, tracker: Tracker, checkpoint: Mapping[str, Any]) -> None:
        """Continues from the history in `checkpoint`, and discards what was logged after it."""
        super().__init__()
        self.stage, self.tracker = stage, tracker
        self.loss_rows: list[LossRow] = list(checkpoint.get("rows", []))
        self.scalars: list[tuple[int | None, dict[str, float]]] = list(checkpoint.get("scalars", []))

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.stage.directory)

    @property
    def experiment(self) -> Any:
        """The `experiment` of the run's first logger, or else this stage's SummaryWriter."""
        if collectives.get_rank() != 0:
            return DummyLogger().experiment
        return getattr(self.tracker.loggers[0], "experiment", None) if self.tracker.loggers else self._writer

    def get_history(self, trainer: pl.Trainer) -> dict[str, Any]:
        """Returns what a checkpoint of the current step must hold to rebuild the stage's logs."""
        scalars = list(self.scalars)
        if trainer.global_step % self.stage.context.trainer_config.log_every_n_steps == 0:
            # Lightning logs the step's `self.log` values only after the last callback has run.
            scalars.append((trainer.global_step - 1, flatten_scalars(trainer.logged_metrics)))
        return {"rows": list(self.loss_rows), "scalars": scalars}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        for logger in self.tracker.loggers:
            logger.log_hyperparams(params, *args, **kwargs)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # Lightning adds `epoch`, which is always 0, as a stage is one pass over its batches.
        scalars = {name: value for name, value in flatten_scalars(metrics).items() if name != "epoch"}
        if collectives.get_rank() == 0:
            self._log_scalars(scalars, step)
            self.scalars.append((step, scalars))

    def log_losses(self, rows: Sequence[LossRow]) -> None:
        """Appends `rows` and flushes every logger. Only rank 0 calls it."""
        for row in rows:
            self._log_scalars(_get_curve_values(row), int(row["step"]))
        self.loss_rows += rows
        table = io.StringIO()
        # The rows of a format 1 checkpoint may name the loss terms differently.
        columns = list(dict.fromkeys(name for row in self.loss_rows for name in row))
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.loss_rows)
        write_text(self.stage.directory / "losses.csv", table.getvalue())
        self._writer.flush()
        self.tracker.flush()

    def __enter__(self) -> Self:
        original_hook = self._original_excepthook = threading.excepthook

        def report_unless_write_error(failure: threading.ExceptHookArgs) -> None:
            """SummaryWriter's thread would print a traceback for a full disk, which `flush` raises anyway."""
            is_writer = type(failure.thread).__module__.startswith("tensorboard.")
            if not (is_writer and isinstance(failure.exc_value, OSError)):
                original_hook(failure)

        threading.excepthook = report_unless_write_error
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if "_writer" in vars(self):
                self._writer.close()
        finally:
            threading.excepthook = self._original_excepthook

    def _log_scalars(self, scalars: Mapping[str, float], step: int | None) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self.tracker.log_metrics({self.stage.name: scalars}, step, flush=False)

    @cached_property
    def _writer(self) -> SummaryWriter:
        for stale_file in self.stage.directory.glob("events.out.tfevents.*"):
            stale_file.unlink()
        writer = SummaryWriter(str(self.stage.directory.absolute()))
        loss_history = [(int(row["step"]), _get_curve_values(row)) for row in self.loss_rows]
        for step, scalars in [*loss_history, *self.scalars]:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
        return writer


def _get_curve_values(row: LossRow) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in ("step", "photos")}
