"""Parses a command's flags and overrides, from the command line or from Python. It does not import Hydra."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from keyword import iskeyword
from pathlib import Path
from typing import Any, NoReturn

from micl.errors import InputError

_PACKAGE = Path(__file__).parents[1]
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package in a wheel, and beside it in a checkout."""
SEARCHPATH_KEY = "hydra.searchpath"


@dataclass(frozen=True)
class Override:
    """One `key=value` argument or Python keyword."""

    key: str
    """A dotted key or a config group, optionally followed by `@package`."""
    value: Any
    prefix: str = ""
    """Hydra's operator: empty, `+`, `++` or `~`."""
    is_unparsed: bool = False
    """Whether `value` is command-line text, whose syntax depends on the type of the key."""

    @property
    def is_hydra_setting(self) -> bool:
        """Whether the key configures Hydra's launcher or sweeper, and not the job."""
        return self.key.startswith(("hydra.", "hydra/")) and self.key != SEARCHPATH_KEY

    def __str__(self) -> str:
        """The command-line form, for an override that came from there."""
        return f"{self.prefix}{self.key}" + ("" if self.value is None else f"={self.value}")


@dataclass(frozen=True)
class Arguments:
    """The fields other than `overrides` are Hydra's flags of the same names."""

    overrides: tuple[Override, ...] = ()
    config_path: Path | None = None
    config_dir: tuple[Path, ...] = ()
    config_name: str | None = None
    cfg: str | None = None
    package: str | None = None
    multirun: bool = False

    def format_flags(self) -> list[str]:
        """Returns the command-line form of the flags that locate configs."""
        flags = [("--config-path", self.config_path), ("--config-name", self.config_name)]
        flags += [("--config-dir", directory) for directory in self.config_dir]
        return [f"{flag}={value}" for flag, value in flags if value]


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `micl COMMAND --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add_flag = parser.add_argument_group("Flags").add_argument
    add_flag("--cfg", "-c", choices=("job", "hydra", "all"), help="print the resolved config and exit")
    add_flag("--package", "-p", metavar="KEY", help="with --cfg: print only this node")
    add_flag("--resolve", action="store_true", help="no effect: --cfg always resolves interpolations")
    add_flag("--config-dir", "-cd", metavar="DIR", action="append", help="search DIR after micl's configs")
    add_flag("--config-path", "-cp", metavar="DIR", help="search DIR before micl's configs")
    add_flag("--config-name", "-cn", metavar="NAME", help="use NAME.yaml as the primary config")
    add_flag("--multirun", "-m", action="store_true", help="sweep over the keys that have several values")
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    return parser


def parse_arguments(argv: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
    """Parses the arguments that follow the command name.

    Args:
        argv: Flags and `key=value` strings.
        keywords: Overrides with Python values. `config_dir`, `config_path` and `config_name` set those flags.
    """
    values = dict(keywords)
    names = [name for name in ("config_dir", "config_path", "config_name") if name in values]
    flags = [f"--{name.replace('_', '-')}={value}" for name in names if (value := values.pop(name))]
    parsed = build_parser().parse_intermixed_args([*map(str, argv), *flags])
    if parsed.cfg is None and (parsed.package or parsed.resolve):
        raise InputError("--package and --resolve require --cfg job.")
    overrides = [
        *map(parse_override, parsed.overrides),
        *(_create_override(*item) for item in values.items()),
    ]
    return Arguments(
        overrides=tuple(overrides),
        config_path=_check_directory("--config-path", parsed.config_path) if parsed.config_path else None,
        config_dir=tuple(_check_directory("--config-dir", path) for path in parsed.config_dir or ()),
        config_name=parsed.config_name and parsed.config_name.removesuffix(".yaml"),
        cfg=parsed.cfg,
        package=parsed.package,
        multirun=parsed.multirun,
    )


def parse_override(text: str) -> Override:
    key, separator, value = text.partition("=")
    if not separator and not key.startswith("~"):
        raise InputError(f"'{text}' is not of the form key=value. Quote a value that contains spaces.")
    return replace(_create_override(key, value if separator else None), is_unparsed=bool(separator))


def _create_override(prefixed_key: str, value: Any) -> Override:
    key = prefixed_key.lstrip("+~")
    # A dataclass field cannot be named after a Python keyword, so `from=RUN` sets `from_`.
    return Override(f"{key}_" if iskeyword(key) else key, value, prefixed_key.removesuffix(key))


def expand_user(path: str | Path) -> Path:
    """Expands a leading `~`. `Path.expanduser` raises for a file name such as `~$tags.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _check_directory(flag: str, path: str) -> Path:
    if not (directory := expand_user(path)).is_dir():
        raise InputError(f"{flag} {path} is not a directory.")
    return directory.absolute()
