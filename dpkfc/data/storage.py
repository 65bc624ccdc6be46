"""Limits on size, and rows kept in a temporary memory map."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from dpkfc.errors import UsageError
from dpkfc.files import expanded

Array: TypeAlias = NDArray[Any]

LIMITS = {"examples": 50_000_000, "classes": 10_000, "values an example": 2**22, "bytes": 2**38}
LIMITS["values a scan"] = 2**29  # as its file has it, which is decoded in memory
_CHUNK = 2**22  # values in memory at once


def require_within(what: str, count: int, source: object) -> None:
    """Refuse input that is past one of the `LIMITS`."""
    if count > LIMITS[what]:
        raise UsageError(f"{source} is past the limit of {LIMITS[what]:,} {what}.")


def locate(path: str, *, folder: bool | None = False) -> Path:
    """Find a user's file or folder. With `folder=None`, either will do."""
    found = expanded(path)
    try:
        is_there = {True: found.is_dir, False: found.is_file}[
            found.is_dir() if folder is None else folder
        ]
        if not (path and is_there()):
            kind = "folder" if folder else "file"
            raise UsageError(f"there is no {kind} '{path}' (looked from {Path.cwd()}).")
        require_within("bytes", found.stat().st_size, found)
    except OSError as error:
        raise UsageError(f"{found} cannot be read: {error.strerror}.") from None
    return found


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read a .npy file up to its values: their shape, order and type."""
    is_short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)


def chunks(count: int, shape: Sequence[int]) -> Iterator[slice]:
    """Cut rows of this shape into parts that fit in memory."""
    step = max(1, _CHUNK // max(1, math.prod(shape)))
    return (slice(start, start + step) for start in range(0, count, step))


def store(pieces: Iterable[Array], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Put the pieces end to end, as [N, *shape].

    The file is its owner's alone and has no name, so not even a kill leaves private rows behind.
    """
    try:
        with tempfile.TemporaryFile() as file:
            size = rows = 0
            for piece in pieces:
                rows += len(piece)
                size += file.write(piece.astype(dtype, copy=False).tobytes())
                require_within("bytes", size, "the stored data")
            file.flush()
            return (
                np.memmap(file, dtype).reshape(-1, *shape)
                if size
                else np.empty((rows, *shape), dtype)
            )
    except OSError as error:
        raise UsageError(
            f"the data cannot be stored in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
            "to a folder with room."
        ) from None
