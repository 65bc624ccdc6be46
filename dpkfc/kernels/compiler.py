"""Compile a kernel for this very CPU when it is first needed, and call it on tensors."""

import ctypes
import functools
import platform
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

# With gcc, OpenMP's threads are torch's own. No fast-math: NaN must spread, and sums keep order.
_COMMAND = ("gcc", "-O2", "-march=native", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC")
_NUMBERS: dict[type, Callable[..., object]] = {int: ctypes.c_long, float: ctypes.c_double}
_IS_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")


@functools.cache
def compiled(name: str) -> Callable[..., None] | None:
    """Return the function of `name`.c, or None where torch has to do its work.

    It takes tensors as pointers, and numbers as longs or doubles. The number of threads follows.
    Nothing is kept on disk, since the nodes of a cluster share files but may differ in their CPUs.
    """
    if not _IS_SUPPORTED:
        return None
    source = Path(__file__).with_name(f"{name}.c")
    try:
        with tempfile.TemporaryDirectory(prefix="dpkfc-", ignore_cleanup_errors=True) as folder:
            library = f"{folder}/{name}.so"
            command = [*_COMMAND, str(source), "-o", library, "-lm"]
            subprocess.run(command, check=True, capture_output=True, errors="replace")
            return functools.partial(_call, ctypes.CDLL(library)[name])
    except subprocess.CalledProcessError as error:
        cause = next((x for x in error.stderr.splitlines() if "error" in x), "gcc failed")
    except OSError as error:
        cause = str(error)
    warnings.warn(
        f"dpkfc cannot compile its CPU kernels ({cause}), so a step may take a quarter longer. "
        "The results are the same. For full speed, install gcc and the C library's headers, and "
        "let TMPDIR name a folder from which programs may run.",
        stacklevel=1,
    )
    return None


def _call(function: Callable[..., int], *arguments: Tensor | float) -> None:
    values = (
        ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else _NUMBERS[type(x)](x)
        for x in (*arguments, torch.get_num_threads())
    )
    if function(*values):
        raise MemoryError("no memory is left for the norms. Lower physical_batch_size.")
