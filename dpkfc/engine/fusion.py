"""Let torch.compile turn a long chain of elementwise operations into one kernel."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpkfc.engine.devices import moved

# Left to itself, Inductor stops at 64 operations, and computes a stack's inputs once for each.
_OPTIONS = {
    "max_fusion_size": 4096,
    "max_pointwise_cat_inputs": 1,
    "max_complex_pointwise_cat_inputs": 1,  # which an older torch lacks
}


def fused(
    function: Callable[..., Tensor], trial: Sequence[Tensor], device: torch.device
) -> Callable[..., Tensor]:
    """Compile a function as one graph, if on `device` that gives what the CPU's eager code does.

    Otherwise it warns, and returns the function as it is. The guarantee never rests on a compiler.
    """
    expected = function(*trial)
    try:
        from torch._inductor import config

        options: dict[str, Any] = {k: x for k, x in _OPTIONS.items() if hasattr(config, k)}
        compiled = torch.compile(function, fullgraph=True, dynamic=True, options=options)
        torch.testing.assert_close(compiled(*moved(trial, device)).cpu(), expected)
    except Exception as error:  # each compiler has errors of its own
        warnings.warn(
            f"torch.compile does not work on {device} ({str(error).strip().splitlines()[0]}), so "
            "secret noise is drawn many times more slowly. It is the same noise. On a GPU, "
            "torch.compile needs Triton and gcc.",
            stacklevel=2,
        )
        return function
    return compiled
