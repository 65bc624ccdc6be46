"""Cut a batch of texts by their lengths. A causal model never reads what follows a position."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import IGNORED, Batch, LossFn, device_of, map_batch, take

CHECK_LENGTH = 13  # a prime, so that a multiple of it shows an axis that grows with the length
_CPU_TOKENS, _GPU_TOKENS = 1024, 8192  # in memory at once, with their padding
_LEAST_FILL = 0.8  # a shorter text starts a new part, once this one is worth its overhead


@runtime_checkable
class CausalLoss(Protocol):
    """A loss on texts that may be cut off after their last target.

    Attributes:
        rows: the most texts in memory at once, if there is such a limit.
    """

    rows: int | None

    def suits(self, model: Any, inputs: Batch, targets: Batch) -> bool:
        """Tell whether this model and such a batch may be cut."""


def is_causal(model: nn.Module, loss_fn: LossFn, inputs: Batch, targets: Batch) -> bool:
    """Tell whether a batch may be cut by its lengths."""
    return isinstance(loss_fn, CausalLoss) and loss_fn.suits(model, inputs, targets)


def resized(batch: Batch, length: int) -> Batch:
    """Give texts this length, by cutting them or by repeating them."""
    return map_batch(lambda x: x[:, torch.arange(length, device=x.device) % x.shape[1]], batch)


def by_length(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Batch,
    targets: Batch,
    starts: Iterable[int] | None = None,
) -> Iterator[tuple[list[int] | None, Batch, Batch]]:
    """Yield a batch in parts that have little padding, each with its rows' places in the batch.

    With `starts`, the rows stay in order, and those from one start to the next stay together if
    they fit. A batch that cannot be cut comes whole, with None for its places.
    """
    if not is_causal(model, loss_fn, inputs, targets):
        yield None, inputs, targets
        return
    assert isinstance(loss_fn, CausalLoss)
    assert isinstance(inputs, Mapping)
    assert isinstance(targets, Tensor)
    places = torch.arange(1, targets.shape[1] + 1, device=targets.device)
    ends = (places * (targets != IGNORED)).amax(1).clamp(min=2)
    lengths, count = ends.tolist(), len(ends)
    if starts is None:
        units = [[row] for row in sorted(range(count), key=lengths.__getitem__, reverse=True)]
    else:
        units = [[*range(*pair)] for pair in itertools.pairwise(sorted({0, *starts, count}))]
    budget = _CPU_TOKENS if device_of(model).type == "cpu" else _GPU_TOKENS
    for rows in _parts(units, lengths, budget, loss_fn.rows or count, starts is None):
        longest = max(lengths[row] for row in rows)
        own = {key: x[:, :longest][rows] for key, x in inputs.items()}
        yield rows, own, take(targets[:, :longest], rows)


def _parts(
    units: list[list[int]], lengths: list[int], budget: int, most: int, is_sorted: bool
) -> Iterator[list[int]]:
    part, longest = list[int](), 0

    def fits(rows: list[int]) -> bool:
        length, count = max(lengths[row] for row in rows), len(part) + len(rows)
        is_unlike = is_sorted and length < _LEAST_FILL * longest and 4 * count * longest > budget
        return count <= most and count * max(length, longest) <= budget and not is_unlike

    for unit in units:
        for rows in [unit, *([row] for row in unit)]:  # the whole unit first, only to try it
            if part and not fits(rows):
                yield part
                part, longest = [], 0
            if rows is not unit:
                part, longest = [*part, *rows], max(longest, lengths[rows[0]])
    if part:
        yield part
