"""A user's gradient is the mean over their rows, which lie next to each other in a step."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dpkfc.engine import numerics
from dpkfc.engine.batches import even_slices, send
from dpkfc.engine.rows import Groups, ceiling_of
from dpkfc.engine.terms import Dense, Term


class Part(NamedTuple):
    """Holds the gradients of some units, each as `size` times the gradient."""

    units: int
    terms: dict[str, Term]
    size: int | Tensor = 1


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

    Users of like sizes become one term, whose positions are all their rows', so the norms have
    their cross terms. Only a user who spans physical batches has a gradient stored meanwhile.
    """

    def __init__(self, sizes: Tensor, device: torch.device, least: int = 1) -> None:
        self._sizes, self._done = deque(sizes.tolist()), 0  # the first user's rows that have come
        self._open, self._device, self._least = dict[str, Dense](), device, least

    def __call__(self, parts: Iterable[tuple[int, dict[str, Term]]]) -> Iterator[Part]:
        for count, terms in parts:
            start = 0
            while start < count:
                size, whole = self._sizes[0], self._whole_users(count - start)
                groups = Groups(
                    start, whole or [min(size - self._done, count - start)], self._device
                )
                start = groups.examples.stop
                with numerics.full_precision(self._device):
                    merged = {name: term.merged(groups) for name, term in terms.items()}
                    if not whole:
                        self._done = (self._done + groups.size) % size
                        merged = self._completed(merged, not self._done)
                if whole or not self._done:
                    yield Part(
                        len(groups.sizes), merged, self._divisors(whole or [self._sizes.popleft()])
                    )

    def _whole_users(self, room: int) -> list[int]:
        """Take the next users of like sizes whose rows all lie in the next `room`."""
        sizes, taken, ceiling = self._sizes, list[int](), ceiling_of(self._sizes[0])
        while sizes and not self._done and sizes[0] <= room and ceiling_of(sizes[0]) == ceiling:
            room -= sizes[0]
            taken.append(sizes.popleft())
        return taken

    def _divisors(self, sizes: list[int]) -> int | Tensor:
        divisors = [max(size, self._least) for size in sizes]
        return divisors[0] if len({*divisors}) == 1 else send(torch.tensor(divisors), self._device)

    def _completed(self, piece: dict[str, Term], is_last: bool) -> dict[str, Term]:
        for name, term in piece.items():
            self._open[name] = (
                term.stored() + self._open[name] if name in self._open else term.stored()
            )
        whole = dict[str, Term](self._open)
        if is_last:
            self._open = {}
        return whole
