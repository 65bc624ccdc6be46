"""Training: each drawn batch permits exactly one step of the optimizer."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from dpkfc.engine.ahead import ReadAhead
from dpkfc.engine.batches import Batch, Fetch, count_examples, device_of, even_slices, take
from dpkfc.engine.clipping import ClippedSum
from dpkfc.engine.users import physical_slices
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.privacy.plan import History, PrivacyPlan
from dpkfc.training.augment import Augment
from dpkfc.training.averaging import TailAverage
from dpkfc.training.calibration_rows import CalibrationRows
from dpkfc.training.gradient import Batches, Gradient
from dpkfc.training.heads import Head
from dpkfc.training.loader import Draw, PrivateLoader
from dpkfc.training.optimizers import announce_noise, views_of
from dpkfc.training.physical import Limit, PhysicalBatches
from dpkfc.training.private import PrivateGradient
from dpkfc.training.unaccounted import permitted

_SKIPPED = (
    "the last batch was drawn but not stepped on. Skipping batches, even empty ones, voids the "
    "guarantee: call step() once for each."
)


class Training:
    """Joins a gradient to an optimizer.

    Attributes:
        steps: the length of the run, for a learning-rate schedule.
        base_rates: each parameter group's learning rate at the start.
    """

    def __init__(
        self,
        gradient: Gradient,
        optimizer: torch.optim.Optimizer,
        limit: Limit,
        augment: Augment | None = None,
        averaging: float = 0.0,
    ) -> None:
        require_own_parameters(gradient.model, optimizer)
        self.gradient, self.model, self.optimizer = gradient, gradient.model, optimizer
        self.plan, self.schedule = gradient.plan, gradient.schedule
        self.steps, self._limit = self.schedule.steps, limit
        self.base_rates = [group.get("lr", 0.0) for group in optimizer.param_groups]
        self._augment, self._average = augment, TailAverage(self.model, averaging, self.steps)
        self._drawn: Tensor | None = None
        self._stop, self._has_looped = self.steps, False  # the step at which batches() ends

    @property
    def physical_batch_size(self) -> int:
        """The most examples in memory at once, at present."""
        return self._limit.rows

    @property
    def steps_taken(self) -> int:
        """The steps that are spent so far."""
        return self.gradient.steps_taken

    @property
    def has_guarantee(self) -> bool:
        """Whether the model's weights are differentially private."""
        return self.gradient.has_guarantee

    def epsilon(self, delta: float | None = None) -> float:
        """Compute the epsilon spent so far, at the run's delta or at another.

        It is infinite if there is no guarantee.
        """
        return self.gradient.epsilon(delta)

    def epochs(self) -> Iterator[int]:
        """Yield the number of each remaining epoch. Meanwhile `batches()` ends with that epoch."""
        try:
            while (before := self.steps_taken) < self.steps:
                self._stop = self._end_of_epoch()
                yield int(self.schedule.epochs_at(before))
                if self.steps_taken == before:
                    raise UsageError("this epoch took no step. Loop over batches() inside it.")
        finally:
            self._stop = self.steps

    def batches(self) -> Iterator[Tensor]:
        """Yield the indices of each remaining batch, or this rank's share. Some may be empty."""
        self._warn_if_spent()
        while self.steps_taken < self._stop:
            if self._drawn is not None:
                raise UsageError(_SKIPPED)
            self._drawn = self.gradient.rows()
            yield self._drawn.clone()

    def loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """Make a `DataLoader` over the run's own batches. Each pass over it is one epoch.

        It takes options such as `num_workers` and `collate_fn`, but none that chooses rows.
        """
        if choosing := options.keys() & {
            "batch_size",
            "shuffle",
            "sampler",
            "batch_sampler",
            "drop_last",
        }:
            raise UsageError(
                f"the run draws its own batches, so leave out {', '.join(sorted(choosing))}"
            )
        owners = self.gradient.roster.owners
        if len(dataset) != (rows := self.schedule.dataset_size if owners is None else len(owners)):
            raise UsageError(
                f"the data set has {len(dataset)} examples, and dataset_size is {rows}. They "
                "must be equal."
            )
        return PrivateLoader(
            dataset, _Drawer(self), lambda: self.schedule.batches_an_epoch, **options
        )

    def step(self, inputs: Batch, targets: Batch) -> Any:
        """Train on the batch just drawn. Pass exactly its rows, in the order of its indices."""
        _require_size(len(self._require_draw()), inputs, targets)
        self._backward(lambda rows: (take(inputs, rows), take(targets, rows)), None)
        self._update()

    def step_with(self, fetch: Fetch) -> None:
        """Train on the batch just drawn, which `fetch(indices)` loads one part at a time."""
        self.backward_with(fetch)
        self._update()

    def backward_with(self, fetch: Fetch) -> None:
        """Spend the step as `step_with` does, and leave its gradient in `.grad` unused."""
        drawn = self._require_draw()

        def checked(indices: Tensor) -> tuple[Batch, Batch]:
            inputs, targets = fetch(indices)
            _require_size(len(indices), inputs, targets)
            return inputs, targets

        def expect(part: slice | None) -> None:
            if not isinstance(fetch, ReadAhead):
                return
            if part is not None:
                fetch.expect(drawn[part])
            elif self.steps_taken + 1 < self.steps:
                rows = self.gradient.rows(self.steps_taken + 1)
                sizes = self.gradient.roster.sizes(rows)
                for first in physical_slices(len(rows), self.physical_batch_size, sizes)[:1]:
                    fetch.expect(rows[first])

        self._backward(lambda rows: checked(drawn[rows]), checked, expect)

    def forfeit_until(self, step: int) -> None:
        """Count steps as spent without taking them, because a lost process may have."""
        if step > self.steps_taken:
            self.gradient.forfeit_until(step)
            self._average.reached(self.steps_taken)

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save with the model's and the optimizer's. It holds no secret."""
        return self.gradient.state_dict() | {"average": self._average.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a state that was saved under the same settings, before the first step."""
        self.gradient.load_state_dict(state)
        self._drawn = None
        self._average.load_state_dict(state["average"])
        if self.steps_taken > state["steps"]:
            self._average.reached(self.steps_taken)

    def _end_of_epoch(self) -> int:
        length = self.schedule.epoch_length
        return min(self.steps, math.ceil((self.steps_taken // length + 1) * length))

    def _warn_if_spent(self) -> None:
        if self._has_looped and self.steps_taken >= self.steps:
            warnings.warn(
                f"all {self.steps} steps are taken, so this loop does nothing. One pass over "
                "batches() covers every epoch. To go by epochs, write `for epoch in "
                "private.epochs():` around it.",
                stacklevel=3,
            )
        self._has_looped = True

    def _views(self) -> tuple[View, ...]:
        views = views_of(self.optimizer)
        if (augment := self._augment) is None:
            return views
        altered = (replace(v, weight=v.weight / augment.views, alter=augment) for v in views)
        return tuple(altered) * augment.views

    def _require_draw(self) -> Tensor:
        if self.steps_taken >= self.steps:
            raise UsageError(f"all {self.steps} planned steps are taken, and the budget is spent")
        if self._drawn is None:
            raise UsageError(
                "a step needs a fresh batch from batches(). The guarantee rests on that sampler, "
                "so use private.loader(dataset) in place of a DataLoader of your own."
            )
        return self._drawn

    def _backward(
        self,
        load: Callable[[slice], tuple[Batch, Batch]],
        fetch: Fetch | None,
        expect: Callable[[slice | None], None] = lambda part: None,
    ) -> None:
        # If this step fails before it is charged, batches() draws the very same batch again.
        rows, self._drawn = self._require_draw(), None
        sizes = self.gradient.roster.sizes(rows)
        batches = PhysicalBatches(load, len(rows), sizes, self._limit, expect)
        self._limit.before_step(device_of(self.model), batches.largest())
        with only_optimized(self.model, self.optimizer):
            self.gradient.backward(batches, self._views(), fetch, sizes)

    def _update(self) -> None:
        announce_noise(self.optimizer, self.gradient.variance)
        with self.gradient.updating():
            self.optimizer.step()
        self._average.reached(self.steps_taken)


class _Drawer:
    """Gives a loader the rest of the present epoch."""

    def __init__(self, training: Training) -> None:
        self._training, self.streams = training, training.gradient.streams

    def draws(self) -> Iterator[Draw]:
        training = self._training
        training._warn_if_spent()
        for step in range(training.steps_taken, training._end_of_epoch()):
            yield Draw(step, training.gradient.rows(step))

    def hand_over(self, draw: Draw) -> None:
        if draw.step != self._training.steps_taken:
            raise UsageError(_SKIPPED)
        self._training._drawn = draw.rows

    def end_pass(self) -> None:
        pass


class Unprotected(NamedTuple):
    """Holds a batch's losses, one an example, and the model's outputs. Neither has any noise."""

    losses: Tensor
    outputs: Any


class PrivateTraining(Training):
    """A private run in your own loop, as `make_private` returns it.

    Call `step` or `step_with` once for each batch that `batches` yields, and read `epsilon`.
    """

    gradient: PrivateGradient
    plan: PrivacyPlan
    head: nn.Linear | None = None  # that `calibrate` changes
    _may_calibrate = False

    @property
    def noise_multiplier(self) -> float:
        """The deviation of each step's noise, in units of the clip norm."""
        return self.plan.noise_multiplier

    def step(
        self, inputs: Batch, targets: Batch, return_unprotected: bool = False
    ) -> Unprotected | None:
        """Train on the batch just drawn. Pass exactly its rows, in the order of its indices.

        With `return_unprotected`, a further forward pass gives the losses and outputs before the
        step. The guarantee does not cover them. An empty batch has no losses, and None for outputs.
        """
        found = None
        if return_unprotected:
            _require_size(count := len(self._require_draw()), inputs, targets)
            with only_optimized(self.model, self.optimizer):
                parts = [
                    self.gradient.engine.unprotected_pass(take(inputs, rows), take(targets, rows))
                    for rows in even_slices(count, self.physical_batch_size)
                ]
            found = Unprotected(*tree_map(_joined, *parts) if parts else (torch.zeros(0), None))
        super().step(inputs, targets)
        return found

    def calibrate(self, fetch: Fetch) -> None:
        """Make a classifier's probabilities true, after the last step. It needs `calibrate=True`.

        `fetch(indices)` loads those training rows as `(inputs, targets)`. Targets are class
        numbers, or a 0 or 1 for each output.
        """
        if self.head is None:
            raise UsageError("a calibration must be paid for. Pass calibrate=True to make_private.")
        if not self._may_calibrate:  # or each copy of a saved run could release its own
            raise UsageError(
                "calibrate() works once, after the last step and in the process that took it."
            )
        self._may_calibrate, targets = False, torch.as_tensor(fetch(torch.zeros(1).long())[1])
        is_multilabel = targets.ndim > 1 or self.head.out_features == 1
        rows = CalibrationRows(self.gradient, fetch, self.physical_batch_size)
        Head(self.head, is_multilabel).calibrate(rows.answer)
        self.gradient.ranks.copy_leader(self.head)

    def history(self) -> History:
        """Return what this run has spent, for `make_private(after=...)` on the same data."""
        if not self.has_guarantee:
            raise UsageError("this run has no guarantee, so no run that continues it can have one")
        return self.plan.history(self.steps_taken)

    def public_step(self) -> AbstractContextManager[None]:
        """Mark the `optimizer.step()` calls inside this `with` block as reading only public data.

        Any other step on gradients from `loss.backward()` makes `epsilon()` infinite.
        """
        return permitted()

    def unprotected_sum(self, batches: Batches, sizes: Tensor | None = None) -> ClippedSum:
        """Compute what a step would add its noise to. The guarantee does not cover it."""
        with only_optimized(self.model, self.optimizer):
            return self.gradient.clipped_sum(batches, self._views(), self.plan.clipping, sizes)

    def _update(self) -> None:
        super()._update()
        self._may_calibrate = self.steps_taken == self.steps


def require_own_parameters(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Raise if an optimizer holds a parameter that is not the model's."""
    own = {id(p) for p in model.parameters()}
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise UsageError(
            "the optimizer holds a parameter that is not the model's, and it would be neither "
            "clipped nor noised. Make every trained parameter part of the model. If the model is a "
            "copy, as ModuleValidator.fix returns, make the optimizer from that copy."
        )


@contextmanager
def only_optimized(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[list[str]]:
    """Freeze the parameters that the optimizer lacks, which would only use up the clip norm."""
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    others = {n: p for n, p in model.named_parameters() if p.requires_grad and id(p) not in held}
    if others and held.isdisjoint(map(id, model.parameters())):
        require_own_parameters(model, optimizer)
    for parameter in others.values():
        parameter.requires_grad_(False)
    try:
        yield list(others)
    finally:
        for parameter in others.values():
            parameter.requires_grad_(True)


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].ndim else parts[0]


def _require_size(expected: int, inputs: Batch, targets: Batch) -> None:
    if (count := count_examples(inputs, targets)) != expected:
        raise UsageError(
            f"got {count} examples for {expected} drawn indices. Pass exactly the rows that "
            "batches() names."
        )
