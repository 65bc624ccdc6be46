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
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Seed
from dpkfc.training.augment import Augment
from dpkfc.training.optimizers import announce_noise
from dpkfc.training.steps import Fetch, Training


class PlainTraining(Training):
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFn,
        schedule: Schedule,
        seed: Seed,
        physical_batch_size: int,
        autocast: torch.dtype | None = None,
        augment: Augment | None = None,
        averaging: float = 0.0,
    ) -> None:
        super().__init__(model, optimizer, schedule, seed, physical_batch_size, augment, averaging)
        self._loss_fn, self._autocast = loss_fn, autocast
        announce_noise(optimizer, 0.0)

    def epsilon(self) -> float:
        return math.inf

    def _gradients(
        self, batches: Iterator[tuple[Batch, Batch]], fetch: Fetch | None
    ) -> dict[str, Tensor]:
        device, views = device_of(self.model), self._views()
        for batch in batches:
            inputs, targets = (to_device(part, device) for part in batch)
            for view in views:
                with view.shifted():
                    with numerics.autocast(device, self._autocast):
                        losses = example_losses(
                            self.model, view.weighted(self._loss_fn), view.alter(inputs), targets
                        )
                    torch.autograd.backward(losses.sum() / self._schedule.batch_size)
        parameters = trainable_parameters(self.model)
        gradients = {
            n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters.items()
        }
        if self._ranks.size > 1:
            gradients = {name: gradient.contiguous() for name, gradient in gradients.items()}
            self._ranks.add_up(gradients.values())
        return gradients
