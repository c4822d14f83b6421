"""Stages the data, configs, weights and proposals of a run as a tree of symbolic links."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from offline.run import HUB_DIRECTORY

from micl.commands.dispatch import load_settings
from micl.config.arguments import parse_arguments
from micl.data.cache import get_cache_directory
from micl.data.proposals import get_proposals
from micl.data.voc import VOC
from micl.errors import InputError
from micl.runs.inputs import RunInputs
from micl.utils import parallel, progress

STORE_DIRECTORY = "store"
IGNORED_KEYS = ("out", "store", "trainer", "logger", "callbacks", "pipeline")
"""Their paths are not inputs, except in `pipeline`, which repeats the other top-level components."""


def stage_inputs(argv: Sequence[str], directory: Path, with_proposals: bool) -> dict[str, Any]:
    """Links the inputs of `micl train ARGV` into `directory`.

    Returns:
        The manifest's `arguments` of `micl train`, and its `paths`: pairs of a key or flag and the path
        under `directory` to set it to.
    """
    arguments = parse_arguments(argv, {})
    if arguments.multirun or arguments.cfg:
        raise InputError("A bundle stores one run. Pass -m or --cfg to its run.py instead.")
    settings = load_settings("prepare", argv, {})  # Unlike `train`, it does not require `out`.
    if isinstance(settings.data, VOC) and settings.data.root is None:
        settings.data.training()  # Downloads the dataset.
        argv = [*argv, f"data.root={get_cache_directory() / 'datasets'}"]
        settings = load_settings("prepare", argv, {})
    values = dict(iterate_fields(settings))
    paths = {key: value for key, value in values.items() if isinstance(value, Path)}
    data_paths = {key: path for key, path in paths.items() if key.startswith("data.")}

    # A file, such as YOLO's data.yaml, can refer to the files beside it.
    with record_opened_files(path if path.is_dir() else path.parent for path in data_paths.values()) as files:
        inputs = settings.read_inputs()
    for key in paths.keys() - data_paths.keys():  # Such as proposer.path and from.
        if not paths[key].exists():
            raise InputError(f"{key}={paths[key]} does not exist. Check the path.")
        files.update([paths[key], *paths[key].rglob("*")])
    config_paths = [("--config-dir", path) for path in arguments.config_dir]
    config_paths += [("--config-path", arguments.config_path)] if arguments.config_path else []
    files.update(file for _, path in config_paths for file in (path, *path.rglob("*.yaml")))
    for file in files | set(data_paths.values()):
        link_path(file, directory / get_staged_path(file))
    staged_overrides = [f"{key}={directory / get_staged_path(path)}" for key, path in data_paths.items()]
    verify_staged_data(inputs, [*argv, *staged_overrides], directory)

    for backbone in select_components(values, "backbone"):
        stage_weights(backbone, directory / HUB_DIRECTORY)
    for proposer in select_components(values, "proposer") if with_proposals else ():
        stage_proposals(proposer, inputs, settings.store, directory / STORE_DIRECTORY)
    staged_paths = [(key, str(get_staged_path(path))) for key, path in [*paths.items(), *config_paths]]
    flags = [f"--config-name={arguments.config_name}"] if arguments.config_name else []
    return {
        "arguments": [*flags, *map(str, arguments.overrides)],
        "paths": [*staged_paths, ("store.root", STORE_DIRECTORY)],
    }


def iterate_fields(component: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of every field of a dataclass, recursively."""
    for field in fields(component) if is_dataclass(component) else ():
        if (key := prefix + field.name) not in IGNORED_KEYS:
            yield key, (value := getattr(component, field.name))
            yield from iterate_fields(value, f"{key}.")


def select_components(values: dict[str, Any], name: str) -> list[Any]:
    """Returns the distinct values of the fields called `name`."""
    matches = [value for key, value in values.items() if key.rpartition(".")[2] == name and value is not None]
    return [value for index, value in enumerate(matches) if value not in matches[:index]]


@contextmanager
def record_opened_files(directories: Iterable[Path]) -> Iterator[set[Path]]:
    """Yields a set that, after the block, holds the files under `directories` that any thread opened in it.

    This selects the files of any data source without repeating the logic of its reader.
    """
    names, files, is_recording = set(), set(), True

    def record_event(event: str, arguments: tuple[Any, ...]) -> None:
        if is_recording and event == "open" and not isinstance(arguments[0], int):
            names.add(os.fsdecode(arguments[0]))

    sys.addaudithook(record_event)
    try:
        yield files
    finally:
        is_recording = False  # An audit hook cannot be removed.
    roots = list(map(normalize_path, directories))
    for path in map(normalize_path, map(Path, names)):
        if path.suffix not in (".py", ".pyc") and any(map(path.is_relative_to, roots)) and path.is_file():
            files.add(path)


def normalize_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it keeps symbolic links, whose names are the names in the dataset."""
    return Path(os.path.normpath(path.absolute()))


def get_staged_path(path: Path) -> Path:
    """Mirrors the absolute path, so that the relative paths between the inputs stay valid."""
    return Path("inputs", *normalize_path(path).parts[1:])


def link_path(source: Path, destination: Path) -> None:
    """Creates a symbolic link to a file, or an empty directory for a directory."""
    (destination if source.is_dir() else destination.parent).mkdir(parents=True, exist_ok=True)
    if not destination.exists():
        destination.symlink_to(source.absolute())


def verify_staged_data(expected: RunInputs, argv: Sequence[str], directory: Path) -> None:
    """Raises `InputError` unless `argv` reads the same dataset from `directory` alone."""

    def summarize_inputs(inputs: RunInputs) -> tuple[Any, ...]:
        return (
            inputs.training_hashes,
            inputs.training.classes,
            inputs.training.tags.tolist(),
            inputs.scoring_hash,
        )

    message = (
        "The dataset cannot be relocated. Keep its files under data.root, and list them by relative path."
    )
    progress.log_info("Verifying the bundle's copy of the dataset.")
    try:
        actual = load_settings("prepare", argv, {}).read_inputs()
    except InputError as error:
        raise InputError(f"{message} Reading the copy failed: {error}") from error
    is_self_contained = all(image.path.is_relative_to(directory) for image in actual.images)
    if not is_self_contained or summarize_inputs(actual) != summarize_inputs(expected):
        raise InputError(message)


def stage_weights(backbone: Any, hub_directory: Path) -> None:
    """Links the weights of a pretrained timm model in the layout of the Hugging Face cache."""
    import timm
    from huggingface_hub import hf_hub_download

    name = getattr(backbone, "name", "")
    if not (getattr(backbone, "pretrained", True) and timm.is_model(name)):
        return
    try:
        weights = Path(hf_hub_download(timm.get_pretrained_cfg(name).hf_hub_id, "model.safetensors"))
    except Exception as error:  # The hub client has no common base class for its failures.
        raise InputError(f"Could not download the weights of '{name}': {error}") from error
    repository, revision = hub_directory / weights.parents[2].name, weights.parent.name
    link_path(weights, repository / "snapshots" / revision / weights.name)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(revision)


def stage_proposals(proposer: Any, inputs: RunInputs, store: Any, directory: Path) -> None:
    with record_opened_files([store.root]) as files:
        results = parallel.thread_map(partial(get_proposals, proposer=proposer, cache=store), inputs.images)
        for _ in progress.track(results, "Proposals", len(inputs.images)):
            pass
    for file in files:
        link_path(file, directory / file.relative_to(normalize_path(store.root)))
