"""YOLO's files: the dataset config of Ultralytics or Darknet, class name lists, and label files."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from micl.data.annotations import AnnotatedObject, Annotation
from micl.data.classes import clean_class_name
from micl.data.formats.text import read_text
from micl.errors import InputError
from micl.utils.messages import format_list

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_STANDARD_CONFIG_NAMES = ("data.yaml", "dataset.yaml")
_NAME_FILE_PATTERNS = ("*.names", "classes.txt", "_darknet.labels")


@dataclass(frozen=True)
class YoloConfig:
    path: Path | None = None
    """The file that the config was read from."""
    class_names: Mapping[int, str] | None = None
    """By class index. None if the dataset names no classes."""
    splits: Mapping[str, list[str]] = field(default_factory=dict)
    """The image directories or list files of `train`, `val` and `test`, as the config writes them."""
    base_path: str = ""
    """Ultralytics' `path`, to which the splits are relative."""
    has_keypoints: bool = False


def find_config(path: Path) -> YoloConfig:
    """Reads the config file `path`, or else the config or class name list nearest to the directory `path`.

    If `path` is a part of a dataset, such as `train/labels`, only the class names of its config are used.
    """
    if path.is_file():
        if (config := _read_config(path)) is None:
            raise InputError(f"{path} is not a YOLO dataset config: it has no key `names`.")
        return config
    for prefix in ("", "*/", "*/*/"):
        if config := _search_directory(path, prefix):
            return config
    for parent in path.parents[:2]:
        with suppress(InputError):  # The files above `path` may be unrelated to the dataset.
            if config := _search_directory(parent, ""):
                return YoloConfig(class_names=config.class_names, has_keypoints=config.has_keypoints)
    return YoloConfig()


def read_labels(path: Path, config: YoloConfig) -> Annotation:
    """Reads lines of a class index and normalized coordinates: `cx cy w h`, or a polygon's points."""
    objects = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        location = f"{path}, line {line_number}"
        if not re.fullmatch(r"[0-9]{1,9}(\.0*)?|[0-9]\.[0-9]+e\+0[0-9]", fields[0]):  # Or numpy.savetxt's.
            raise InputError(
                f"{location} starts with '{fields[0]}', which is not a class index. "
                "A YOLO label is `class_index cx cy w h`, separated by spaces."
            )
        class_index = round(float(fields[0]))
        name = str(class_index) if config.class_names is None else config.class_names.get(class_index)
        if not name:
            raise InputError(
                f"{location}: the class index {class_index} has no name. The dataset names "
                f"{len(config.class_names or ())} classes, and indices start at 0."
            )
        objects.append(AnnotatedObject(name, False, _parse_box(fields[1:], config.has_keypoints), location))
    return Annotation(objects, is_normalized=True)


def _parse_box(fields: list[str], has_keypoints: bool) -> tuple[float, ...] | None:
    if not fields:
        return None
    try:
        values = list(map(float, fields))
    except ValueError:
        return (math.nan,)
    # A fifth value is a confidence or a track id.
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
        center_x, center_y, width, height = values[:4]
        return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
    if len(values) >= 6 and len(values) % 2 == 0 and all(map(math.isfinite, values)):
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return (math.nan,)


def _read_config(path: Path) -> YoloConfig | None:
    """Returns None for a file without `names`, such as a hyperparameter file."""
    content: Any
    if path.suffix.lower() == ".data":
        content = dict(re.findall(r"(?m)^\s*(\w+)[ \t]*=[ \t]*(.*?)\s*$", read_text(path)))
    else:
        try:
            # BaseLoader keeps every scalar a string, so that classes such as `no` and `007` are unchanged.
            content = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict) or "names" not in content:
        return None
    splits = {}
    for key, split in (("train", "train"), ("valid", "val"), ("val", "val"), ("test", "test")):
        if entries := content.get(key):
            splits[split] = list(map(str, entries)) if isinstance(entries, list) else [str(entries)]
    class_names = _parse_class_names(content["names"], path)
    return YoloConfig(path, class_names, splits, str(content.get("path", "")), "kpt_shape" in content)


def _parse_class_names(names: Any, config_path: Path) -> dict[int, str]:
    if isinstance(names, str):  # Darknet gives a path, relative to its own working directory.
        if (path := resolve_path(config_path.parent, names)) is None or not path.is_file():
            raise InputError(f"{config_path}: names is '{names}', which is neither a list nor a file.")
        return _read_name_file(path)
    entries = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(str(index).isdecimal() and isinstance(name, str) for index, name in entries):
        raise InputError(f"{config_path}: names must be a list of class names, or map indices to names.")
    return {int(index): clean_class_name(name) for index, name in entries}


def resolve_path(directory: Path, written_path: str) -> Path | None:
    """Returns the longest trailing part of `written_path` that exists under `directory`.

    Configs contain paths of the machine that they were written on, and Roboflow's start with a stray `../`.
    """
    components = [part for part in written_path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    if not components:
        return directory
    candidates = (directory.joinpath(*components[start:]) for start in range(len(components)))
    return next(filter(Path.exists, candidates), None)


def _search_directory(directory: Path, prefix: str) -> YoloConfig | None:
    """Reads the config, or else the class name lists, at the depth of the glob `prefix`."""

    def find_files(patterns: Iterable[str]) -> list[Path]:
        paths = (path for pattern in patterns for path in directory.glob(prefix + pattern))
        return sorted(path for path in paths if "/." not in f"/{path.relative_to(directory).as_posix()}")

    for patterns in (_STANDARD_CONFIG_NAMES, [f"*{suffix}" for suffix in CONFIG_SUFFIXES]):
        if len(configs := list(filter(None, map(_read_config, find_files(patterns))))) > 1:
            names = format_list(str(config.path) for config in configs)
            raise InputError(f"{directory} has several YOLO configs: {names}. Specify one of these files.")
        if configs:
            return configs[0]
    if not (name_lists := {path: _read_name_file(path) for path in find_files(_NAME_FILE_PATTERNS)}):
        return None
    # LabelImg appends new classes to the list of the current directory only.
    longest_path, class_names = max(name_lists.items(), key=lambda item: len(item[1]))
    for path, other_names in name_lists.items():
        if not other_names.items() <= class_names.items():
            raise InputError(f"{longest_path} and {path} give different class names. Keep one of them.")
    return YoloConfig(class_names=class_names)


def _read_name_file(path: Path) -> dict[int, str]:
    return dict(enumerate(map(clean_class_name, read_text(path).rstrip().splitlines())))
