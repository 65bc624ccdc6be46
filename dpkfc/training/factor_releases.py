"""Make the releases that are planned for a preconditioner."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dpkfc.engine.batches import Fetch, fetched, is_sharded
from dpkfc.engine.core import Engine
from dpkfc.engine.devices import moved
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.precondition import profile
from dpkfc.precondition.base import Preconditioner
from dpkfc.precondition.fitted import FittedKfac
from dpkfc.precondition.private import PrivateKfac
from dpkfc.privacy.factors import MOMENTS, NO_FACTOR, PROFILE, FactorDemand
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.privacy.users import Roster
from dpkfc.training.refresh import FromProbes, Preconditioning

_LEAST_BATCH = 8


def factor_releases(preconditioner: Preconditioner | None, schedule: Schedule) -> FactorDemand:
    """Say which noisy releases a preconditioner makes over the whole run."""
    if preconditioner is None:
        return NO_FACTOR
    refreshes = math.ceil(schedule.steps / schedule.period(preconditioner.refresh_epochs))
    kind = PROFILE if isinstance(preconditioner, FittedKfac) else MOMENTS
    return FactorDemand(preconditioner.releases(refreshes), kind)


@dataclass
class WithReleases(FromProbes):
    """Reads private rows for its estimates, in releases that the plan has paid for.

    Attributes:
        watch: for audits; it gets each release's noisy sums before they are used.
    """

    roster: Roster
    watch: Callable[[list[Tensor]], None] = lambda sums: None

    def _sample(self, number: int) -> tuple[NoisySum, Tensor]:
        """A release's noise, and this rank's share of its rows."""
        assert self.plan.factor
        streams, size = self.streams.branch("factor"), self.plan.exact_units
        noisy = self.plan.guarantee(1).noisy_sum(self.plan.factor, size, streams)
        return noisy, Ranks.current().shard(self.roster.one_each(noisy.sampler.draw(number)))

    @property
    def _expected(self) -> float:
        assert self.plan.factor
        return self.plan.factor.rate * self.plan.schedule.dataset_size


def _required(fetch: Fetch | None) -> Fetch:
    if fetch is None:
        raise UsageError("this preconditioner reads rows of its own. Train with step_with(fetch).")
    return fetch


@dataclass
class WithProfile(WithReleases):
    """Releases the inputs' profile before the first step, and draws all probes from it."""

    preconditioner: FittedKfac
    found: profile.Profile | None = field(default=None, init=False)

    def releases_at(self, step: int) -> bool:
        return step == 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"profile": self.found and vars(self.found)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        saved = moved(state["profile"], torch.device("cpu"))
        self.found = saved and profile.Profile(**saved)

    def _estimated(self, step: int, fetch: Fetch | None) -> Any:
        if self.found is None and step == 0:
            self.found = self._release(_required(fetch))
        elif self.found is None:  # a lost process has charged the first step, and so the release
            warnings.warn(
                "the inputs' profile was lost to an interruption, and stays charged. The probes "
                "are plain pink noise.",
                stacklevel=2,
            )
        return super()._estimated(step, fetch)

    @property
    def _estimator(self) -> Preconditioner:
        return self.preconditioner.fitted_to(self.found) if self.found else self.preconditioner

    def _release(self, fetch: Fetch) -> profile.Profile:
        """The deviations are from the noisy mean, so both parts are one Gaussian release."""
        (noisy, rows), prior = self._sample(0), self.preconditioner.prior
        noisy.add_noise(noise := profile.zeros_for(prior.shape), 0)

        def released(
            noise: list[Tensor], sums_of: Callable[[Tensor], list[Tensor]]
        ) -> list[Tensor]:
            sums = [*map(torch.zeros_like, noise)]
            for inputs, _ in fetched(fetch, rows, self.batch_limit):
                for part in self.preconditioner.in_parts(inputs):
                    torch._foreach_add_(sums, sums_of(part))
            Ranks.current().add_up(sums)
            # Secret noise is finer than float32, and is rounded into the sums once.
            self.watch(sums := [(x + y).float() for x, y in zip(sums, noise, strict=True)])
            return [total.double() / self._expected for total in sums]

        deviation = noisy.noise.deviation / self._expected
        (first,) = released(noise[:1], lambda inputs: [profile.sum_of_inputs(inputs)])
        mean = profile.mean_from(first, deviation, prior)
        others = released(noise[1:], partial(profile.sums_of_deviations, mean=mean))
        return profile.Profile.of(mean, others, deviation, prior)


@dataclass
class WithPrivateFactor(WithReleases):
    """Corrects each estimate by a release of the layers' input moments."""

    preconditioner: PrivateKfac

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
        fetch, (period, into_it) = _required(fetch), divmod(step, self.period)
        if into_it:  # a lost process has charged this period's first step, and so its release
            warnings.warn(
                "a private factor was lost to an interruption, and stays charged. Until the next "
                "refresh, the factor comes from the probes alone.",
                stacklevel=2,
            )
            return None, 0.0
        (noisy, rows), ranks = self._sample(period), Ranks.current()
        batches = fetched(fetch, rows, self.batch_limit)
        ranks.add_up(sums := self.preconditioner.moment_sums(self._one_pass, estimate, batches))
        turns = self.preconditioner.steady_turns(estimate)
        sums = [turn.T @ total @ turn for turn, total in zip(turns, sums, strict=True)]
        noisy.add_noise(sums, period)
        self.watch(sums)
        expected = self._expected
        means = [turn @ total @ turn.T / expected for turn, total in zip(turns, sums, strict=True)]
        return means, noisy.noise.deviation / expected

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
    if is_sharded(engine.model) and (plan.factor or preconditioner.maps_updates):
        raise UsageError(
            "a private factor, repeat and brake do not work under FSDP2. Use a plain Kfac."
        )
    # A refresh needs no more memory than a step.
    batch_limit = min(batch_limit, max(plan.schedule.batch_size, _LEAST_BATCH))
    parts = preconditioner, engine, plan, streams, batch_limit
    if not plan.factor:
        return FromProbes(*parts)
    kind = WithProfile if isinstance(preconditioner, FittedKfac) else WithPrivateFactor
    return kind(*parts, roster)
