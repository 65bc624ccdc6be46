"""What is promised, and the one noisy sum through which private data is released under it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from dpkfc.errors import UsageError
from dpkfc.privacy import risk
from dpkfc.privacy.accounting import Accountant, Bound, Releases, compose
from dpkfc.privacy.noise import GaussianNoise, Noise
from dpkfc.privacy.sampling import PoissonSampler, Sampler
from dpkfc.privacy.selection import Selection
from dpkfc.privacy.streams import Streams


@dataclass(frozen=True)
class NoisySum:
    """One kind of release. It chooses the rows and adds the noise, as often as is paid for."""

    count: float
    sampler: Sampler
    noise: Noise

    def add_noise(self, sums: Sequence[Tensor], number: int) -> None:
        """Make release `number` from sums over `sampler.draw(number)`, in place."""
        if not number < self.count:
            raise UsageError(
                f"all {self.count:g} planned releases are made, and the budget is spent"
            )
        self.noise.add_to(sums, number)


@dataclass(frozen=True)
class Guarantee:
    """An (epsilon, delta) guarantee over everything that a run releases.

    Attributes:
        releases: the noisy sums of each kind, under a sentence that describes them.
        zero_out: neighbours differ by a unit that contributes nothing, not by an absent one.
        replaces: neighbours differ by a unit that is replaced by any other.
        sampler: a sentence on how batches are drawn.
        selection: if `releases` are those of each of several trials, of which the best is kept.
        before: those of `releases` that are made once, before any trial. They come last.
        held_out: the release of scores on held-out units. Those are others than the training
            units, and pay no more than they do, so it adds nothing.
    """

    releases: Mapping[str, tuple[Releases, ...]]
    delta: float
    accountant: Accountant
    zero_out: bool = False
    sampler: str = ""
    unit: str = "example"
    replaces: bool = False
    selection: Selection | None = None
    before: tuple[Releases, ...] = ()
    held_out: Releases | None = None

    @property
    def events(self) -> tuple[Releases, ...]:
        """All that is charged, in order."""
        if self.selection is None:
            return self._made
        return self.selection.best_of(self._of_a_trial), *self.before

    @property
    def _of_a_trial(self) -> tuple[Releases, ...]:
        return self._made[: len(self._made) - len(self.before)]

    @property
    def _made(self) -> tuple[Releases, ...]:
        return tuple(event for events in self.releases.values() for event in events)

    @property
    def is_counted(self) -> bool:
        """Whether the number of units is paid for, and not taken as public."""
        return any(part.pure for part in self._made)

    @property
    def adjacency(self) -> str:
        """The name of the neighbouring relation."""
        return "replace-one" if self.replaces else "zero-out" if self.zero_out else "add-remove"

    def bound(self) -> Bound:
        """Compose all the releases."""
        return compose(self.events, self.delta, self.accountant)

    def of_one_trial(self) -> Bound:
        """Compose the releases as if this run were the only trial."""
        return compose(self._of_a_trial, self.delta, self.accountant)

    @cached_property
    def trade_off(self) -> risk.Curve:
        """The most members that any test finds, at each rate of false positives."""
        sides = [self.events, *([(self.held_out,)] if self.held_out else [])]
        curves = (risk.trade_off(events, self.delta, self.accountant) for events in sides)
        return [max(rates) for rates in zip(*curves, strict=True)]

    @cached_property
    def epsilon_of_change(self) -> float:
        """Epsilon for changing one unit, which may take it to the held-out side."""
        terms = self.delta, self.accountant
        if self.replaces:
            return self.bound().epsilon
        epsilon = risk.epsilon_of_change(self.events, *terms)
        if self.held_out is None:
            return epsilon
        moved, held = (*self.events, self.held_out), (self.held_out,) * 2
        return max(epsilon, compose(moved, *terms).epsilon, compose(held, *terms).epsilon)

    def costs(self) -> dict[str, float]:
        """Compute the epsilon that each kind of release would have alone."""
        return {
            what: compose(events, self.delta, self.accountant).epsilon
            for what, events in self.releases.items()
        }

    def noisy_sum(self, planned: Releases, units: int, streams: Streams) -> NoisySum:
        """Hand out the Gaussian sum, of sensitivity 1, that `planned` has paid for."""
        assert planned in (*self._made, self.held_out)
        sampler = PoissonSampler(units, planned.rate, streams)
        return NoisySum(planned.count, sampler, GaussianNoise(planned.noise_multiplier, streams))
