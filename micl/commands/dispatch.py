"""Runs a command from its arguments. The command line and the Python API share it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from micl.errors import InputError
from micl.utils.garbage_collection import pause_garbage_collection


@pause_garbage_collection()
def load_schema(name: str) -> type:
    """Imports the command `name`, and returns the dataclass of its settings."""
    return import_module(f"micl.commands.{name}").Settings


@pause_garbage_collection()
def load_settings(name: str, overrides: Sequence[str], keywords: Mapping[str, Any]) -> Any:
    """Returns the validated settings of the command `name`."""
    from micl.config import composition

    return composition.compose_settings(name, load_schema(name), overrides, keywords)


def run_command(name: str, overrides: Sequence[str], keywords: Mapping[str, Any]) -> Any:
    """Runs the command `name` and returns its result. With `--cfg`, prints the config and returns None."""
    from micl.config.arguments import parse_arguments

    arguments = parse_arguments(overrides, keywords)
    with translate_os_errors():
        if arguments.cfg:
            with pause_garbage_collection():
                from micl.config import composition

                print(composition.format_config(name, load_schema(name), arguments), end="")
            return None
        if arguments.multirun:
            raise InputError(
                "-m is available on the command line only. In Python, call the function in a loop."
            )
        settings = load_settings(name, overrides, keywords)
        return import_module(f"micl.commands.{name}").run(settings)


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Converts OS errors that the user can fix, such as a full disk, to `InputError`."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        location = f" at {error.filename2 or error.filename}" if error.filename else ""
        raise InputError(f"{error.strerror}{location}. Fix that, and run the same command again.") from error
