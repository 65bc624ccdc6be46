"""Batches go in, and a gradient comes out in `.grad`. Nothing here steps an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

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
from dpkfc.engine.lengths import by_length
from dpkfc.engine.views import PLAIN, View
from dpkfc.privacy.dropout import keyed
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Seed
from dpkfc.privacy.users import WholeUsers
from dpkfc.training.physical import in_memory
from dpkfc.training.spending import Spending

Batches = Iterable[tuple[Batch, Batch]]


class Gradient(Spending, ABC):
    """Computes the gradient of each step's rows.

    Attributes:
        variance: of the noise in each coordinate of the gradient.
    """

    variance = 0.0

    def __init__(self, model: nn.Module, schedule: Schedule, seed: Seed) -> None:
        super().__init__(schedule, seed)
        self.model = model
        self.ranks.copy_leader(model)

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
        weighed_rows: int = 1,
    ) -> None:
        super().__init__(model, schedule, seed)
        if owners is not None:
            self.roster = WholeUsers(owners, rows_per_user, self.streams)
        self._loss_fn, self._autocast, self._weighed_rows = loss_fn, autocast, weighed_rows

    def _gradients(
        self, batches: Batches, views: Sequence[View], fetch: Fetch | None, sizes: Tensor | None
    ) -> dict[str, Tensor]:
        in_memory(batches, lambda: self._accumulate(batches, views, sizes))
        parameters = trainable_parameters(self.model)
        gradients = {
            n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters.items()
        }
        if self.ranks.size > 1:
            gradients = {name: gradient.contiguous() for name, gradient in gradients.items()}
            self.ranks.add_up(gradients.values())
        return gradients

    def _accumulate(self, batches: Batches, views: Sequence[View], sizes: Tensor | None) -> None:
        self.model.zero_grad()
        device = device_of(self.model)
        shares = None
        if sizes is not None:
            shares = (1 / sizes.clamp(min=self._weighed_rows)).repeat_interleave(sizes).to(device)
        for rows, *batch in self._parts(batches):
            inputs, targets = (to_device(part, device) for part in batch)
            for view in views:
                with view.shifted():
                    with numerics.autocast(device, self._autocast):
                        loss_fn = view.weighted(self._loss_fn)
                        losses = example_losses(self.model, loss_fn, view.alter(inputs), targets)
                    losses = losses if shares is None else losses * shares[rows]
                    torch.autograd.backward(losses.sum() / self.schedule.batch_size)

    def _parts(self, batches: Batches) -> Iterator[tuple[Any, Batch, Batch]]:
        """Cut batches of texts by length. Each part comes with its rows' places in the step."""
        done = 0
        for batch in batches:
            start, done = done, done + count_examples(*batch)
            for rows, inputs, targets in by_length(self.model, self._loss_fn, *batch):
                yield [start + n for n in rows] if rows else slice(start, done), inputs, targets


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers need a gradient in its parameter's type and memory format."""
    if (gradient.dtype, gradient.stride()) == (parameter.dtype, parameter.stride()):
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
