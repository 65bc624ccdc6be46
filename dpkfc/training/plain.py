"""Training without privacy, on the same batches, as a baseline."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    Batch,
    LossFn,
    device_of,
    example_losses,
    to_device,
    trainable_parameters,
)
from dpkfc.privacy.plan import Schedule
from dpkfc.training.steps import Training


class PlainTraining(Training):
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFn,
        schedule: Schedule,
        seed: int | None,
        physical_batch_size: int,
        autocast: torch.dtype | None = None,
    ) -> None:
        super().__init__(model, optimizer, schedule, seed, physical_batch_size)
        self._loss_fn, self._autocast = loss_fn, autocast

    def epsilon(self) -> float:
        return math.inf

    def _gradients(self, batches: Iterator[tuple[Batch, Batch]]) -> dict[str, Tensor]:
        device = device_of(self.model)
        for inputs, targets in batches:
            batch = to_device(inputs, device), to_device(targets, device)
            with numerics.autocast(device, self._autocast):
                losses = example_losses(self.model, self._loss_fn, *batch)
            torch.autograd.backward(losses.sum() / self._schedule.batch_size)
        parameters = trainable_parameters(self.model)
        gradients = {
            n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters.items()
        }
        if self._ranks.size > 1:
            gradients = {name: gradient.contiguous() for name, gradient in gradients.items()}
            self._ranks.add_up(gradients.values())
        return gradients
