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
        steps = math.ceil(Fraction(str(epochs)) * one_step.epoch_length)
        return replace(one_step, steps=steps)

    @property
    def rate(self) -> float:
        return self.batch_size / self.dataset_size

    @property
    def batches_an_epoch(self) -> int:
        """Where an epoch reads each row once."""
        return -(-self.dataset_size // self.batch_size)

    @property
    def epoch_length(self) -> Fraction:
        return Fraction(self.dataset_size, self.batch_size)

    def epochs_at(self, step: int) -> float:
        return float(step / self.epoch_length)

    def steps_in(self, epochs: float) -> int:
        return max(1, round(epochs * self.epoch_length))

    def period(self, epochs: float | None) -> int:
        """The steps between refreshes. None is once."""
        return self.steps if epochs is None else self.steps_in(epochs)

    def sampler(self, streams: Streams) -> PoissonSampler:
        return PoissonSampler(self.dataset_size, self.rate, streams)


class EpochSchedule(Schedule):
    """An epoch is a whole number of batches."""

    @property
    def epoch_length(self) -> Fraction:
        return Fraction(self.batches_an_epoch)
