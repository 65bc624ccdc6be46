"""Rows of float32 in a file that only its owner can read, since they come from private data."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from dpkfc.errors import UsageError

_NOTICE = """\
These files hold features of training examples, computed without noise. Guard them as you guard the
data. They can be deleted at any time, and are then computed again.
"""


@contextlib.contextmanager
def holding(path: Path) -> Iterator[None]:
    """Lock a cache file inside this block, so that other jobs that want it wait.

    Its folder is created if need be, and made readable by its owner alone.
    """
    folder = path.parent
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        (folder / "README.txt").write_text(_NOTICE)
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            yield
    except OSError as error:
        raise UsageError(
            f"features cannot be cached in {folder}: {error.strerror or error}. Set cache_root to "
            "a folder of your own that has room."
        ) from None


def read(path: Path, count: int) -> Tensor | None:
    """Map a cache file of `count` rows into memory, or return None if it is missing or damaged."""
    if not path.exists():
        return None
    with contextlib.suppress(ValueError, EOFError, TypeError):
        array = np.load(path, mmap_mode="c")  # jobs on one machine share the pages
        if len(array) == count:
            return torch.from_numpy(array)
    warnings.warn(f"{path} is damaged, and is computed again", stacklevel=2)
    return None


def write(path: Path, count: int, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Write a cache file atomically, from batches of (row numbers, rows) in any order.

    Only one batch is in memory at a time.
    """
    partial, start = path.with_suffix(".partial"), 0
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
            for numbers, rows in batches:
                if not start:
                    shape = (count, *rows.shape[1:])
                    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    start = file.tell()
                for number, row in zip(numbers.tolist(), rows.numpy().astype("<f4"), strict=True):
                    file.seek(start + number * row.nbytes)
                    file.write(row.tobytes())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
