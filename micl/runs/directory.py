"""Locks a run directory for one job, and ties it to one config and one training set through `config.yaml`."""

import hashlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from micl.config.components import to_config
from micl.config.migrations import flatten_config, migrate_run_config
from micl.distributed import collectives
from micl.engine.schedule import Schedule
from micl.errors import InputError
from micl.structures import TaggedPhotos
from micl.utils.devices import RESULT_KEYS
from micl.utils.files import TEMPORARY_PREFIX, write_text

FORMAT = 2
CONFIG_FILE, METRICS_FILE, LOCK_FILE = "config.yaml", "metrics.json", ".lock"
LIBRARIES = ("micl", "torch", "torchvision", "timm", "pytorch-lightning", "numpy", "numba", "pillow")
MUTABLE_KEYS = (
    *("out", "trainer", "store", "logger", "callbacks", "from_", "until"),
    *("format", "versions", "ranks", "scoring_data"),
    "data",  # The data set may move, because `training_data` is the hash of its content.
)
"""The top-level keys of `config.yaml` that may change on a resume, except for `RESULT_KEYS` in `trainer`."""


@contextmanager
def lock_run_directory(
    directory: Path, settings: Any, data: TaggedPhotos, training_hashes: Sequence[str], scoring_hash: str
) -> Iterator[dict[str, Any]]:
    """Locks `directory`, writes its `config.yaml`, and yields that file's content.

    Raises `InputError` if the directory is locked, or holds anything but a run of `settings` on `data`.
    `scoring_hash` identifies the evaluation data, which may change until the run has finished.
    """
    content = repr((data.classes, list(training_hashes))).encode() + data.tags.numpy().tobytes()
    config = _serialize_settings(settings) | {
        "format": FORMAT,
        "training_data": hashlib.sha256(content).hexdigest(),
        "scoring_data": scoring_hash,
        "ranks": [
            {
                "count": collectives.get_world_size(),
                "device": settings.trainer.describe_device(),
                "scaled": _find_scaled_schedules(settings),
            }
        ],
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
    }
    with ExitStack() as stack:
        collectives.run_on_rank_zero(lambda: _acquire(directory, config, stack))
        yield config


def read_run_config(directory: Path) -> dict[str, Any] | None:
    """Returns the content of a run's `config.yaml` as it is stored, or None if there is no such file."""
    if not (path := directory / CONFIG_FILE).exists():
        return None
    try:
        stored = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        stored = None
    if not (isinstance(stored, dict) and "training_data" in stored and isinstance(stored.get("format"), int)):
        raise InputError(f"{path} is not the config of a run. Choose another `out`.")
    if stored["format"] > FORMAT:
        raise InputError(f"{directory} is in run format {stored['format']}. Upgrade micl to open it.")
    return stored


def _serialize_settings(settings: Any) -> dict[str, Any]:
    """Returns `settings` as a config, in which the pipeline refers to top-level components by key."""
    config = {key: value for key, value in to_config(settings).items() if key != "_target_"}
    for key, value in config.get("pipeline", {}).items():
        if isinstance(value, Mapping) and value == config.get(key):
            config["pipeline"][key] = f"${{{key}}}"
    return config


def _find_scaled_schedules(component: Any, key: str = "") -> dict[str, Any]:
    """Returns, by config key, the schedule fields within `component` that the world size changes."""
    if isinstance(component, Schedule):
        original = to_config(component)
        scaled = to_config(component.scale_to_world_size(collectives.get_world_size()))
        changes = {name: value for name, value in scaled.items() if value != original[name]}
        return {key.removeprefix("."): changes} if changes else {}
    names = [field.name for field in fields(component)] if is_dataclass(component) else []
    return {
        path: changes
        for name in names
        if name != "pipeline"  # It repeats the top-level components.
        for path, changes in _find_scaled_schedules(getattr(component, name), f"{key}.{name}").items()
    }


def _acquire(directory: Path, config: Mapping[str, Any], stack: ExitStack) -> None:
    path = directory / CONFIG_FILE
    if not path.exists() and directory.exists() and (directory.is_file() or any(directory.glob("[!.]*"))):
        raise InputError(f"{directory} is not empty, and is not a run directory. Choose another `out`.")
    _check_resumable(directory, config)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(directory / LOCK_FILE, timeout=0))
    except Timeout as error:
        raise InputError(
            f"Another job is using {directory}. Wait for it, or choose another `out`."
        ) from error
    stored = _check_resumable(directory, config)  # Another job may have run since the first check.
    if (directory / METRICS_FILE).exists():
        return
    history = stored.get("ranks", [])
    history = history if history[-1:] == config["ranks"] else history + config["ranks"]
    if stored and stored["format"] < FORMAT:
        # The run keeps its format, which tells a later resume to keep that format's defaults.
        config = stored | {"scoring_data": config["scoring_data"], "versions": config["versions"]}
    write_text(path, yaml.safe_dump({**config, "ranks": history}, sort_keys=False, allow_unicode=True))
    for temporary_path in directory.rglob(f"{TEMPORARY_PREFIX}*"):  # Left by a job that was killed.
        temporary_path.unlink()


def _check_resumable(directory: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored config, empty for a new run. Raises `InputError` if it differs from `config`."""
    if (stored := read_run_config(directory)) is None:
        return {}
    previous, current = flatten_config(migrate_run_config(stored)), flatten_config(config)
    for key in previous | current:
        is_mutable = key.split(".")[0] in MUTABLE_KEYS and key.removeprefix("trainer.") not in RESULT_KEYS
        if not is_mutable and previous.get(key) != current.get(key):
            change = f"other settings ({key} is {previous.get(key)} there, and {current.get(key)} here)"
            cause = "other images or tags" if key == "training_data" else change
            raise InputError(f"{directory} holds a run with {cause}. Choose another `out`, or delete it.")
    if (
        stored.get("scoring_data") not in (None, config["scoring_data"])
        and (directory / METRICS_FILE).exists()
    ):
        raise InputError(
            f"{directory} holds a finished run that was scored on other images, tags or boxes. "
            "Score its model with `micl evaluate`, or choose another `out`."
        )
    return stored
