"""Follow our batches through a loader that another library has built around our sampler."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from dpkfc.training.loader import Draw


class Lent:
    """Holds the batches that such a loader has drawn, until the model is called on them.

    A batch is known by its turn and its size, since the loader may run ahead of the loop.
    """

    def __init__(self) -> None:
        self._draws, self._skips = deque[Draw](), deque[bool]()
        self._parts, self._rows = 0, 0  # of the first draw, that the loop has had

    def lend(self, draws: Iterable[Draw]) -> Iterator[list[int]]:
        """Yield the rows of each draw."""
        for draw in draws:
            self._draws.append(draw)
            yield draw.rows.tolist()

    def signal(self, has_more: bool) -> None:
        """Note that the loader has cut a part off its latest batch, and whether more follow."""
        self._skips.append(has_more)

    def take(self, count: int) -> Draw | None:
        """Take the next batch or part of one, if it has this many rows."""
        if not self._draws:
            return None
        left = len((draw := self._draws[0]).rows) - self._rows
        has_more = bool(self._skips and self._skips[0])
        if not (0 < count < left if has_more else count == left):
            return None
        rows = draw.rows[self._rows :][:count]
        part = Draw(draw.step, rows, self._parts, self._parts + 1 + has_more)
        self._parts, self._rows = (self._parts + 1, self._rows + count) if has_more else (0, 0)
        if self._skips:
            self._skips.popleft()
        if not has_more:
            self._draws.popleft()
        return part


def adopt(loader: Any, ours: Any, module: Any) -> None:
    """Let a script go on with its own Poisson loader, whose batches are then drawn by us.

    A LightningModule's trainer asks for that loader anew, and gets ours in its place.
    """
    if is_poisson(loader):
        vars(loader)["batch_sampler"] = ours.batch_sampler
    if trainer := getattr(module, "_trainer", None):
        source = trainer.fit_loop._data_source
        request = source.dataloader

        def swapped() -> Any:
            is_same = is_poisson(found := request()) and len(found.dataset) == len(ours.dataset)
            return ours if is_same else found

        source.dataloader = swapped


def is_poisson(loader: Any) -> bool:
    """Whether a loader has one of Opacus's samplers, as its `DPDataLoader` does."""
    kind = type(getattr(loader, "batch_sampler", None))
    return kind.__module__ == "opacus.utils.uniform_sampler"
