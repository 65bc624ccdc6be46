"""Cut a step's rows into physical batches that fit the device's memory."""

import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from dpkfc.checks import require_count
from dpkfc.engine.batches import Batch
from dpkfc.engine.users import physical_slices

PHYSICAL_BATCH_SIZE = 320
_SHARE = 0.7  # of the free memory. The rest is for fragments, and for batches of longer examples.
_T = TypeVar("_T")


@dataclass
class Limit:
    """The most rows in memory at once. If it `follows_memory`, it grows to what a GPU has free."""

    rows: int
    follows_memory: bool = False

    def __post_init__(self) -> None:
        require_count("physical_batch_size", self.rows)
        self._first: tuple[int, int] | None = None  # the bytes before that step, and its rows

    def before_step(self, device: torch.device, rows: int) -> None:
        """Watch one step, and then size the batches by the memory that each of its rows took."""
        if not (self.follows_memory and device.type == "cuda" and rows):
            return
        held = torch.cuda.memory_allocated(device)
        if self._first is None:
            self._first = held, rows
            return
        # The peak may be from before, and includes what does not grow with the rows.
        each = max(1, torch.cuda.max_memory_allocated(device) - self._first[0]) / self._first[1]
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held
        self.rows, self.follows_memory = max(self.rows, int(_SHARE * free / each)), False

    def fitting(self, work: Callable[[], _T], largest: Callable[[], int]) -> _T:
        """Do work that reads `rows`. If a GPU's memory runs out, halve those and start again."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if largest() <= 1:
                    raise
            gc.collect()  # here, where the error no longer holds the failed pass's tensors
            self.rows, self.follows_memory = (largest() + 1) // 2, False
            warnings.warn(
                f"the GPU's memory ran out, so this goes on with physical_batch_size={self.rows}. "
                "No step is lost.",
                stacklevel=2,
            )


@dataclass
class PhysicalBatches:
    """Loads one step's `count` rows in parts, and can do so again in smaller ones.

    `expect` is told of the part after the one that was just loaded, or None after the last.
    """

    load: Callable[[slice], tuple[Batch, Batch]]
    count: int
    sizes: Tensor | None
    limit: Limit
    expect: Callable[[slice | None], None] = lambda part: None

    def __iter__(self) -> Iterator[tuple[Batch, Batch]]:
        parts = self.parts()
        for part, following in zip(parts, [*parts[1:], None], strict=False):
            loaded = [self.load(part)]
            self.expect(following)
            yield loaded.pop()  # so that only the reader holds it

    def parts(self) -> list[slice]:
        """Cut the rows at the present limit."""
        return physical_slices(self.count, self.limit.rows, self.sizes)

    def largest(self) -> int:
        """Count the rows of the largest part."""
        return max((part.stop - part.start for part in self.parts()), default=0)


def in_memory(batches: object, work: Callable[[], _T]) -> _T:
    """Do work on these batches, and again on smaller ones if they are too large and can be cut."""
    if isinstance(batches, PhysicalBatches):
        return batches.limit.fitting(work, batches.largest)
    return work()
