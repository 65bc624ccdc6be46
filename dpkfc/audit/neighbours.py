"""The real step, on neighbouring data sets. With one seed, their noise is the same and cancels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpkfc.audit.canaries import (
    Canary,
    Examples,
    audited_training,
    divisor_of,
    synthetic,
    worst_cases,
)
from dpkfc.audit.target import Target
from dpkfc.data.edits import Edit
from dpkfc.engine.batches import Batch, trainable_parameters
from dpkfc.privacy.streams import Streams
from dpkfc.privacy.users import WholeUsers
from dpkfc.training.factor_releases import WithProfile, WithReleases
from dpkfc.training.steps import PrivateTraining, Training

_CROWD = 256  # different rows, which repeat


@dataclass(frozen=True)
class Step:
    """Records what one step read and the noisy sums that it released.

    Where users are clipped whole, `batch` and `reads` hold users in place of rows.
    """

    batch: Tensor
    reads: Tensor  # the batch's rows, and those of a private factor
    gradients: list[Tensor]  # what the optimizer got, times the expected batch size
    factor: list[Tensor]  # a private factor's noisy sums, if this step released one
    rows: Tensor  # how many of them each in `batch` brought


@dataclass(frozen=True)
class Trial:
    """Holds the same step on several neighbouring data sets, with and without one canary."""

    canary: str
    alone: Step  # the canary among blanks
    crowd: Step  # ordinary rows, and a blank in the canary's place
    crowd_again: Step
    in_crowd: Step
    other_data: Step  # the crowd again, where the method was built on another data set


@dataclass(frozen=True)
class Observation:
    """Holds what is seen of one step: its noise and, at some steps, a trial of a canary."""

    run: int
    silent: Step  # all rows are blanks, so this is the noise
    trial: Trial | None


def observe(target: Target, steps: int) -> Iterator[Observation]:
    """Yield an observation for each of a run's first `steps` steps.

    It goes on until every canary has been tried, in further runs if one is too short.
    """
    canaries = worst_cases(target)
    # What is the same on all neighbours is the same on any two sets, so half the rows go.
    halved = Edit(torch.arange(len(target.data.train)) // 2, keeps_users=True)
    crowd, waiting = synthetic(target, "pink", _CROWD), list(canaries)
    again, later = itertools.cycle(canaries), _later_trials(target.training, steps)
    for run in itertools.count():
        streams = streams_of(target, run)
        silent, alone, *crowded = (
            _World(audited_training(target, streams), crowd) for _ in range(5)
        )
        other_data = _World(audited_training(target, streams, halved), crowd)
        for number in range(silent.training.steps):
            if not waiting and (run or number >= steps):
                return
            noise, trial = silent.step(0), None
            if waiting or number in later:
                # A row that a private factor reads as well, or the user with the most rows.
                row = int(noise.batch[_times_read(noise).argmax()]) if len(noise.batch) else -1
                canary = waiting.pop(0) if waiting and row >= 0 else next(again)
                for world in (alone, *crowded, other_data):
                    world.training.gradient.steps_taken = number  # all share one key
                trial = Trial(
                    canary.name,
                    alone=alone.step(0, row, canary, like=noise),
                    crowd=crowded[0].step(1, row, like=noise),
                    crowd_again=crowded[1].step(1, row, like=noise),
                    in_crowd=crowded[2].step(1, row, canary, like=noise),
                    other_data=other_data.step(1, row, like=noise),
                )
            yield Observation(run, noise, trial)
        if not waiting:
            return


def streams_of(target: Target, run: int) -> Streams:
    """Derive a run's streams from a known key, with a release run's code if the target is one."""
    return Streams(Streams.create(target.seed).branch(f"audit/{run}").key, secure=target.release)


def _later_trials(training: Training, steps: int) -> set[int]:
    """The steps of the second and third refresh, and of the last that is observed."""
    period = training.schedule.period(1)
    if isinstance(training, PrivateTraining):
        if training.gradient.filter.spent is not None:  # it has to stop the canary
            return set(range(steps))
        period = getattr(training.gradient.preconditioning, "period", period)
    starts = range(0, min(steps, training.steps), period)
    return {*starts[1:3], starts[-1]}


def _times_read(step: Step) -> Tensor:
    return (
        step.reads.bincount(minlength=int(step.batch.max()) + 1)[step.batch] * step.rows.max()
        + step.rows
    )


class _World:
    """Trains on one neighbouring data set. The weights stand still, so all can share a model."""

    def __init__(self, training: Training, crowd: Examples) -> None:
        self.training, self._crowd, self._batches = training, crowd, training.batches()
        self._gradients: list[Tensor] = []
        self._factor: list[Tensor] = []
        self._like: Step | None = None
        for group in training.optimizer.param_groups:
            group["lr"] = 0.0
        training.optimizer.register_step_pre_hook(self._take_gradients)
        if isinstance(training, PrivateTraining) and training.plan.factor:
            assert isinstance(training.gradient.preconditioning, WithReleases)
            training.gradient.preconditioning.watch = self._take_factor

    def step(
        self, weight: float, row: int = -1, canary: Canary | None = None, like: Step | None = None
    ) -> Step:
        """Every row has this `weight`, but `row` holds the canary or a blank.

        Releases compose because each is private given the earlier ones. So once this step's private
        factor is recorded, that of `like` takes its place.
        """
        pool = self._crowd + canary.example if canary else self._crowd
        reads = [torch.zeros(0, dtype=torch.int64)]

        def fetch(indices: Tensor) -> tuple[Batch, Batch]:
            reads.append(units := self._units(indices))
            picks, weights = indices % len(self._crowd), torch.full(indices.shape, float(weight))
            weights[units == row] = canary.weight if canary else 0
            if canary:
                picks[units == row] = len(self._crowd)
            inputs, targets = pool[picks].weighted(weights)
            if self._is_profiling:  # it reads no loss, and leaves out what is not finite
                inputs = torch.as_tensor(inputs).clone()
                inputs[weights == 0] = torch.nan
            return inputs, targets

        self._factor, self._like, batch = [], like, next(self._batches)
        self.training.step_with(fetch)
        read, (drawn, rows) = torch.cat(reads), self._units(batch).unique(return_counts=True)
        all_read = torch.cat([read[: len(read) - len(batch)], drawn])
        return Step(drawn, all_read, self._gradients, self._factor, rows)

    @property
    def _is_profiling(self) -> bool:
        held = getattr(self.training.gradient, "preconditioning", None)
        return isinstance(held, WithProfile) and held.found is None

    def _units(self, rows: Tensor) -> Tensor:
        roster = self.training.gradient.roster
        return roster.owners[rows] if isinstance(roster, WholeUsers) else rows

    def _take_gradients(self, *hook: Any) -> None:
        self._gradients = []
        for parameter in trainable_parameters(self.training.model).values():
            assert parameter.grad is not None
            self._gradients.append(parameter.grad.flatten().cpu() * divisor_of(self.training))
            parameter.grad.zero_()  # or a NaN would reach the weights

    def _take_factor(self, sums: list[Tensor]) -> None:
        before = len(self._factor)  # a release may come in parts
        self._factor = [*self._factor, *(total.flatten().cpu().clone() for total in sums)]
        if self._like:
            for total, earlier in zip(sums, self._like.factor[before:], strict=False):
                total.copy_(earlier.view(total.shape))
