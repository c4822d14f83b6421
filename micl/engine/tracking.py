"""The user's loggers and callbacks, which span all stages, ranks and resumes of a run."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor

from micl.config.components import Partial
from micl.distributed import collectives
from micl.engine.checkpoint import copy_state_dict, read_checkpoint, write_checkpoint
from micl.engine.loggers import close_logger, escape_metric_name, open_logger
from micl.engine.stage import WEIGHTS_FILE
from micl.errors import InputError
from micl.utils.files import write_json

LoggerConfig = Partial | Logger | dict[str, Partial | Logger | None] | list[Partial | Logger] | None
"""One logger, several by name, or a list. A null entry disables the logger of that name."""
CallbacksConfig = Partial | Callback | dict[str, Partial | Callback | None] | list[Partial | Callback] | None

LOG_DIRECTORY, STATE_FILE, CALLBACK_STATE_FILE = "logs", "loggers.json", "callbacks.pt"


class Tracker:
    """Sends metrics to the run's loggers, and holds the callbacks that every stage's Trainer receives.

    Attributes:
        enabled: Whether the user selected a logger. It has the same value on every rank.
        loggers: The Lightning loggers. The list is empty except on rank 0.
        callbacks: The Lightning callbacks.
    """

    def __init__(self, callbacks: list[Callback] | None = None, enabled: bool = False) -> None:
        self.callbacks, self.enabled = callbacks or [], enabled
        self.loggers: list[Logger] = []
        self._logger_keys: list[str] = []
        self._state_path = Path()
        self._state: dict[str, Any] = {}
        self._resumed_steps: dict[str, dict[str, int]] = {}
        self._saved_stage_count = 0

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None, flush: bool = True) -> None:
        """Logs the numbers in `metrics`, with nested keys joined by `/`. It is not a collective.

        A metric is skipped up to the last step at which an earlier process logged it, since a resumed run
        repeats the steps after its checkpoint.
        """
        for key, logger in zip(self._logger_keys, self.loggers, strict=True):
            scalars = flatten_scalars(metrics)
            if step is not None:
                resumed_steps = self._resumed_steps[key]
                scalars = {
                    name: value for name, value in scalars.items() if step > resumed_steps.get(name, -1)
                }
                self._state[key]["last_steps"] |= dict.fromkeys(scalars, step)
            if scalars:
                logger.log_metrics(
                    {escape_metric_name(logger, name): scalars[name] for name in scalars}, step
                )
        if flush:
            self.flush()

    def flush(self) -> None:
        """Writes the loggers' buffers, and the state from which a later process continues their runs."""
        for logger in self.loggers:
            logger.save()
        if self.loggers:
            write_json(self._state_path, self._state)

    def open_loggers(
        self, configs: list[Partial | Logger], directory: Path, hyperparameters: Mapping[str, Any]
    ) -> None:
        """Starts or continues one run per logger. Only rank 0 calls it."""
        directory.mkdir(parents=True, exist_ok=True)
        self._state_path, world_size = directory / STATE_FILE, collectives.get_world_size()
        self._state = json.loads(self._state_path.read_bytes()) if self._state_path.exists() else {}
        for index, config in enumerate(configs):
            identity = config if isinstance(config, Partial) else (index, type(config))
            key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
            previous = self._state.get(key, {})
            logger = open_logger(config, directory, previous.get("run_id"))
            is_resumed = bool(previous) and previous["run_id"] == logger.version
            if not is_resumed:  # MLflow rejects a changed value, and `trainer.*` keys may change on a resume.
                logger.log_hyperparams(dict(hyperparameters))
            # Another world size may renumber the steps.
            last_steps = previous["last_steps"] if is_resumed and previous["world_size"] == world_size else {}
            self._state[key] = {"run_id": logger.version, "world_size": world_size, "last_steps": last_steps}
            self._resumed_steps[key] = dict(last_steps)
            self._logger_keys.append(key)
            self.loggers.append(logger)
        self.flush()

    def get_callback_states(self) -> dict[str, Any]:
        """Returns a copy of each callback's non-empty `state_dict()`, by `state_key`."""
        return {item.state_key: state for item in self.callbacks if (state := copy_state_dict(item))}

    def load_callback_states(self, states: Mapping[str, Any]) -> None:
        for callback in self.callbacks:
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])

    def save_callback_states(self, stage_directory: Path) -> None:
        """Records the callbacks' states at the end of a stage. Every rank must call it."""

        def write_states() -> None:
            if states := self.get_callback_states():
                content = {"stage_count": self._saved_stage_count, "callbacks": states}
                write_checkpoint(stage_directory / CALLBACK_STATE_FILE, content)

        self._saved_stage_count += 1
        if self.callbacks:
            collectives.run_on_rank_zero(write_states)

    def restore_callback_states(self, run_directory: Path) -> None:
        """Loads the states that the last completed stage recorded. Every rank must call it."""

        def read_latest() -> dict[str, Any]:
            paths = run_directory.rglob(CALLBACK_STATE_FILE)
            records = [read_checkpoint(path) for path in paths if path.with_name(WEIGHTS_FILE).exists()]
            return max(records, key=lambda record: record.get("stage_count", 0), default={})

        if self.callbacks and (latest := collectives.run_on_rank_zero(read_latest)):
            self._saved_stage_count = latest["stage_count"]
            self.load_callback_states(latest["callbacks"])


@contextmanager
def track_run(
    logger: LoggerConfig, callbacks: CallbacksConfig, run_directory: Path, hyperparameters: Mapping[str, Any]
) -> Iterator[Tracker]:
    """Yields the run's Tracker, and finalizes its loggers on exit. Every rank must enter it.

    Args:
        logger: The value of the `logger` config key. Only rank 0 instantiates loggers.
        callbacks: The value of the `callbacks` config key. Each rank instantiates them once.
        run_directory: The run's `out`. Loggers write under its `logs` directory by default.
        hyperparameters: The JSON-serializable config, which is logged when a logger's run is created.
    """
    logger_configs = _list_components(logger, Logger, "logger")
    callback_configs = _list_components(callbacks, Callback, "callbacks")
    # Lightning read the rank from the environment on import, when a worker did not have it yet.
    rank_zero_only.rank = collectives.get_rank()  # type: ignore[attr-defined]
    tracker = Tracker([_build_callback(config) for config in callback_configs], bool(logger_configs))
    tracker.restore_callback_states(run_directory)
    status = "failed"
    try:
        if logger_configs:
            directory = run_directory.absolute() / LOG_DIRECTORY
            collectives.run_on_rank_zero(
                lambda: tracker.open_loggers(logger_configs, directory, hyperparameters)
            )
        yield tracker
        tracker.flush()
        status = "success"
    finally:
        for config, opened_logger in zip(logger_configs, tracker.loggers, strict=False):
            close_logger(opened_logger, status, is_owned=isinstance(config, Partial))


def flatten_scalars(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Returns the numbers and one-element tensors in the nested `metrics`, with keys joined by `/`."""
    scalars: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            scalars |= flatten_scalars(value, f"{prefix}{name}/")
        elif isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
            scalars[f"{prefix}{name}"] = float(value)
    return scalars


def _list_components(config: Any, base: type, key: str) -> list[Any]:
    """Returns the non-null entries of `config`, each of which is an instance or a Partial of `base`."""
    if isinstance(config, dict):
        config = list(config.values())
    components = [
        item for item in (config if isinstance(config, list | tuple) else [config]) if item is not None
    ]
    for target in map(_get_class, components):
        if not issubclass(target, base):
            raise InputError(
                f"{key}: {target.__module__}.{target.__name__} is not a subclass of {base.__name__} from the "
                "pytorch_lightning package."
            )
    return components


def _get_class(component: Any) -> type:
    return component.target if isinstance(component, Partial) else type(component)


def _build_callback(config: Partial | Callback) -> Callback:
    try:
        return config() if isinstance(config, Partial) else config
    except (TypeError, ValueError) as error:
        raise InputError(
            f"callbacks: {_get_class(config).__name__} cannot be constructed: {error}"
        ) from error
