"""The length of a run and the size of its batches."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from dpkfc.checks import require_count, require_number
from dpkfc.errors import UsageError
from dpkfc.privacy.sampling import PoissonSampler
from dpkfc.privacy.streams import Streams


@dataclass(frozen=True)
class Schedule:
    """Says how many batches are drawn, and at what rate. All of it is public."""

    dataset_size: int
    batch_size: int  # expected
    steps: int

    def __post_init__(self) -> None:
        require_count("dataset_size", self.dataset_size)
        require_count("batch_size", self.batch_size)
        require_count("steps", self.steps)
        for name in ("dataset_size", "batch_size", "steps"):  # NumPy's would not load from a state
            object.__setattr__(self, name, int(getattr(self, name)))
        if self.batch_size > self.dataset_size:
            raise UsageError(
                f"batch_size={self.batch_size} is larger than the data, which has "
                f"{self.dataset_size} training examples or users. Set batch_size to at most that."
            )

    @classmethod
    def for_epochs(cls, dataset_size: int, batch_size: int, epochs: float) -> "Schedule":
        """Make the schedule with the fewest steps that cover so many epochs."""
        require_number("epochs", epochs)
        one_step = cls(dataset_size, batch_size, 1)
        steps = math.ceil(Fraction(str(epochs)) * one_step.epoch_length)
        return replace(one_step, steps=steps)

    @property
    def rate(self) -> float:
        """The sampling rate, which is the chance that a given row is in a given batch."""
        return self.batch_size / self.dataset_size

    @property
    def batches_an_epoch(self) -> int:
        """The number of batches in an epoch that reads each row exactly once."""
        return -(-self.dataset_size // self.batch_size)

    @property
    def epoch_length(self) -> Fraction:
        """The number of steps in an epoch, which need not be whole."""
        return Fraction(self.dataset_size, self.batch_size)

    def epochs_at(self, step: int) -> float:
        """Convert a number of steps to epochs."""
        return float(step / self.epoch_length)

    def steps_in(self, epochs: float) -> int:
        """Convert epochs to the nearest number of steps, which is at least one."""
        return max(1, round(epochs * self.epoch_length))

    def period(self, epochs: float | None) -> int:
        """Convert a refresh period from epochs to steps. None gives the whole run."""
        return self.steps if epochs is None else self.steps_in(epochs)

    def describe_rate(self) -> str:
        """Write the sampling rate exactly."""
        return f"{self.batch_size} / {self.dataset_size}"

    def over(self, units: int) -> "Schedule":
        """Keep the rate for the exact number of units, where `dataset_size` is a noisy one."""
        if units == self.dataset_size:
            return self
        return RoundSchedule(units, min(units, self.batch_size), self.steps, self.rate)

    def sampler(self, streams: Streams) -> PoissonSampler:
        """Make a Poisson sampler at this schedule's rate."""
        return PoissonSampler(self.dataset_size, self.rate, streams)


class EpochSchedule(Schedule):
    """Counts an epoch as a whole number of batches, for samplers that read each row once in it."""

    @property
    def epoch_length(self) -> Fraction:
        return Fraction(self.batches_an_epoch)


@dataclass(frozen=True)
class RoundSchedule(Schedule):
    """Samples at a stated rate, so that sites of any size have the same accounting."""

    share: float

    @classmethod
    def at_rate(cls, units: int, rate: float, rounds: int) -> "RoundSchedule":
        """Make the schedule of a site with so many units."""
        return cls(units, max(1, round(rate * units)), rounds, rate)

    @property
    def rate(self) -> float:
        return self.share

    @property
    def epoch_length(self) -> Fraction:
        return 1 / Fraction(str(self.share))

    def describe_rate(self) -> str:
        return str(self.share)
