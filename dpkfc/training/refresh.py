"""Keep a preconditioner's transforms up to date, and make the releases that are planned for it."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from dpkfc.engine.batches import Fetch, device_of, fetched, is_sharded
from dpkfc.engine.core import Engine
from dpkfc.engine.devices import moved
from dpkfc.engine.numerics import precise
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.terms import Dense, Term
from dpkfc.engine.uses import Transform, Use
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.precondition.private import PrivateKfac
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.privacy.users import Roster
from dpkfc.training.physical import Limit

_LEAST_BATCH = 8


def factor_releases(preconditioner: Preconditioner | None, schedule: Schedule) -> int:
    """Count the noisy releases that a preconditioner makes over the whole run."""
    if preconditioner is None:
        return 0
    refreshes = math.ceil(schedule.steps / schedule.period(preconditioner.refresh_epochs))
    return preconditioner.releases(refreshes)


class Preconditioning:
    """Holds the transforms that a run applies before clipping. This base has none: DP-SGD."""

    transforms: Sequence[Transform] = ()
    repeats = False  # whether the optimizer's move goes through them too

    def before(self, step: int, fetch: Fetch | None) -> None:
        """Bring the transforms up to date for this step."""

    def releases_at(self, step: int) -> bool:
        """Tell whether `before` reads the private data at this step."""
        return False

    def apply(self, direction: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Send a direction in the weights, by parameter name, through the transforms."""
        if not self.transforms:
            return dict(direction)
        stacked = self.apply_to_each({name: x[None] for name, x in direction.items()})
        return {name: x[0] for name, x in stacked.items()}

    def apply_to_each(self, directions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Do the same for several directions, which lie along a first axis."""
        found = dict(directions)
        for transform in self.transforms:
            terms: dict[str, Term] = {n: Dense(precise(found[n])) for n in transform.names}
            found |= {name: x.dense() for name, x in transform.apply([Use(terms)]).items()}
        return found

    def updating(self) -> AbstractContextManager[None]:
        """Return the context in which the optimizer takes its step."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Return the present estimate, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a saved estimate."""


@dataclass
class FromProbes(Preconditioning):
    """Estimates a preconditioner anew in each period, at no cost in privacy."""

    preconditioner: Preconditioner
    engine: Engine[Any]
    plan: PrivacyPlan
    streams: Streams
    batch_limit: int

    def __post_init__(self) -> None:
        self.period = self.plan.schedule.period(self.preconditioner.refresh_epochs)
        self.repeats = self.preconditioner.repeat
        self._estimate: Any = None
        self._estimated_in: int | None = None  # the period that the estimate belongs to

    def before(self, step: int, fetch: Fetch | None) -> None:
        if (period := step // self.period) != self._estimated_in:
            self._estimate, self._estimated_in, self.transforms = None, None, ()  # frees memory
            self._adopt(self._estimated(step, fetch), period)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """With `repeat`, send the optimizer's move through the transforms too."""
        repeated = self.transforms if self.repeats else ()
        weights = {
            n: self.engine.model.get_parameter(n).detach() for x in repeated for n in x.names
        }
        before = {name: weight.clone() for name, weight in weights.items()}
        yield
        if repeated:
            for name, move in self.apply({n: weights[n] - before[n] for n in weights}).items():
                weights[name].copy_(before[name] + move)

    def state_dict(self) -> dict[str, Any]:
        return {"estimate": self._estimate, "period": self._estimated_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["period"] is not None:
            self._adopt(moved(state["estimate"], device_of(self.engine.model)), state["period"])

    def _estimated(self, step: int, fetch: Fetch | None) -> Any:
        model, seed = self.engine.model, self.streams.seed("probes", step // self.period)
        limit = Limit(self.batch_limit)

        def estimate() -> Any:
            self.batch_limit = limit.rows
            return self.preconditioner.estimate(model, self.engine.loss_fn, seed, limit.rows)

        if is_sharded(model):  # whose ranks must all make the same passes
            return self._on_leader(estimate)
        return self._on_leader(partial(limit.fitting, estimate, lambda: limit.rows))

    def _on_leader(self, compute: Callable[[], Any]) -> Any:
        if is_sharded(self.engine.model):  # its passes need every rank
            compute = partial(lambda found: found, compute())
        return Ranks.current().from_leader(compute, device_of(self.engine.model))

    def _adopt(self, estimate: Any, period: int) -> None:
        self._estimate, self._estimated_in = estimate, period
        self.transforms = self.preconditioner.transforms(estimate)


@dataclass
class WithPrivateFactor(FromProbes):
    """Corrects each estimate by a release that the plan has paid for.

    Attributes:
        watch: for audits; it gets each release's noisy sums before they are used.
    """

    preconditioner: PrivateKfac
    roster: Roster
    watch: Callable[[list[Tensor]], None] = lambda sums: None

    def releases_at(self, step: int) -> bool:
        return step % self.period == 0

    def _estimated(self, step: int, fetch: Fetch | None) -> Any:
        estimate = super()._estimated(step, fetch)
        released = self._release(estimate, step, fetch)
        return self._on_leader(partial(self.preconditioner.corrected, estimate, *released))

    def _release(
        self, estimate: Any, step: int, fetch: Fetch | None
    ) -> tuple[list[Tensor] | None, float]:
        """The noisy means, and the deviation of their noise."""
        if fetch is None:
            raise UsageError("a private factor reads rows of its own. Train with step_with(fetch).")
        period, into_it = divmod(step, self.period)
        if into_it:  # a lost process has charged this period's first step, and so its release
            warnings.warn(
                "a private factor was lost to an interruption, and stays charged. Until the next "
                "refresh, the factor comes from the probes alone.",
                stacklevel=2,
            )
            return None, 0.0
        planned, size, ranks = self.plan.factor, self.plan.exact_units, Ranks.current()
        assert planned is not None
        noisy = self.plan.guarantee(1).noisy_sum(planned, size, self.streams.branch("factor"))
        rows = ranks.shard(self.roster.one_each(noisy.sampler.draw(period)))
        batches = fetched(fetch, rows, self.batch_limit)
        ranks.add_up(sums := self.preconditioner.moment_sums(self._one_pass, estimate, batches))
        turns = self.preconditioner.steady_turns(estimate)
        sums = [turn.T @ total @ turn for turn, total in zip(turns, sums, strict=True)]
        noisy.add_noise(sums, period)
        self.watch(sums)
        expected = planned.rate * self.plan.schedule.dataset_size
        means = [turn @ total @ turn.T / expected for turn, total in zip(turns, sums, strict=True)]
        return means, planned.noise_multiplier / expected

    @cached_property
    def _one_pass(self) -> OnePassEngine:
        """Opacus does not show a layer's inputs."""
        if isinstance(engine := self.engine, OnePassEngine):
            return engine
        return OnePassEngine(
            engine.model, engine.loss_fn, example=engine.example, autocast=engine.autocast
        )


def preconditioning(
    preconditioner: Any,
    engine: Engine[Any],
    plan: PrivacyPlan,
    streams: Streams,
    batch_limit: int,
    roster: Roster,
) -> Preconditioning:
    """Build what keeps a preconditioner up to date during a run. None gives DP-SGD."""
    if preconditioner is None:
        return Preconditioning()
    if is_sharded(engine.model) and (plan.factor or preconditioner.repeat):
        raise UsageError(
            "a private factor and repeat=True do not work under FSDP2. Use a plain Kfac."
        )
    # A refresh needs no more memory than a step.
    batch_limit = min(batch_limit, max(plan.schedule.batch_size, _LEAST_BATCH))
    parts = preconditioner, engine, plan, streams, batch_limit
    return WithPrivateFactor(*parts, roster) if plan.factor else FromProbes(*parts)
