"""Runs and times baselines whose dependencies conflict with micl's, each in its own virtual environment."""

import hashlib
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from micl.data.cache import get_cache_directory


class BaselineUnavailableError(Exception):
    """The baseline could not be installed or imported."""


@dataclass(frozen=True)
class IsolatedBaseline:
    """Cases and results are pickled outside the timed region, and hold only built-in types and arrays."""

    script: str
    """A file in baselines/ that does not import micl.

    Its `prepare(thread_count)` returns the timed function.
    """
    pip_arguments: tuple[tuple[str, ...], ...]
    """The arguments of each `pip install`, in order."""

    def prepare_interpreter(self) -> Path:
        """Returns the environment's Python executable, creating the environment on first use."""
        digest = hashlib.sha256(repr((sys.version_info[:2], self.pip_arguments)).encode()).hexdigest()[:12]
        directory = get_cache_directory() / "baselines" / f"{Path(self.script).stem}-{digest}"
        python = directory / ("Scripts" if sys.platform == "win32" else "bin") / "python"
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not (directory / "ready").exists():
                print(f"Installing a baseline in {directory}", file=sys.stderr)
                _run_command(sys.executable, "-m", "venv", "--clear", directory)
                for arguments in self.pip_arguments:
                    _run_command(python, "-m", "pip", "install", "--no-compile", *arguments)
                (directory / "ready").touch()
        return python

    @contextmanager
    def start(self, thread_count: int, clock: str) -> Iterator[Callable[[Any], tuple[float, Any]]]:
        """Yields a function that maps a case to (seconds, result). `clock` names a function in `time`."""
        directory = Path(__file__).parent
        command = [
            self.prepare_interpreter(),
            "-I",
            directory / "worker.py",
            directory / "baselines" / self.script,
            thread_count,
            clock,
        ]
        with subprocess.Popen(map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
            if (import_error := pickle.load(worker.stdout)) is not None:
                raise BaselineUnavailableError(import_error)

            def time_call(case: Any) -> tuple[float, Any]:
                worker.stdin.write(pickle.dumps(case))
                worker.stdin.flush()
                return pickle.load(worker.stdout)

            yield time_call


def _run_command(*command: str | Path) -> None:
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        print(process.stdout + process.stderr, file=sys.stderr)
        raise BaselineUnavailableError(f"`{' '.join(map(str, command[2:]))}` failed")
