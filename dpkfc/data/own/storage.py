"""Limits on size, and rows kept in a temporary memory map."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpkfc.errors import UsageError

Array: TypeAlias = NDArray[Any]

LIMITS = {"examples": 50_000_000, "classes": 10_000, "values an example": 2**22, "bytes": 2**38}
_CHUNK = 2**22  # values in memory at once


def require_within(what: str, count: int, source: object) -> None:
    if count > LIMITS[what]:
        raise UsageError(f"{source} is past the limit of {LIMITS[what]:,} {what}.")


def locate(path: str, *, folder: bool = False) -> Path:
    found = Path(path).expanduser()
    try:
        if not (path and (found.is_dir() if folder else found.is_file())):
            kind = "folder" if folder else "file"
            raise UsageError(f"there is no {kind} '{path}' (looked from {Path.cwd()}).")
        require_within("bytes", found.stat().st_size, found)
    except OSError as error:
        raise UsageError(f"{found} cannot be read: {error.strerror}.") from None
    return found


def chunks(count: int, shape: Sequence[int]) -> Iterator[slice]:
    step = max(1, _CHUNK // math.prod(shape))
    return (slice(start, start + step) for start in range(0, count, step))


def store(pieces: Iterable[Array], shape: Sequence[int], dtype: DTypeLike) -> Array:
    """The pieces end to end, as [N, *shape].

    The file is its owner's alone and has no name, so not even a kill leaves private rows behind.
    """
    try:
        with tempfile.TemporaryFile() as file:
            size = 0
            for piece in pieces:
                size += file.write(piece.astype(dtype, copy=False).tobytes())
                require_within("bytes", size, "the stored data")
            file.flush()
            return (np.memmap(file, dtype) if size else np.empty(0, dtype)).reshape(-1, *shape)
    except OSError as error:
        raise UsageError(
            f"the data cannot be stored in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
            "to a folder with room."
        ) from None
