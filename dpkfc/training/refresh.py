"""Keep a preconditioner's transforms up to date."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dpkfc.engine.batches import Fetch, device_of, is_sharded
from dpkfc.engine.core import Engine
from dpkfc.engine.devices import moved
from dpkfc.engine.numerics import precise
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.terms import Dense, Term
from dpkfc.engine.uses import Transform, Use
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Streams
from dpkfc.training.physical import Limit


class Preconditioning:
    """Holds the transforms that a run applies before clipping. This base has none: DP-SGD."""

    transforms: Sequence[Transform] = ()
    repeats = False  # whether the optimizer's move goes through them too
    maps_updates = False  # through them, or through others

    def before(self, step: int, fetch: Fetch | None) -> None:
        """Bring the transforms up to date for this step."""

    def releases_at(self, step: int) -> bool:
        """Tell whether `before` reads the private data at this step."""
        return False

    def apply(self, direction: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Send a direction in the weights, by parameter name, through the transforms."""
        return _mapped(self.transforms, direction)

    def apply_to_each(self, directions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Do the same for several directions, which lie along a first axis."""
        return _each_mapped(self.transforms, directions)

    def updating(self) -> AbstractContextManager[None]:
        """Return the context in which the optimizer takes its step."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Return the present estimate, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a saved estimate."""


def _mapped(transforms: Sequence[Transform], direction: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not transforms:
        return dict(direction)
    stacked = _each_mapped(transforms, {name: x[None] for name, x in direction.items()})
    return {name: x[0] for name, x in stacked.items()}


def _each_mapped(
    transforms: Sequence[Transform], directions: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    found = dict(directions)
    for transform in transforms:
        terms: dict[str, Term] = {n: Dense(precise(found[n])) for n in transform.names}
        found |= {name: x.dense() for name, x in transform.apply([Use(terms)]).items()}
    return found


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
        self.maps_updates = self.preconditioner.maps_updates
        self._of_updates: Sequence[Transform] = ()
        self._estimate: Any = None
        self._estimated_in: int | None = None  # the period that the estimate belongs to

    def before(self, step: int, fetch: Fetch | None) -> None:
        if (period := step // self.period) != self._estimated_in:
            self._estimate, self._estimated_in = None, None
            self.transforms = self._of_updates = ()  # frees memory
            self._adopt(self._estimated(step, fetch), period)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Send the optimizer's move through the preconditioner's transforms for it, if any."""
        model, transforms = self.engine.model, self._of_updates
        weights = {n: model.get_parameter(n).detach() for x in transforms for n in x.names}
        before = {name: weight.clone() for name, weight in weights.items()}
        yield
        for name, move in _mapped(transforms, {n: weights[n] - before[n] for n in weights}).items():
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
            return self._estimator.estimate(model, self.engine.loss_fn, seed, limit.rows)

        if is_sharded(model):  # whose ranks must all make the same passes
            return self._on_leader(estimate)
        return self._on_leader(partial(limit.fitting, estimate, lambda: limit.rows))

    @property
    def _estimator(self) -> Preconditioner:
        return self.preconditioner

    def _on_leader(self, compute: Callable[[], Any]) -> Any:
        if is_sharded(self.engine.model):  # its passes need every rank
            compute = partial(lambda found: found, compute())
        return Ranks.current().from_leader(compute, device_of(self.engine.model))

    def _adopt(self, estimate: Any, period: int) -> None:
        self._estimate, self._estimated_in = estimate, period
        self.transforms = self.preconditioner.transforms(estimate)
        self._of_updates = self.preconditioner.update_transforms(estimate)
