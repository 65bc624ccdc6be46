"""Banded noise that keeps the credit for sampling (Choquette-Choo et al., arXiv 2306.08153)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dpkfc.checks import require_count
from dpkfc.engine.devices import has_float64
from dpkfc.errors import UsageError
from dpkfc.privacy.accounting import Releases, rough_noise
from dpkfc.privacy.correlation import divided, reciprocal
from dpkfc.privacy.mechanisms import POISSON, Mechanism
from dpkfc.privacy.noise import GaussianNoise, Noise
from dpkfc.privacy.sampling import PoissonSampler, Sampler
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.strategy import Workload
from dpkfc.privacy.streams import Streams

_MOST_BANDS, _MOST_CHOSEN = 1024, 64
_SETTLED = 2**16  # steps, after which the noise's variance no longer grows
_WORTHWHILE = 0.9  # of the squared error, to which further bands must bring it


@dataclass(frozen=True)
class Banded(Mechanism):
    """Samples from parts that take turns, and adds noise of which later steps cancel a share.

    Each unit gets one of b parts at random, and a step samples from its part at b times the rate.
    The noise is C^-1 z, where C is lower triangular, with b bands and columns of norm at most 1. A
    unit's steps are b apart, so their columns do not overlap, and T steps cost as much as T / b
    of DP-SGD's at that rate. C is optimised for the optimizer's momentum and schedule.

    Attributes:
        bands: b. "auto" takes the number that leaves the least noise in the weights, up to 64 and
            1 GiB of memory. One band is DP-SGD's independent noise.
        coefficients: C's first column, which the plan fills in.

    Example:
        >>> import dpkfc
        >>> banded = dpkfc.Banded(bands=4)
        >>> schedule = banded.schedule(dataset_size=1000, batch_size=100, epochs=3)
        >>> releases = banded.releases(1.0, schedule, schedule.steps)
        >>> schedule.steps, releases.count, releases.rate
        (30, 8, 0.4)
    """

    bands: int | Literal["auto"] = "auto"
    coefficients: tuple[float, ...] = field(default=(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.bands != "auto":
            require_count("bands", self.bands)
            object.__setattr__(self, "bands", int(self.bands))

    @property
    def parts(self) -> int:
        return 1 if self.bands == "auto" else self.bands

    def suited(
        self, schedule: Schedule, workload: Workload, epsilon: float | None, delta: float
    ) -> Mechanism:
        most = min(_MOST_BANDS, math.floor(1 / schedule.rate + 1e-9))
        if self.bands == "auto":
            most = min(most, schedule.steps, _MOST_CHOSEN, workload.most_bands)
            best = Banded(_best(most, schedule, workload, epsilon, delta))
            return best.suited(schedule, workload, epsilon, delta)
        if self.bands > most:
            raise UsageError(
                f"{self.bands} bands need a part of the data for each, and a part must hold a "
                f"batch. Use at most {most} bands, or a smaller batch."
            )
        if self.bands == 1:
            return POISSON
        found = workload.strategy(self.bands, schedule.steps).coefficients
        object.__setattr__(suited := replace(self), "coefficients", found)
        return suited

    def settings(self) -> dict[str, Any]:
        """No coefficients cost more than others, so a run may resume with any."""
        return {"bands": self.bands, "kind": "Banded"}

    def sampler(self, schedule: Schedule, streams: Streams) -> Sampler:
        return PartSampler(schedule.dataset_size, self.parts, self._rate(schedule), streams)

    def mixture(self, schedule: Schedule, step: int) -> dict[int, float]:
        return dict(enumerate(reciprocal(self.coefficients, step + 1)[::-1].tolist()))

    def exposure(self, schedule: Schedule, steps: int) -> float:
        return -(-steps // self.parts)

    def fresh_start(self, schedule: Schedule, step: int) -> int:
        """Skip to the first part's turn, as new parts could give a unit one turn too many."""
        return min(schedule.steps, step + -step % self.parts)

    def releases(self, noise_multiplier: float, schedule: Schedule, steps: int) -> Releases:
        return Releases(noise_multiplier, self._rate(schedule), self.exposure(schedule, steps))

    def noise(self, deviation: float, schedule: Schedule, streams: Streams) -> Noise:
        return BandedNoise(
            deviation, streams, lambda step: self.mixture(schedule, step), c=self.coefficients
        )

    def describe_sampler(self, schedule: Schedule) -> str:
        return (
            f"Poisson within {self.parts} random parts that take turns, at {self.parts} times the "
            f"rate {schedule.describe_rate()}"
        )

    def describe_correlation(self) -> str:
        return f"correlated by a matrix with {self.parts} bands and columns of norm 1"

    def _rate(self, schedule: Schedule) -> float:
        return min(1.0, self.parts * schedule.rate)


def _best(
    most: int, schedule: Schedule, workload: Workload, epsilon: float | None, delta: float
) -> int:
    """More bands cancel more of the noise, and need more of it, since sampling hides less."""
    if epsilon is None:
        raise UsageError("bands=auto needs an epsilon. With a noise multiplier, give a number.")

    def error(bands: int) -> float:
        noise = rough_noise(Banded(bands).releases(1.0, schedule, schedule.steps), epsilon, delta)
        return noise**2 * workload.strategy(bands, schedule.steps).error

    best, least = 1, error(1) if most > 1 and epsilon < math.inf else 0.0
    for bands in sorted({min(most, 2**n) for n in range(1, most.bit_length() + 1)} - {1}):
        if not 0 < least < math.inf or (found := error(bands)) >= least:
            break
        if found < _WORTHWHILE * least:
            best, least = bands, found
    return best


@dataclass(frozen=True)
class PartSampler:
    """Gives each unit one of `parts` at random, and draws a step's batch from one, at `rate`."""

    dataset_size: int
    parts: int
    rate: float
    streams: Streams

    def draw(self, step: int) -> Tensor:
        """Return the sorted indices of this step's batch."""
        members = self._members[step % self.parts]
        return members[PoissonSampler(len(members), self.rate, self.streams).draw(step)]

    @cached_property
    def _members(self) -> Sequence[Tensor]:
        keystream = self.streams.keystream("parts")
        part = keystream.integers(self.dataset_size, torch.int64, torch.device("cpu")) % self.parts
        return part.argsort(stable=True).split(part.bincount(minlength=self.parts).tolist())


class _Past:
    """The noise of the b - 1 steps before `step`, in a ring of as many rows."""

    def __init__(self, c: Sequence[float], like: Tensor) -> None:
        self.step, places = 0, torch.arange(len(c) - 1)
        self.rows = like.new_zeros(len(places), len(like))
        lags = (places[:, None] - places - 1) % len(places) + 1  # by the next row, of each row
        self._shares = (torch.tensor(c, dtype=torch.float64)[lags] / c[0]).to(like)

    def advance(self, draw: Tensor) -> None:
        """Turn z_t / c_0 into y_t in place, and keep it."""
        place, self.step = self.step % len(self.rows), self.step + 1
        self.rows[place] = draw.addmv_(self.rows.T, self._shares[place], alpha=-1)


@dataclass(frozen=True, kw_only=True)
class BandedNoise(GaussianNoise):
    """Solves C y = z one step at a time: y_t = (z_t - sum_j c_j y_(t-j)) / c_0.

    It holds the last y in memory alone, and computes them again from the streams if it lacks them.
    """

    c: tuple[float, ...]
    _past: list[_Past] = field(default_factory=list, init=False, repr=False, compare=False)

    def add_to(self, sums: Sequence[Tensor], step: int) -> None:
        if not self.deviation:
            return
        flat = [total.view(-1) for total in sums]
        sizes, device = [*map(len, flat)], flat[0].device
        home = device if has_float64(device) else torch.device("cpu")
        noise = torch.empty(sum(sizes), dtype=self._dtype, device=home)
        if not self._past or step < self._past[0].step:
            self._past[:] = [_Past(self.c, noise)]
        past, draws = self._past[0], GaussianNoise(self.deviation / self.c[0], self.streams)
        while past.step <= step:
            draws.add_to([noise.zero_()], past.step)
            past.advance(noise)
        # Secret noise is finer than the sums, and is rounded into them once.
        noise += torch.cat(flat).to(home)
        torch._foreach_copy_(flat, noise.to(flat[0].dtype).to(device).split(sizes))

    def of_sum(self, weights: Sequence[float]) -> float:
        return self.deviation * float(np.linalg.norm(divided(np.array(weights[::-1]), self.c)))

    def variance(self, steps: range) -> float:
        squares = np.square(reciprocal(self.c, min(steps.stop, _SETTLED))).cumsum()
        return self.deviation**2 * float(squares[min(steps.start, _SETTLED - 1) :].mean())
