"""Reads and writes training state. Nothing in it depends on the world size or the device."""

import io
import pickle
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from micl.engine.data_loading import map_tensors
from micl.errors import InputError
from micl.utils import progress
from micl.utils.files import write_bytes


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Returns the state in `path`, or an empty dict if the file is corrupt. It executes no pickled code."""
    content = io.BytesIO(path.read_bytes())
    try:
        return torch.load(content, "cpu", weights_only=True)
    except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError):
        progress.log_info(f"{path} is corrupt and is ignored.")
        return {}


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    write_bytes(path, _serialize(state).getbuffer())


def copy_state_dict(owner: Any) -> dict[str, Any]:
    """Returns a CPU copy of a callback's or scheduler's `state_dict()`, which `read_checkpoint` accepts."""
    try:
        return torch.load(_serialize(owner.state_dict()), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{type(owner).__name__}.state_dict() holds a value that torch.load(weights_only=True) rejects, "
            "so the run could not resume. Return only tensors, numbers, strings, lists and dicts."
        ) from error


def _serialize(state: Mapping[str, Any]) -> io.BytesIO:
    content = io.BytesIO()  # Given a file, torch.save would report a full disk as a RuntimeError.
    torch.save(state, content)
    content.seek(0)
    return content


class AsyncCheckpointWriter:
    """Writes checkpoints to `path` in a background thread, one at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def submit(self, state: dict[str, Any]) -> None:
        """Copies the tensors in `state` to the CPU, and returns before they are written."""
        self.wait()
        snapshot = map_tensors(state, lambda tensor: tensor.detach().to("cpu", copy=True))
        self._pending = self._executor.submit(write_checkpoint, self.path, snapshot)

    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Blocks until the pending write has ended, and raises its error."""
        if self._pending is not None:
            self._pending.result()

    def close(self) -> None:
        self._executor.shutdown()
