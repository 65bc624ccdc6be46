"""How each step is clipped: to one bound, or to what is left of each row's own budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpkfc.engine.clipping import Clipping
from dpkfc.engine.devices import in_float64
from dpkfc.engine.ranks import Ranks


@dataclass
class NoFilter:
    """Clips every step alike, and remembers nothing of the rows."""

    clipping: Clipping
    spent: Tensor | None = field(default=None, init=False)

    @contextmanager
    def step(self, ranks: Ranks) -> Iterator[Clipping]:
        """Yield the clipping for one step, whose rows the engine meets in order."""
        yield self.clipping

    def restore(self, steps: int, spent: Tensor | None) -> None:
        """Resume after `steps` steps that another process took, with each row's saved spending."""


@dataclass
class IndividualFilter(NoFilter):
    """Keeps each row's sum of squared norms, which is private, below `steps` x clip^2."""

    rows: int
    steps: float
    device: torch.device

    def __post_init__(self) -> None:
        self.spent: Tensor = in_float64(torch.zeros(self.rows, device=self.device))

    @contextmanager
    def step(self, ranks: Ranks) -> Iterator[Clipping]:
        left = ranks.shard(self.steps * self.clipping.norm**2 - self.spent)
        yield (filtered := _Filtered(self.clipping.norm, rule=self.clipping, left=left))
        self.charge(filtered.charges, ranks)

    def charge(self, own: list[Tensor], ranks: Ranks) -> None:
        """Add one step's squared norms to `spent`. Each rank passes those of its own rows."""
        charges = torch.zeros_like(self.spent)
        if own:
            ranks.shard(charges).copy_(torch.cat(own))
        ranks.add_up([charges])
        self.spent = self.spent + charges

    def restore(self, steps: int, spent: Tensor | None) -> None:
        if spent is None:  # without a record, every row has spent the most that it can have
            spent = torch.full_like(self.spent, min(steps, self.steps) * self.clipping.norm**2)
        self.spent = spent.to(self.spent)


@dataclass(frozen=True, kw_only=True)
class _Filtered(Clipping):
    needs_order = True
    rule: Clipping
    left: Tensor  # of each row's budget
    charges: list[Tensor] = field(default_factory=list)

    def weights(self, norms: Tensor) -> Tensor:
        start, bounds = sum(map(len, self.charges)), in_float64(self.bounds(norms))
        room = self.left[start : start + len(norms)].clamp(min=0).sqrt() / bounds
        room = room.nan_to_num(0).to(norms)
        weights = self.rule.weights(norms).clamp(-room, room)  # a user's rule may turn a gradient
        self.charges.append((in_float64(weights) * bounds).square().nan_to_num(0))
        return weights
