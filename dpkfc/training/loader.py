"""A DataLoader whose batches are the ones that a run's own sampler draws."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from dpkfc.engine.batches import even_slices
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

    def split(self, limit: int | None) -> list["Draw"]:
        """Cut it into physical batches. An empty batch stays one."""
        slices = even_slices(len(self.rows), limit) if limit and len(self.rows) else [slice(None)]
        return [Draw(self.step, self.rows[x], n, len(slices)) for n, x in enumerate(slices)]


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
        options: those of `DataLoader` that do not choose rows.
    """

    def __init__(
        self,
        dataset: Any,
        drawer: Drawer,
        length: Callable[[], int],
        limit: int | None = None,
        **options: Any,
    ) -> None:
        self._indices = _Indices(length)
        self.drawer, self._limit = drawer, limit
        super().__init__(dataset, batch_sampler=self._indices, **options)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        parts = (part for draw in self.drawer.draws() for part in draw.split(self._limit))
        draws, self._indices.draws = itertools.tee(parts)
        batches = None
        for draw in draws:
            # Random transforms go by a row's place in its batch, as dropout does.
            with keyed(self.drawer.streams, f"loading/{draw.part}", draw.step, torch.device("cpu")):
                batches = super().__iter__() if batches is None else batches
                batch = next(batches)
            self.drawer.hand_over(draw)
            yield batch if len(draw.rows) else _emptied(batch)
        self.drawer.end_pass()


def options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """List the options of a loader that do not choose its rows."""
    return {name: getattr(loader, name) for name in _OPTIONS}


class _Indices:
    def __init__(self, length: Callable[[], int]) -> None:
        self.draws: Iterator[Draw] = iter(())
        self._length = length

    def __iter__(self) -> Iterator[list[int]]:
        return (draw.rows.tolist() or [0] for draw in self.draws)  # nothing cannot be collated

    def __len__(self) -> int:
        return self._length()


def _emptied(batch: Any) -> Any:
    if hasattr(batch, "data") and hasattr(batch, "keys"):  # a tokenizer's BatchEncoding
        return type(batch)(_emptied(batch.data))

    def is_texts(x: Any) -> bool:
        return isinstance(x, list | tuple) and len(x) == 1 and isinstance(x[0], str)

    def emptied(x: Any) -> Any:
        return x[:0] if is_texts(x) or (isinstance(x, Tensor) and x.ndim) else x

    return tree_map(emptied, batch, is_leaf=is_texts)
