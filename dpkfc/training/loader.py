"""A DataLoader whose batches are the ones that a run's own sampler draws."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import BatchSampler, DataLoader

from dpkfc.engine.numerics import replaced
from dpkfc.errors import UsageError
from dpkfc.privacy.dropout import keyed
from dpkfc.privacy.streams import Streams

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Draw(NamedTuple):
    """Holds the rows of one step's batch, or of its `part`-th physical batch out of `parts`."""

    step: int
    rows: Tensor
    part: int = 0
    parts: int = 1

    def split(self, parts: int) -> list["Draw"]:
        """Cut it into this many physical batches, of about equal size."""
        each = enumerate(self.rows.tensor_split(parts))
        return [Draw(self.step, rows, number, parts) for number, rows in each]


class Drawer(Protocol):
    """Chooses a loader's batches, and is told when the loop gets each."""

    @property
    def streams(self) -> Streams:
        """The run's random streams."""

    def draws(self) -> Iterable[Draw]:
        """Draw the batches of one pass over the loader. Workers take them ahead of the loop."""

    def hand_over(self, draw: Draw) -> None:
        """Note that the loop now holds this batch."""

    def end_pass(self) -> None:
        """Note that the loop has come back for more after the last batch."""


class PrivateLoader(DataLoader[Any]):
    """Loads a drawer's batches, with any workers and prefetching.

    An empty one has tensors of no rows.

    Args:
        length: the steps in one pass.
        limit: the most rows at a time. A larger batch comes in several parts.
        padded: whether `length` counts parts, and batches are cut finer until there are so many.
        lend: yields each batch's rows to a loader that is built around this one's `batch_sampler`.
        on_leaving: is called if a loop leaves a pass before its end.
        options: those of `DataLoader` that do not choose rows.
    """

    def __init__(
        self,
        dataset: Any,
        drawer: Drawer,
        length: Callable[[], int],
        limit: int | None = None,
        padded: bool = False,
        lend: Callable[[], Iterator[list[int]]] | None = None,
        on_leaving: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> None:
        self._on_leaving = on_leaving
        self._indices = _Indices(length, lend)
        self.drawer, self._limit, self._padded = drawer, limit, padded
        if lend and not isinstance(collate := options["collate_fn"], _OrEmpty):
            options["collate_fn"] = _OrEmpty(collate, dataset)
        super().__init__(dataset, batch_sampler=self._indices, **options)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        draws, ahead = itertools.tee(self._parts())
        batches = None
        for draw in draws:
            # Random transforms go by a row's place in its batch, as dropout does.
            with keyed(self.drawer.streams, f"loading/{draw.part}", draw.step, torch.device("cpu")):
                if batches is None:
                    with replaced(self._indices, "draws", ahead):
                        batches = super().__iter__()
                batch = next(batches)
            self.drawer.hand_over(draw)
            try:
                yield batch if len(draw.rows) else _emptied(batch)
            except GeneratorExit:
                self._on_leaving()
                raise
        self.drawer.end_pass()

    def _parts(self) -> Iterator[Draw]:
        def needed(draw: Draw) -> int:
            return max(1, -(-len(draw.rows) // self._limit)) if self._limit else 1

        if not self._padded:
            return (part for draw in self.drawer.draws() for part in draw.split(needed(draw)))
        counts = [*map(needed, draws := [*self.drawer.draws()])]
        longest = sorted((-len(x.rows) / (counts[n] + 1), n) for n, x in enumerate(draws))
        for _ in range(len(self) - sum(counts)):
            counts[n := longest[0][1]] += 1
            heapq.heapreplace(longest, (-len(draws[n].rows) / (counts[n] + 1), n))
        return itertools.chain.from_iterable(map(Draw.split, draws, counts))


def options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """List the options of a loader that do not choose its rows."""
    return {name: getattr(loader, name) for name in _OPTIONS}


class _Indices(BatchSampler):
    """`batch_size` is the expected one, from which Opacus guesses the number of parts."""

    def __init__(
        self, length: Callable[[], int], lend: Callable[[], Iterator[list[int]]] | None
    ) -> None:
        self.draws: Iterator[Draw] | None = None
        self._length, self._lend = length, lend

    def __iter__(self) -> Iterator[list[int]]:
        if self.draws is not None:
            return (draw.rows.tolist() or [0] for draw in self.draws)  # nothing cannot be collated
        if self._lend is None:
            raise UsageError("this loader's sampler serves no other loader. Use the loader itself.")
        return self._lend()

    def __len__(self) -> int:
        return self._length()


@dataclass
class _OrEmpty:
    """Collates no rows too."""

    collate: Callable[[Any], Any]
    dataset: Any

    def __call__(self, rows: Any) -> Any:
        return self.collate(rows) if len(rows) else _emptied(self.collate([self.dataset[0]]))


def _emptied(batch: Any) -> Any:
    if hasattr(batch, "data") and hasattr(batch, "keys"):  # a tokenizer's BatchEncoding
        return type(batch)(_emptied(batch.data))

    def is_texts(x: Any) -> bool:
        return isinstance(x, list | tuple) and len(x) == 1 and isinstance(x[0], str)

    def emptied(x: Any) -> Any:
        return x[:0] if is_texts(x) or (isinstance(x, Tensor) and x.ndim) else x

    return tree_map(emptied, batch, is_leaf=is_texts)
