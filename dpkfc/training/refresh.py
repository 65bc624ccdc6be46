"""Keep a preconditioner's transforms up to date, and make the releases that it is planned."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dpkfc.engine.batches import device_of, even_slices
from dpkfc.engine.core import Engine, OnePassEngine
from dpkfc.engine.uses import Transform
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.precondition.private import PrivateKfac
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.sampling import PoissonSampler
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.training.ranks import Ranks
from dpkfc.training.steps import Fetch

_LEAST_BATCH = 8


def factor_releases(preconditioner: Preconditioner | None, schedule: Schedule) -> int:
    if preconditioner is None:
        return 0
    return preconditioner.releases(
        -(-schedule.steps // schedule.period(preconditioner.refresh_epochs))
    )


def refresh_batch_size(schedule: Schedule, physical_batch_size: int) -> int:
    """No larger than a step's, or a refresh would need more memory than training does."""
    return min(physical_batch_size, max(schedule.batch_size, _LEAST_BATCH))


class Refresher:
    def __init__(
        self,
        preconditioner: Preconditioner,
        engine: Engine[Any],
        plan: PrivacyPlan,
        streams: Streams,
        batch_limit: int,
    ) -> None:
        self.preconditioner, self.period = (
            preconditioner,
            plan.schedule.period(preconditioner.refresh_epochs),
        )
        self.transforms: list[Transform] = []
        self.watch: Callable[[list[Tensor]], None] = lambda sums: None
        self._engine, self._plan, self._streams = engine, plan, streams
        self._limit = refresh_batch_size(plan.schedule, batch_limit)
        self._ranks = Ranks.current()
        self._estimate: Any = None
        self._estimated_in: int | None = None  # the period that the estimate belongs to

    def state_dict(self) -> dict[str, Any]:
        return {"estimate": self._estimate, "period": self._estimated_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["period"] is not None:
            estimate = tree_map_only(Tensor, lambda x: x.to(self._device), state["estimate"])
            self._adopt(estimate, state["period"])

    def before(self, step: int, fetch: Fetch | None) -> None:
        period, preconditioner = step // self.period, self.preconditioner
        if period == self._estimated_in:
            return
        self._estimate, self._estimated_in, self.transforms = None, None, []  # frees memory
        model, seed = self._engine.model, self._streams.seed("probes", period)
        from_probes = partial(
            preconditioner.estimate, model, self._engine.loss_fn, seed, self._limit
        )
        estimate = self._ranks.from_leader(from_probes, self._device)
        if isinstance(preconditioner, PrivateKfac):
            released = self._release(preconditioner, estimate, step, fetch)
            corrected = partial(preconditioner.corrected, estimate, *released)
            estimate = self._ranks.from_leader(corrected, self._device)
        self._adopt(estimate, period)

    def _release(
        self, preconditioner: PrivateKfac, estimate: Any, step: int, fetch: Fetch | None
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
        planned, size = self._plan.factor, self._plan.schedule.dataset_size
        assert planned is not None
        assert period < planned.count
        streams = self._streams.branch("factor")
        rows = self._ranks.shard(PoissonSampler(size, planned.rate, streams).draw(period))
        batches = (fetch(rows[part]) for part in even_slices(len(rows), self._limit))
        sums = preconditioner.moment_sums(self._one_pass, estimate, batches)
        self._ranks.add_up(sums)
        turns = preconditioner.steady_turns(estimate)
        sums = [turn.T @ total @ turn for turn, total in zip(turns, sums, strict=True)]
        GaussianNoise(planned.noise_multiplier, streams).add_to(sums, period)
        self.watch(sums)
        expected = planned.rate * size
        means = [turn @ total @ turn.T / expected for turn, total in zip(turns, sums, strict=True)]
        return means, planned.noise_multiplier / expected

    @property
    def _device(self) -> torch.device:
        return device_of(self._engine.model)

    @cached_property
    def _one_pass(self) -> OnePassEngine:
        """Opacus does not show a layer's inputs."""
        engine = self._engine
        if isinstance(engine, OnePassEngine):
            return engine
        return OnePassEngine(
            engine.model, engine.loss_fn, example=engine.example, autocast=engine.autocast
        )

    def _adopt(self, estimate: Any, period: int) -> None:
        self._estimate, self._estimated_in = estimate, period
        self.transforms = self.preconditioner.transforms(estimate)
