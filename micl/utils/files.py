"""Atomic file writes: each file is written under a temporary name, then renamed."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from micl.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

TEMPORARY_PREFIX = ".partial-"
FORMULA_PREFIXES = ("=", "+", "-", "@")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the suffix of `path`, and renames it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Iterable[str | float | None]]) -> None:
    """Writes a table that is safe to open in a spreadsheet: no `str` cell is evaluated as a formula."""
    csv.writer(buffer := io.StringIO()).writerows(map(_escape_formula, row) for row in rows)
    text = buffer.getvalue()
    # Excel misreads UTF-8 without a byte order mark, and simple parsers misread the mark, so ASCII has none.
    write_bytes(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save

    write_bytes(
        path, save({name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()})
    )


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    """Reads a safetensors file that a run wrote, and can regenerate if it is corrupt."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged. Delete it, and run the same command again.") from error


def _escape_formula(cell: str | float | None) -> str | float | None:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES) else cell
