"""The cache of per-image arrays, shared by runs and ranks. An entry is one memory-mapped `.npy` file."""

import hashlib
import io
import json
import mmap
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from micl.errors import InputError
from micl.utils.files import write_bytes

FORMAT = 2
"""Part of every namespace. Entries are keyed by file content, so it changes with image decoding."""
NPY_HEADER = re.compile(rb"'descr': '(\S+)', 'fortran_order': False, 'shape': \(([\d, ]*)\).*\n")
"""`numpy.load` parses the header with `ast`, which is slow, and can fail in threads before Python 3.11.8."""
SPARSE_READ_FRACTION = 0.1


def get_cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MICL_CACHE") or user_cache / "micl")


def hash_file(path: Path) -> str:
    """Returns the hash of the file's content, which is its cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def read_rows(entry: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `entry[rows]`, for an `entry` from `CacheNamespace.get`.

    A sparse read advises the kernel of the exact pages. On a cold page cache, readahead around each page
    fault would otherwise read most of the file.
    """
    if len(rows) < SPARSE_READ_FRACTION * len(entry) and hasattr(mmap, "MADV_WILLNEED"):
        mapping, row_bytes = cast(mmap.mmap, entry.base), entry.strides[0]
        for start in (len(mapping) - entry.nbytes + row_bytes * np.unique(rows)).tolist():
            page_offset = start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, start - page_offset, page_offset + row_bytes)
    return entry[rows]


@dataclass(frozen=True)
class CacheNamespace:
    """The entries of one computation, keyed by the content hash of their image."""

    directory: Path

    def get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.npy"

    def get(self, key: str) -> np.ndarray | None:
        """Returns the entry, mapped copy-on-write, or None if it is missing or truncated."""
        try:
            with self.get_path(key).open("rb", buffering=0) as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            if not (header := NPY_HEADER.search(content[:256])):
                return None
            shape = [int(length) for length in header[2].split(b",") if length]
            return np.ndarray(shape, header[1].decode(), content, header.end())
        except (FileNotFoundError, TypeError, ValueError):
            return None

    def put(self, key: str, array: np.ndarray) -> None:
        content = io.BytesIO()  # Given a file, numpy would not report a full disk as such.
        np.save(content, np.ascontiguousarray(array))
        write_bytes(self.get_path(key), content.getbuffer())


@dataclass(frozen=True)
class ArrayCache:
    limit_gb: float = 200
    """The maximum size of the cache."""
    root: Path = field(default_factory=lambda: get_cache_directory() / "store")
    """The cache directory. The default is `store` under MICL_CACHE."""

    def get_namespace(self, name: str, identity: Any) -> CacheNamespace:
        """`identity` is JSON-serializable, and holds everything the entries depend on except the image."""
        digest = hashlib.sha256(json.dumps([FORMAT, identity], sort_keys=True).encode()).hexdigest()
        return CacheNamespace(self.root / f"{name}-{digest[:16]}")

    def reserve(self, byte_count: int) -> None:
        """Raises an InputError if `byte_count` more bytes would exceed `limit_gb` or the free disk space."""
        if byte_count == 0:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        used_bytes = sum(entry.stat().st_size for entry in self.root.glob("*/*/[!.]*.npy"))
        if used_bytes + byte_count > self.limit_gb * 1e9:
            raise InputError(
                f"The cache needs {byte_count / 1e9:.2f} GB in addition to the {used_bytes / 1e9:.2f} GB in "
                f"use, which exceeds store.limit_gb={self.limit_gb:g}. Raise it, or delete directories in "
                f"{self.root}."
            )
        if byte_count > (free_bytes := shutil.disk_usage(self.root).free):
            raise InputError(
                f"The cache needs {byte_count / 1e9:.2f} GB, and {self.root} has {free_bytes / 1e9:.2f} GB "
                "free. Free disk space, or point MICL_CACHE at a larger disk."
            )
