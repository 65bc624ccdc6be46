"""Refuse a model that reads its padding, where batches are padded to their longest example.

One long example then changes the gradients of all its batch mates, and no clip norm bounds that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dpkfc.errors import UsageError

_ROWS = 8  # of a batch are tried
Run = Callable[[list[Tensor]], Any]


class Padding(NamedTuple):
    """The last `length` of a row's `total` positions, or the first.

    It `is_sure` unless the filler is also a real value, in which one row may end by chance.
    """

    row: int
    length: int
    total: int
    is_left: bool
    is_sure: bool


@dataclass
class PaddingCheck:
    """Watches the shapes of one kind of batch. Once they change, it tests the model on real rows.

    It tests again whenever the number of batches has doubled, as the weights change what shows.
    """

    _first: list[torch.Size] | None = None
    _axes: dict[int, int] = field(default_factory=dict)  # the one that varies, by a tensor's place
    _seen: int = 0
    _due: int = 0

    def see(self, batch: Sequence[Tensor], run: Run) -> list[Padding]:
        """Raise if examples' results change with their padding, and return what was tried."""
        shapes, self._seen = [x.shape[1:] for x in batch], self._seen + 1
        self._first = self._first or shapes
        for place, (first, shape) in enumerate(zip(self._first, shapes, strict=False)):
            if len(first) == len(shape) and first != shape:
                self._axes[place] = next(n for n, x in enumerate(first, 1) if x != shape[n - 1])
        if not self._axes or self._seen < self._due:
            return []
        paddings = self._paddings(batch)
        outcomes = {padding: self._is_read(batch, padding, run) for padding in paddings}
        if any(outcome is not None for outcome in outcomes.values()):
            self._due = 2 * self._seen
        if _is_proof([padding for padding, is_read in outcomes.items() if is_read]):
            refuse_padding("the model reads the padding")
        return paddings

    def _paddings(self, batch: Sequence[Tensor]) -> list[Padding]:
        """Find the rows with the most filler, in all tensors whose length varies."""
        varying = [batch[place].detach().movedim(axis, 1) for place, axis in self._axes.items()]
        # Positions and token types may be the same in all rows, and then show no padding.
        if not (telling := [x.cpu() for x in varying if (x != x[:1]).any()]):
            return []
        total = telling[0].shape[1]
        right, left = (
            torch.stack([_filler(x if is_left else x.flip(1)) for x in telling]).amin(0)
            for is_left in (False, True)
        )
        is_left = bool((left - left.min()).sum() > (right - right.min()).sum())
        runs, is_sure = left if is_left else right, False
        for lengths in (x.cpu() for x in batch if x.ndim == 1 and not x.is_floating_point()):
            if ((total - runs <= lengths) & (lengths <= total)).all():  # a real end may look alike
                runs, is_sure = total - lengths.long(), True
        runs, rows = (runs - runs.min()).sort(descending=True)
        if not (is_sure or runs[0] > 2 or (runs == 2).sum() > 1):  # a doubled word is no padding
            return []
        fillers = (_count_like(x, x[rows[0], 0 if is_left else -1]) for x in telling)
        is_sure |= int(runs.sum()) in fillers
        pairs = zip(rows[:_ROWS].tolist(), runs.tolist(), strict=False)
        return [Padding(row, length, total, is_left, is_sure) for row, length in pairs if length]

    def _is_read(self, batch: Sequence[Tensor], padding: Padding, run: Run) -> bool | None:
        """None if the example tells nothing."""
        whole = [x[padding.row : padding.row + 1] for x in batch]
        short = [*whole]
        try:
            for place, axis in self._axes.items():
                kept = whole[place].shape[axis] - padding.length
                short[place] = whole[place].narrow(axis, padding.length * padding.is_left, kept)
            with torch.no_grad():
                results = zip(tree_leaves(run(whole)), tree_leaves(run(short)), strict=False)
        except (RuntimeError, IndexError, ValueError):  # it is too short for the model
            return None
        pairs = [(a, b) for a, b in results if isinstance(a, Tensor) and a.is_floating_point()]
        differences = [_differ(a, b, padding.is_left) for a, b in pairs if a.ndim and a.any()]
        return any(differences) if differences else None


def require_unscored(paddings: Sequence[Padding], gradients: Iterable[Tensor]) -> None:
    """Raise if a loss has a gradient in the outputs at padded positions."""
    for gradient in (x for x in gradients if x.ndim > 2):
        own = [x for x in paddings if x.total == gradient.shape[1]]
        ends = [slice(x.length) if x.is_left else slice(-x.length, None) for x in own]
        if _is_proof([x for x, end in zip(own, ends, strict=True) if gradient[x.row, end].any()]):
            refuse_padding("the loss scores the padding")


def refuse_padding(cause: str) -> NoReturn:
    """Raise, since `cause` makes an example's gradient depend on its padding."""
    raise UsageError(
        f"the batches are padded to their longest example, and {cause}. So one example changes "
        "the others' gradients, and the guarantee does not hold. Mask or pack the padding, and "
        "ignore it in the loss, or pad every batch to one length."
    )


def _is_proof(suspects: Sequence[Padding]) -> bool:
    return len(suspects) > 2 or any(padding.is_sure for padding in suspects)


def _count_like(rows: Tensor, filler: Tensor) -> int:
    return int((rows == filler).reshape(*rows.shape[:2], -1).all(2).sum())


def _filler(rows: Tensor) -> Tensor:
    """Count the first positions of each row that hold the value with the longest runs there.

    A row that is constant does not vote, since a mask is so in the longest example.
    """
    rows = rows.reshape(*rows.shape[:2], -1)
    runs, starts = (rows == rows[:, :1, :1]).all(2).cumprod(1).sum(1), rows[:, 0, 0]
    votes = (starts[:, None] == starts) * (runs % rows.shape[1])
    return runs * (starts == starts[votes.sum(1).argmax()])


def _differ(padded: Tensor, short: Tensor, is_left: bool) -> bool:
    """Compare two results, at the positions that both have."""
    for axis, (length, kept) in enumerate(zip(padded.shape, short.shape, strict=True)):
        padded = padded.narrow(axis, (length - kept) * is_left, kept)
    is_coarse = padded.element_size() < 4 or torch.is_autocast_enabled(padded.device.type)
    is_exact = padded.device.type == "cpu"  # a GPU's float32 products may be TF32
    tolerance = 0.05 if is_coarse else 1e-4 if is_exact else 5e-3
    padded, short = (x.float().nan_to_num(0, 0, 0) for x in (padded, short))
    return bool((padded - short).norm() > tolerance * padded.norm())
