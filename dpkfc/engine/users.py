"""A user's gradient is the mean over their rows, which lie next to each other in a step."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dpkfc.engine import numerics
from dpkfc.engine.batches import even_slices
from dpkfc.engine.terms import Dense, Term


class Part(NamedTuple):
    """Holds the gradients of some units, each as `size` times the gradient."""

    units: int
    terms: dict[str, Term]
    size: int = 1


def physical_slices(count: int, limit: int, sizes: Tensor | None) -> list[slice]:
    """Cut a step's rows into slices of at most `limit`, between users wherever that can be done."""
    if sizes is None or count <= limit:
        return even_slices(count, limit)
    ends, cuts = sizes.cumsum(0), [0]
    while cuts[-1] < count:
        whole = int(torch.searchsorted(ends, cuts[-1] + limit, right=True))
        end = int(ends[whole - 1]) if whole else 0
        cuts.append(end if end > cuts[-1] else cuts[-1] + limit)
    return [*map(slice, cuts, cuts[1:])]


class ByUser:
    """Turns the gradients of rows, as they arrive, into those of users with these `sizes`.

    Users of one size become one term, whose positions are all their rows', so the norms have their
    cross terms. Only a user who spans physical batches has a gradient stored, until their last row.
    """

    def __init__(self, sizes: Tensor, device: torch.device, least: int = 1) -> None:
        lengths, users = sizes.unique_consecutive(return_counts=True)
        self._runs = deque(zip(lengths.tolist(), (lengths * users).tolist(), strict=True))
        self._open, self._device, self._least = dict[str, Dense](), device, least

    def __call__(self, parts: Iterable[tuple[int, dict[str, Term]]]) -> Iterator[Part]:
        for count, terms in parts:
            start = 0
            while start < count:
                size, left = self._runs.popleft()  # and the rows that are left of that size
                room = min(left, count - start)
                taken = min(room, left % size or room // size * size or room)
                if left > taken:
                    self._runs.appendleft((size, left - taken))
                rows, start = slice(start, start + taken), start + taken
                with numerics.full_precision(self._device):
                    merged = {n: term.merged(rows, min(size, taken)) for n, term in terms.items()}
                    if taken < size:
                        merged = self._completed(merged, (left - taken) % size == 0)
                if taken >= size or (left - taken) % size == 0:
                    yield Part(max(1, taken // size), merged, max(size, self._least))

    def _completed(self, piece: dict[str, Term], is_last: bool) -> dict[str, Term]:
        for name, term in piece.items():
            self._open[name] = (
                term.stored() + self._open[name] if name in self._open else term.stored()
            )
        whole = dict[str, Term](self._open)
        if is_last:
            self._open = {}
        return whole
