"""One frozen plan yields sampler, noise and accountant, so what runs is what is accounted."""

import math
import warnings
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import get_args

from dpkfc.checks import require_choice, require_count, require_number
from dpkfc.engine.clipping import Clipping
from dpkfc.errors import UsageError
from dpkfc.privacy.accounting import Accountant, Bound, Releases, calibrate, epsilon_bound
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.sampling import PoissonSampler
from dpkfc.privacy.streams import Streams

# A private factor takes this share of the budget, measured as the Gaussian mechanism's mu^2, which
# adds up over releases. That raises the gradients' noise by about 7%.
FACTOR_SHARE = 1 / 8


@dataclass(frozen=True)
class Schedule:
    """How many batches are drawn, and at what rate. All of it is public."""

    dataset_size: int
    batch_size: int  # expected
    steps: int

    def __post_init__(self) -> None:
        require_count("dataset_size", self.dataset_size)
        require_count("batch_size", self.batch_size)
        require_count("steps", self.steps)
        for name, value in vars(self).items():  # NumPy's would not load from a state
            object.__setattr__(self, name, int(value))
        if self.batch_size > self.dataset_size:
            raise UsageError(
                f"batch_size={self.batch_size} is larger than the data, which has "
                f"{self.dataset_size} training examples. Set batch_size to at most that."
            )

    @classmethod
    def for_epochs(cls, dataset_size: int, batch_size: int, epochs: float) -> "Schedule":
        require_number("epochs", epochs)
        one_step = cls(dataset_size, batch_size, 1)
        steps = math.ceil(Fraction(str(epochs)) * int(dataset_size) / int(batch_size))
        return replace(one_step, steps=steps)

    @property
    def rate(self) -> float:
        return self.batch_size / self.dataset_size

    def steps_in(self, epochs: float) -> int:
        return max(1, round(epochs / self.rate))

    def period(self, epochs: float | None) -> int:
        """The steps between refreshes. None is once."""
        return self.steps if epochs is None else self.steps_in(epochs)

    def sampler(self, streams: Streams) -> PoissonSampler:
        return PoissonSampler(self.dataset_size, self.rate, streams)


@dataclass(frozen=True)
class PrivacyPlan:
    schedule: Schedule
    clipping: Clipping
    noise_multiplier: float
    delta: float
    accountant: Accountant
    factor: Releases | None = None  # of a private preconditioner, all charged with the first step

    @classmethod
    def create(
        cls,
        schedule: Schedule,
        clipping: Clipping,
        *,
        epsilon: float | None,
        noise_multiplier: float | None,
        delta: float,
        accountant: Accountant = "pld",
        factor_releases: int = 0,
    ) -> "PrivacyPlan":
        require_choice("accountant", accountant, get_args(Accountant))
        require_number("delta", delta)
        if delta >= 1:
            raise UsageError(f"delta must lie between 0 and 1, not {delta!r}; 1e-5 is usual")
        if (epsilon is None) == (noise_multiplier is None):
            raise UsageError("give either epsilon or noise_multiplier, and not both")
        if delta > 1 / schedule.dataset_size:
            warnings.warn(
                f"delta={delta:g} is above 1/N = {1 / schedule.dataset_size:.2g}, which allows "
                "publishing some examples outright. Choose a smaller delta.",
                stacklevel=3,
            )
        rate, steps = schedule.rate, schedule.steps
        if epsilon is not None:
            require_number("epsilon", epsilon)
            factor = _factor(epsilon, delta, factor_releases, schedule.dataset_size)
            noise_multiplier = calibrate(epsilon, rate, steps, delta, accountant, factor)
        else:
            assert noise_multiplier is not None
            require_number("noise_multiplier", noise_multiplier, zero_allowed=True)
            if 0 < noise_multiplier < 1e-6:
                raise UsageError("noise_multiplier is too small to account for. Use 0 for none.")
            factor = None
            if factor_releases:
                alone = epsilon_bound(noise_multiplier, rate, steps, delta, accountant).epsilon
                factor = _factor(max(alone, 1e-3), delta, factor_releases, schedule.dataset_size)
        return cls(schedule, clipping, float(noise_multiplier), float(delta), accountant, factor)

    def noise(self, streams: Streams) -> GaussianNoise:
        return GaussianNoise(self.noise_multiplier * self.clipping.norm, streams)

    def spent(self, steps: int) -> Bound:
        noise, rate = self.noise_multiplier, self.schedule.rate
        return epsilon_bound(noise, rate, steps, self.delta, self.accountant, self.factor)


def _factor(epsilon: float, delta: float, count: int, dataset_size: int) -> Releases | None:
    if not count:
        return None
    whole = 0.0 if math.isinf(epsilon) else calibrate(epsilon, 1.0, 1, delta)
    noise = whole * math.sqrt(count / FACTOR_SHARE)  # if every row were read
    # Down to a multiplier of 4, fewer rows with less noise cost the same, and take less time.
    rate = min(1.0, max(4 / noise if noise else 1.0, 4096 / dataset_size))
    return Releases(float(f"{noise * rate:.3g}"), float(f"{rate:.3g}"), count)
