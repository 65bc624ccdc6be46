"""Read the values of a pickle with NumPy arrays, and call nothing that the file names."""

import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpkfc.data.storage import npy_header
from dpkfc.errors import UsageError

_NUMPY = {"_reconstruct", "ndarray", "dtype", "scalar"}


class _Note:
    """Stands in for NumPy's own classes and functions, and only notes what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Note]:
        if module.partition(".")[0] != "numpy" or name not in _NUMPY:
            raise pickle.UnpicklingError(f"it is not only arrays, and asks to run {module}.{name}")
        return type(name, (_Note,), {})


def unpickle(file: IO[bytes]) -> Any:
    """Read a pickle of lists, dicts, texts, numbers and arrays, even one from Python 2."""
    return _plain(_Unpickler(file, encoding="latin1").load())


def read_objects(path: Path) -> list[Any]:
    """Read a .npy file of lists, dicts, texts, numbers and arrays of those."""
    try:
        with path.open("rb") as file:
            npy_header(file)
            return [*unpickle(file)]
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"{path} cannot be read: {reason}. Download it again.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [x if isinstance(x, str | float) else _plain(x) for x in value]
    if not isinstance(value, _Note):
        return value
    if value.state is None:  # a scalar
        return _numbers(*value.arguments).item()
    _, shape, kind, is_fortran, content = value.state
    if isinstance(content, list):
        return _plain(content)
    return _numbers(kind, content).reshape(shape, order="F" if is_fortran else "C")


def _numbers(kind: _Note, content: bytes | str) -> np.ndarray:
    """`frombuffer` refuses any type that holds objects."""
    if isinstance(content, str):  # Python 2's bytes
        content = content.encode("latin1")
    return np.frombuffer(content, np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1]))
