"""Batches go in, and a gradient comes out in `.grad`. Nothing here steps an optimizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc import migrations
from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    Batch,
    Fetch,
    LossFn,
    count_examples,
    device_of,
    example_losses,
    to_device,
    trainable_parameters,
)
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.views import PLAIN, View
from dpkfc.errors import UsageError
from dpkfc.privacy.dropout import keyed
from dpkfc.privacy.plan import PrivacyPlan, require_delta
from dpkfc.privacy.sampling import Sampler
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Seed, Streams
from dpkfc.privacy.users import Roster, WholeUsers

Batches = Iterable[tuple[Batch, Batch]]


class Gradient(ABC):
    """Chooses each step's rows, computes their gradient, and counts the steps.

    Attributes:
        plan: the privacy plan, or None for plain training.
        variance: of the noise in each coordinate of the gradient.
        roster: finds the rows of the units that are drawn.
    """

    plan: PrivacyPlan | None = None
    variance = 0.0
    roster = Roster()

    def __init__(self, model: nn.Module, schedule: Schedule, seed: Seed) -> None:
        self.model, self.schedule, self.ranks = model, schedule, Ranks.current()
        self.streams = self.ranks.from_leader(lambda: Streams.create(seed))
        self.ranks.copy_leader(model)
        self.steps_taken = 0
        self._sampler: Sampler = schedule.sampler(self.streams)

    @property
    def has_guarantee(self) -> bool:
        """Whether the gradients are differentially private."""
        return False

    @property
    def made_release(self) -> bool:
        """Whether the last step paid for something that it would be a pity to lose."""
        return False

    def epsilon(self, delta: float | None = None) -> float:
        """Compute the epsilon spent so far, which is infinite if there is no guarantee."""
        plan = self.plan if self.has_guarantee else None
        if plan and delta is not None:
            require_delta(delta)
            plan = replace(plan, delta=delta)
        return plan.spent(self.steps_taken).epsilon if plan else math.inf

    def rows(self, step: int | None = None) -> Tensor:
        """Draw this rank's share of a step's rows, by default of the next one's."""
        step = self.steps_taken if step is None else step
        return self.roster.rows(self._sampler.draw(step), step, self.ranks)

    def notes(self) -> dict[str, float]:
        """Give the figures of the last step that are worth a record, and are public."""
        return {}

    def backward(
        self,
        batches: Batches,
        views: Sequence[View] = PLAIN,
        fetch: Fetch | None = None,
        sizes: Tensor | None = None,
    ) -> None:
        """Set `.grad` from `batches`, which hold exactly `rows()`, and count the step.

        `fetch` loads any row, for a preconditioner that reads rows of its own. `sizes` are the
        roster's for those rows.
        """
        parameters = dict(self.model.named_parameters())
        self.model.zero_grad()
        purpose, device = f"model/{self.ranks.rank}", device_of(self.model)
        with keyed(self.streams, purpose, self.steps_taken, device):
            gradients = self._gradients(batches, views, fetch, sizes)
        self.steps_taken += 1
        for name, gradient in gradients.items():
            parameters[name].grad = _like(parameters[name], gradient)

    def updating(self) -> AbstractContextManager[None]:
        """Wrap the optimizer's step on this gradient."""
        return nullcontext()

    def forfeit_until(self, step: int) -> None:
        """Count steps as spent without taking them, because a lost process may have."""
        self.steps_taken = max(step, self.steps_taken)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. It holds no key, noise or batch."""
        state = {"settings": self._settings(), "steps": self.steps_taken}
        return {"format_version": migrations.STATE_VERSION} | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a state that was saved under the same settings."""
        state = migrations.state(state)
        if state["settings"] != self._settings():
            raise UsageError(
                f"this state was saved under {state['settings']}, not {self._settings()}. "
                "Resume with the same data size, batch size, epochs and budget."
            )
        if state["steps"] < self.steps_taken:
            raise UsageError(
                f"this state is from step {state['steps']}, but {self.steps_taken} are already "
                "spent, and a budget cannot be wound back. Load it before the first step."
            )
        self.steps_taken = state["steps"]

    def _settings(self) -> dict[str, Any]:
        return asdict(self.schedule)

    @abstractmethod
    def _gradients(
        self, batches: Batches, views: Sequence[View], fetch: Fetch | None, sizes: Tensor | None
    ) -> dict[str, Tensor]: ...


class PlainGradient(Gradient):
    """The ordinary mean gradient on the same batches, as a baseline without privacy."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        schedule: Schedule,
        seed: Seed,
        autocast: torch.dtype | None = None,
        owners: Tensor | None = None,
        rows_per_user: int = 1,
    ) -> None:
        super().__init__(model, schedule, seed)
        if owners is not None:
            self.roster = WholeUsers(owners, rows_per_user, self.streams)
        self._loss_fn, self._autocast = loss_fn, autocast

    def _gradients(
        self, batches: Batches, views: Sequence[View], fetch: Fetch | None, sizes: Tensor | None
    ) -> dict[str, Tensor]:
        device, done = device_of(self.model), 0
        shares = None if sizes is None else (1 / sizes).repeat_interleave(sizes).to(device)
        for batch in batches:
            inputs, targets = (to_device(part, device) for part in batch)
            rows = slice(done, done := done + count_examples(inputs))
            for view in views:
                with view.shifted():
                    with numerics.autocast(device, self._autocast):
                        loss_fn = view.weighted(self._loss_fn)
                        losses = example_losses(self.model, loss_fn, view.alter(inputs), targets)
                    losses = losses if shares is None else losses * shares[rows]
                    torch.autograd.backward(losses.sum() / self.schedule.batch_size)
        parameters = trainable_parameters(self.model)
        gradients = {
            n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters.items()
        }
        if self.ranks.size > 1:
            gradients = {name: gradient.contiguous() for name, gradient in gradients.items()}
            self.ranks.add_up(gradients.values())
        return gradients


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers need a gradient in its parameter's type and memory format."""
    if (gradient.dtype, gradient.stride()) == (parameter.dtype, parameter.stride()):
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
