"""Validates a command's output paths before any work, so that writing them destroys no file.

An existing file may be replaced only if it is an earlier output of the same format, is not an input of the
command, and does not belong to a run or a model.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath

from micl.errors import InputError

MODEL_FILES = ("model.json", "weights.safetensors")
RUN_ENTRIES = (
    *(".lock", "config.yaml", "stages", "logs", ".fast_dev_run", "metrics.json", "report.html"),
    *("detections.json", "evaluation_images.json", "pseudo_labels.json", "suspect_tags.csv"),
    *(f"model/{name}" for name in MODEL_FILES),
)
"""The paths that a run writes in its directory. They are reserved even before they exist."""
RUN_CONFIG_PATTERN = re.compile(rb"training_data: '?[0-9a-f]{64}")
"""Distinguishes a run's `config.yaml` from any other file of that name."""


@dataclass(frozen=True)
class OutputFormat:
    description: str
    """A noun phrase for error messages, such as "detections from `micl predict`"."""
    suffix: str
    matches: Callable[[Path], bool]
    """Returns whether an existing, non-empty file is an earlier output in this format."""


def check_output_files(
    paths: Iterable[Path],
    formats: Sequence[OutputFormat],
    inputs: Iterable[Path | None] = (),
    key: str = "out",
) -> None:
    """Raises `InputError` unless every path can be written without losing data.

    Args:
        paths: The files that the command will write. Each one's suffix selects its format.
        formats: The formats that the command can write.
        inputs: The files that the command reads. None entries are skipped.
        key: The config key that sets `paths`, for error messages.
    """
    formats_by_suffix = {output_format.suffix: output_format for output_format in formats}
    input_paths = {_get_file_id(path): path for path in inputs if path is not None}
    input_paths.pop(None, None)
    get_reserved_entries = cache(_get_reserved_entries)
    for path in paths:
        _check_location(path, key, get_reserved_entries)
        target = _resolve(path)
        if (input_path := input_paths.get(_get_file_id(target))) is not None:
            raise InputError(f"{key}: {path} would replace the input {input_path}. Choose another `{key}`.")
        if (output_format := formats_by_suffix.get(path.suffix.lower())) is None:
            raise InputError(f"{key}={path} must be a file name ending in {' or '.join(formats_by_suffix)}.")
        if target.exists() and not (
            target.is_file() and (target.stat().st_size == 0 or output_format.matches(target))
        ):
            raise InputError(
                f"{key}: {path} exists and does not contain {output_format.description}, so it is not "
                f"replaced. Choose another `{key}`, or delete it."
            )


def check_new_output(path: Path, key: str = "out") -> None:
    """Raises `InputError` unless `path` is absent or an empty directory, and no run or model reserves it."""
    target = _resolve(path)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{key}={path} already exists. Choose another `{key}`, or delete it.")
    _check_location(path, key, _get_reserved_entries)


def list_run_files(path: Path | None) -> list[Path]:
    """Returns the reserved paths of a run or model directory, for `inputs`: they may link to an output."""
    return [] if path is None else [path / entry for entry in _get_reserved_entries(path)]


def _check_location(path: Path, key: str, get_reserved_entries: Callable[[Path], Sequence[str]]) -> None:
    """Rejects a path that a run or model reserves, or whose directory cannot be created or written."""
    directory_entry = _resolve(path.parent) / path.name
    # A symbolic link is checked under its own name and under its target's.
    for location in dict.fromkeys((path.absolute(), directory_entry, _resolve(path))):
        for directory in () if ".." in location.parts else location.parents:
            # Case-insensitive file systems are the default on macOS and Windows.
            relative_path = PurePath(location.relative_to(directory).as_posix().casefold())
            for entry in map(PurePath, get_reserved_entries(directory)):
                if relative_path.is_relative_to(entry) or entry.is_relative_to(relative_path):
                    raise InputError(
                        f"{key}: {path} belongs to the run or model in {directory}. Choose another `{key}`."
                    )
    ancestor = next(directory for directory in directory_entry.parents if directory.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        raise InputError(f"{key}: {path} cannot be written, because {ancestor} is not a writable directory.")


def _get_reserved_entries(directory: Path) -> Sequence[str]:
    config_path = directory / "config.yaml"
    if os.access(config_path, os.R_OK) and config_path.is_file():
        if RUN_CONFIG_PATTERN.search(config_path.read_bytes()):
            return RUN_ENTRIES
    # A model directory alone does not make its parent a run: users copy it into their own projects.
    elif _get_file_id(directory / "report.html") and _get_file_id(directory / "model" / MODEL_FILES[0]):
        return RUN_ENTRIES
    return MODEL_FILES if all(_get_file_id(directory / name) for name in MODEL_FILES) else ()


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Returns the device and inode, which all links to a file share, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _resolve(path: Path) -> Path:
    # Before Python 3.13, `Path.resolve` raises RuntimeError on a symbolic link loop.
    return Path(os.path.realpath(path))
