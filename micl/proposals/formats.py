"""Proposal file formats. Each reader yields pairs of an image name or id and its zero-based xyxy boxes."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from micl.errors import InputError
from micl.proposals.pickles import read_pickle
from micl.utils.files import atomic_write

Entries = Iterator[tuple[str, np.ndarray]]


def read_proposals(path: Path) -> list[tuple[str, np.ndarray]]:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path} is not a proposal file. The supported suffixes are {', '.join(READERS)}.")
    try:
        return list(reader(path))
    except InputError:
        raise
    except Exception as error:  # The three libraries report corrupt data with a dozen unrelated classes.
        raise InputError(f"{path} cannot be read ({error}). Download or save it again.") from error


def write_proposals(path: Path, entries: Iterable[tuple[str, np.ndarray]]) -> None:
    """Streams `entries` to an `.npz` file. `numpy.savez` would need all of them in memory."""
    with atomic_write(path) as temporary_path, ZipFile(temporary_path, "w") as archive:
        for name, boxes in entries:
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, boxes)


def _read_npz(path: Path) -> Entries:
    """Reads the output of `micl proposals`."""
    with path.open("rb") as file, NpzFile(file) as archive:
        for name in archive:
            yield name, _parse_boxes(archive[name], path, name)


def _read_mat(path: Path) -> Entries:
    """Reads one-based y1, x1, y2, x2 boxes: R-CNN's cell arrays `images` and `boxes`, or MCG's matrix."""
    from scipy.io import loadmat

    try:
        content = loadmat(path, squeeze_me=True, variable_names=("images", "boxes", "bboxes"))
    except NotImplementedError as error:
        raise InputError(f"{path} is in MATLAB's format 7.3. Save it again with `-v7`.") from error
    box_arrays = np.atleast_1d(_get_field(content, path, "boxes", "bboxes"))
    if box_arrays.dtype == object:
        entries = _pair_entries(np.atleast_1d(_get_field(content, path, "images")), box_arrays, path)
    else:  # MCG has one file per image, named after it.
        entries = _pair_entries(np.atleast_1d(content.get("images", path.stem)), [box_arrays], path)
    for name, boxes in entries:
        yield name, boxes[:, [1, 0, 3, 2]] - np.array([1, 1, 0, 0], np.float32)


def _read_detectron_pickle(path: Path) -> Entries:
    """Reads the lists `boxes` and `indexes`. The corners are inclusive."""
    content = read_pickle(path)
    names = _get_field(content, path, "indexes", "ids")
    for name, boxes in _pair_entries(names, _get_field(content, path, "boxes"), path):
        yield name, boxes + np.array([0, 0, 1, 1], np.float32)


READERS: dict[str, Callable[[Path], Entries]] = {
    ".mat": _read_mat,
    ".pkl": _read_detectron_pickle,
    ".npz": _read_npz,
}


def _get_field(content: Any, path: Path, *keys: str) -> Any:
    for key in keys:
        if isinstance(content, dict) and key in content:
            return content[key]
    raise InputError(f"{path} has no '{keys[0]}'. A proposal file lists its images, and the boxes of each.")


def _pair_entries(names: Any, box_arrays: Any, path: Path) -> Entries:
    if len(names) != len(box_arrays):
        raise InputError(f"{path} names {len(names)} images, but has boxes for {len(box_arrays)}.")
    for name, boxes in zip(names, box_arrays, strict=True):
        # MATLAB stores ids as floats, and pads the rows of a character matrix.
        name = f"{name:.0f}" if isinstance(name, float) else name
        name = name.decode() if isinstance(name, bytes) else str(name)
        yield name.strip(), _parse_boxes(boxes, path, name)


def _parse_boxes(values: Any, path: Path, name: str) -> np.ndarray:
    boxes = np.atleast_2d(np.asarray(values, np.float32))
    if boxes.size and (boxes.shape[1:] != (4,) or not np.isfinite(boxes).all()):
        raise InputError(f"{path}: the boxes of '{name}' must be N x 4 finite numbers.")
    return boxes.reshape(-1, 4)
