"""Opens a Lightning logger so that it continues the run of an earlier process."""

import csv
import inspect
import os
import re
import warnings
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, MLFlowLogger, WandbLogger

from micl.config.components import Partial
from micl.errors import InputError

RUN_ID_PARAMETERS = ("run_id", "experiment_key", "version")
"""The names under which Lightning's loggers take back the value of their `version` property."""
MLFLOW_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_./ -]|(?<![^/])[./]|/$")
"""MLflow requires metric names to be normalized relative paths, and Lightning drops non-ASCII characters."""


def open_logger(config: Partial | Logger, directory: Path, run_id: str | int | None) -> Logger:
    """Returns the logger of `config`, which writes under `directory` unless `config` sets a location.

    `run_id` is the `version` that the same logger had before the run was interrupted, or None. An instance
    keeps its own location and id.
    """
    try:
        logger = config(**_get_defaults(config, directory, run_id)) if isinstance(config, Partial) else config
    except ModuleNotFoundError as error:
        raise InputError(f"logger: a required package is missing. {error}") from error
    if isinstance(logger, CSVLogger):
        _continue_csv_file(logger)
    getattr(logger, "experiment", None)  # The first access creates the run, and with it `version`.
    return logger


def close_logger(logger: Logger, status: str, is_owned: bool) -> None:
    """Finalizes `logger`. `is_owned` is false for an instance that a Python caller may still use."""
    logger.finalize(status)
    if is_owned and isinstance(logger, WandbLogger):  # The next job of a sweep would otherwise reuse the run.
        logger.experiment.finish(exit_code=int(status != "success"))


def escape_metric_name(logger: Logger, name: str) -> str:
    """Returns `name`, which may contain a class name, in a form that `logger` accepts."""
    if isinstance(logger, MLFlowLogger):
        return MLFLOW_INVALID_CHARACTER.sub(lambda match: f"_u{ord(match[0]):04x}", name)
    return name


def _get_defaults(config: Partial, directory: Path, run_id: str | int | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"save_dir": str(directory)}
    parameters = inspect.signature(config.target).parameters
    if run_id is not None:
        defaults |= {name: run_id for name in RUN_ID_PARAMETERS if name in parameters}
    if issubclass(config.target, WandbLogger | MLFlowLogger):
        defaults |= dict.fromkeys(("name", "run_name"), directory.parent.name)
    if issubclass(config.target, MLFlowLogger) and not config.keywords.get("tracking_uri"):
        defaults |= _get_mlflow_store(Path(config.keywords.get("save_dir") or directory).absolute())
    return {
        name: value
        for name, value in defaults.items()
        if name in parameters and config.keywords.get(name) is None
    }


def _get_mlflow_store(directory: Path) -> dict[str, str]:
    """Returns the default store's keywords. Lightning's default, the file store, is deprecated in MLflow."""
    if tracking_uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return {"tracking_uri": tracking_uri}
    from sqlalchemy import URL  # A dependency of the optional mlflow package.

    return {
        "tracking_uri": str(URL.create("sqlite", database=str(directory / "mlflow.db"))),
        "artifact_location": (directory / "mlflow-artifacts").as_uri(),
    }


def _continue_csv_file(logger: CSVLogger) -> None:
    """Makes `logger` append to its existing file, which it deletes when it creates its writer."""
    path = Path(logger.log_dir, "metrics.csv")
    backup_path = path.with_suffix(".backup")
    if path.exists():
        path.replace(backup_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        writer = logger.experiment
    if backup_path.exists():
        with backup_path.open(newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
        backup_path.replace(path)
