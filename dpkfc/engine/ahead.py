"""Read the next batch on the host while a GPU works on this one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from dpkfc.engine.batches import Batch, Fetch, map_batch, pinned


class ReadAhead:
    """A fetch whose rows are read and pinned by a thread, if it was told to `expect` them.

    `read` must draw no random numbers. `finish` moves its result to the device, and decodes it.
    """

    def __init__(
        self,
        read: Fetch,
        finish: Callable[[Batch, Batch], tuple[Batch, Batch]],
        device: torch.device,
    ) -> None:
        self._read, self._finish, self._device = read, finish, device
        self._thread = ThreadPoolExecutor(1)
        self._expected: tuple[Tensor, Future[list[Batch]]] | None = None

    def __call__(self, indices: Tensor) -> tuple[Batch, Batch]:
        expected, self._expected = self._expected, None
        is_read = expected is not None and torch.equal(expected[0], indices)
        return self._finish(
            *(expected[1].result() if expected and is_read else self._read(indices))
        )

    def expect(self, indices: Tensor) -> None:
        """Start to read the rows that the next call will ask for."""
        self._expected = indices, self._thread.submit(self._pinned, indices)

    def _pinned(self, indices: Tensor) -> list[Batch]:
        with torch.cuda.device(self._device):  # a new thread would start CUDA on the first GPU
            return [map_batch(pinned, batch) for batch in self._read(indices)]
