"""Time, the peak of the memory that tensors take, and the count of operations."""

import gc
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dpkfc.experiment.benchmark.cost import Work, work_of

_READ_BY_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    """Counts what torch computes on one kind of device inside a `with` block.

    Attributes:
        work: the operations other than views and allocations. On a GPU each is about one kernel.
        waits: those whose result the host needs, and so waits for on a GPU.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind, self.work, self.waits = device.type, list[Work](), 0

    @property
    def launches(self) -> int:
        """The number of operations."""
        return len(self.work)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        read, made = (
            {x.device.type for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}
            for tree in ((args, kwargs), result)
        )
        is_free = func.is_view or any(word in str(func) for word in ("empty", "unsafe_view"))
        if self._kind in read | made and not is_free:
            self.work.append(work_of(func, args, kwargs, result))
            is_read = _READ_BY_THE_HOST.intersection(func.tags)
            is_lookup = func is torch.ops.aten.index.Tensor and not any(
                x is not None and x.dtype == torch.bool for x in args[1]
            )
            self.waits += bool(is_read and not is_lookup) or bool(made - {self._kind})
        return result


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Time one call of `work`, including what it queues on a GPU."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def peak_bytes_of(work: Callable[[], object], device: torch.device) -> int | None:
    """Measure the peak of tensor memory during `work`, above what was allocated before.

    On a CPU this adds up torch's own allocation events. Apple's GPUs keep no peak, and give None.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
        gc.collect()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))
