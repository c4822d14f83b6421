"""A restricted unpickler for lists, numbers, strings and arrays, which calls nothing that a file names.

NumPy's constructors are replaced too, because an object array built from raw bytes would hold pointers.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        # Many files were written by Python 2, whose byte strings need latin1.
        return _unwrap_stubs(_RestrictedUnpickler(file, encoding="latin1").load())


class _DtypeStub:
    """Replaces `numpy.dtype`."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _ArrayStub:
    """Replaces `numpy.ndarray`. Pickle sets the content after construction."""

    def __init__(self, *_: Any) -> None:
        self.content: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.content = (
            data if isinstance(data, list) else _build_array(data, dtype, shape, "F" if is_fortran else "C")
        )


def _encode_latin1(text: str = "", _encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


def _build_array(data: Any, dtype: _DtypeStub, shape: tuple[int, ...], order: Any, *_: Any) -> np.ndarray:
    # `frombuffer` rejects object dtypes.
    values = np.frombuffer(
        _encode_latin1(data) if isinstance(data, str) else data, dtype.byte_order + dtype.code
    )
    return values.reshape(shape, order=order)


def _build_scalar(dtype: _DtypeStub, data: Any) -> Any:
    return _build_array(data, dtype, (), "C").item()


_NUMPY_REPLACEMENTS = {
    "dtype": _DtypeStub,
    "ndarray": _ArrayStub,
    "_reconstruct": _ArrayStub,
    "_frombuffer": _build_array,
    "scalar": _build_scalar,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _NUMPY_REPLACEMENTS:
            return _NUMPY_REPLACEMENTS[name]
        if (module, name) in {("_codecs", "encode"), ("__builtin__", "bytes")}:
            return _encode_latin1
        raise pickle.UnpicklingError(f"it calls {module}.{name}, and only lists and NumPy arrays are loaded")


def _unwrap_stubs(value: Any) -> Any:
    if isinstance(value, _ArrayStub):
        return _unwrap_stubs(value.content)
    if isinstance(value, dict):
        return {key: _unwrap_stubs(item) for key, item in value.items()}
    return [_unwrap_stubs(item) for item in value] if isinstance(value, list | tuple) else value
