"""The individual filter: each row is clipped to what is left of its own budget."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpkfc.engine.clipping import Clipping
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.training.ranks import Ranks


@dataclass(frozen=True, kw_only=True)
class _Filtered(Clipping):
    """For one step, whose rows the engine meets in order."""

    left: Tensor  # of each row's budget
    charges: list[Tensor] = field(default_factory=list)

    def weights(self, norms: Tensor) -> Tensor:
        start, bounds = sum(map(len, self.charges)), self.bounds(norms).double()
        room = self.left[start : start + len(norms)].clamp(min=0).sqrt() / bounds
        weights = torch.minimum(super().weights(norms), room.nan_to_num(0).to(norms))
        self.charges.append((weights * bounds).square().nan_to_num(0))
        return weights


class Spending:
    """Each row's sum of squared norms. It is private: only the row's own clipping may use it."""

    def __init__(self, plan: PrivacyPlan, device: torch.device) -> None:
        self._plan, self._charges = plan, list[Tensor]()
        self.spent = torch.zeros(plan.schedule.dataset_size, dtype=torch.float64, device=device)

    def clipping(self, ranks: Ranks) -> Clipping:
        bound, left = self._plan.clipping, self._most(self._plan.schedule.steps) - self.spent
        filtered = _Filtered(bound.norm, bound.style, left=ranks.shard(left))
        self._charges = filtered.charges
        return filtered

    def charge(self, ranks: Ranks) -> None:
        """For the step that used the last `clipping`."""
        charges = torch.zeros_like(self.spent)
        if self._charges:
            ranks.shard(charges).copy_(torch.cat(self._charges))
        ranks.add_up([charges])
        self.spent = self.spent + charges

    def restore(self, steps: int, spent: Tensor | None) -> None:
        """Without a record, every row has spent the most that it can have."""
        if spent is None:
            spent = torch.full_like(self.spent, self._most(steps))
        self.spent = spent.to(self.spent)

    def _most(self, steps: int) -> float:
        plan = self._plan
        return plan.mechanism.exposure(plan.schedule, steps) * plan.clipping.norm**2
