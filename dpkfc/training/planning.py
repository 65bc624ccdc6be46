"""The one way to a plan, for the launcher and for each entry point in Python."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from dpkfc.checks import require_number
from dpkfc.engine.batches import Batch
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner, probe_batches
from dpkfc.precondition.kfac import Kfac
from dpkfc.privacy.counting import Count, count_release, noisy_counts
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.strategy import Workload
from dpkfc.privacy.streams import Streams
from dpkfc.training.auto import momentum_of, trace_damping
from dpkfc.training.factor_releases import factor_releases
from dpkfc.training.heads import last_layer
from dpkfc.training.loop import LrSchedule
from dpkfc.training.sizes import batch_and_epochs
from dpkfc.training.steps import only_optimized
from dpkfc.training.untuned import Untuned, probes_at_hand

Auto = Literal["auto"]


def plan_run(
    schedule: Schedule, clipping: Clipping, preconditioner: Preconditioner | None, **budget: Any
) -> PrivacyPlan:
    """Plan a run, with what its preconditioner releases. `budget` is for `PrivacyPlan.create`."""
    factor = factor_releases(preconditioner, schedule)
    return PrivacyPlan.create(schedule, clipping, factor=factor, **budget)


def warn_if_seeded(seed: object, name: str) -> None:
    """Say before the first step that an argument makes the noise known, if it does."""
    if not isinstance(seed, Streams | None):
        warnings.warn(
            f"with a {name}, anyone who knows the seed can regenerate the noise, and the guarantee "
            "does not hold against them. Leave it out for a result that you will share.",
            stacklevel=3,
        )


def counted_unless_seeded(
    exact: int, epsilon: float | None, noise: float | None, seed: object
) -> Count | None:
    """Draw the noisy count of the units that a caller has brought, if its result may be shared."""
    if seed is not None or noise == 0 or epsilon == math.inf:
        return None
    require_number("epsilon", 1 if epsilon is None else epsilon)
    release, ranks = count_release(epsilon), Ranks.current()
    noisy = ranks.from_leader(lambda: noisy_counts([exact], release, Streams.create(None)))
    return Count(release, noisy, exact)


@dataclass(frozen=True)
class Planner:
    """Plans a run on the objects that a caller has brought, and chooses what is left to "auto"."""

    model: nn.Module
    optimizer: Optimizer
    preconditioner: Preconditioner | None
    example: tuple[Batch, Batch] | None

    def sizes(
        self,
        units: int,
        size: int | Auto,
        epochs: float | Auto,
        epsilon: float | None,
        delta: float,
    ) -> tuple[int, Any]:
        """Choose the batch size and the epochs, unless they are stated."""
        with only_optimized(self.model, self.optimizer):
            return batch_and_epochs(units, size, epochs, epsilon, delta, self._untuned.is_convex)

    @property
    def workload(self) -> Workload:
        """What correlated noise is fitted to. A scheduler comes later, so the rate is constant."""
        sizes = (x.numel() for group in self.optimizer.param_groups for x in group["params"])
        return Workload(momentum_of(self.optimizer), weights=sum(sizes))

    def clip(self, stated: Any) -> Any:
        """Choose the clip norm, unless it is stated."""
        if not (isinstance(stated, str) and stated == "auto"):
            return stated
        with only_optimized(self.model, self.optimizer):
            return self._untuned.clip()

    def head(self) -> nn.Linear:
        """Find the layer that a calibration would change."""
        source = probes_at_hand(self.model, self.preconditioner, self.example)
        with only_optimized(self.model, self.optimizer):
            found = last_layer(self.model, next(probe_batches(self.model, 2, 0, 2, source)).inputs)
        if found is None:
            raise UsageError(
                "calibrate=True needs logits that come straight from a trained linear layer with a "
                "bias. Move whatever follows that layer into the loss."
            )
        return found

    def settle(
        self, plan: PrivacyPlan, lr: Auto | None, schedule: LrSchedule = lambda done: 1.0
    ) -> Preconditioner | None:
        """Set the optimizer's rate if `lr` is "auto", and return the preconditioner to use."""
        if lr not in (None, "auto"):
            raise UsageError(
                f"lr must be 'auto' or None, not {lr!r}. Give the optimizer its number."
            )
        if lr and any("initial_lr" in group for group in self.optimizer.param_groups):
            raise UsageError(
                "a scheduler has already read the optimizer's rate, and would undo lr='auto'. "
                "Make it after make_private."
            )
        given = self.preconditioner
        if not (lr or plan.users):
            return given
        with only_optimized(self.model, self.optimizer):
            if lr:
                rate = self._untuned.rate(self.optimizer, plan, schedule)
                for group in self.optimizer.param_groups:
                    group["lr"] = rate
            if isinstance(given, Kfac) and given.trace_damping is None:
                return given.damped(trace_damping(self.model, plan))
        return given

    @cached_property
    def _untuned(self) -> Untuned:
        probes = partial(probes_at_hand, self.model, self.preconditioner, self.example)
        return Untuned(self.model, probes)
