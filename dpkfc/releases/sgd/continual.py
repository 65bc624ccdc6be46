"""Training on public rows, before and beside the private ones (Bu et al., arXiv 2402.18752)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpkfc.engine.batches import Fetch, fetched
from dpkfc.engine.views import View
from dpkfc.training.optimizers import DiSK
from dpkfc.training.steps import PrivateTraining, Training

# In torch's Adam and AdamW, in its SGD, in AdamBC and in DiSK.
_FIRST_MOMENTS = ("exp_avg", "momentum_buffer", "mean", "filtered")


@dataclass
class Patience:
    """Stops early: called after each step, it says if the loss has not fallen for `epochs`."""

    training: Training
    loss: Callable[[], float]
    epochs: int | None
    best: float = math.inf
    waited: int = 0

    def __call__(self) -> bool:
        if self.epochs and self.training.steps_taken % self.training.schedule.steps_in(1) == 0:
            loss = self.loss()
            self.best, self.waited = (loss, 0) if loss < self.best else (self.best, self.waited + 1)
        return self.waited == self.epochs


def mix_in(training: PrivateTraining, fetch: Fetch, size: int, weight: float) -> None:
    """Give each step `weight` of a public batch's mean gradient, and the rest of the private one.

    It is preconditioned and clipped like the private gradients, so that one lr suits both.
    """
    gradient = training.gradient

    def mix(private: list[Tensor], views: Sequence[View]) -> None:
        seed = gradient.streams.seed("mix", gradient.steps_taken)
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randperm(size, generator=generator)[: gradient.schedule.batch_size]
        batches = fetched(fetch, gradient.ranks.shard(rows), training.physical_batch_size)
        sums = gradient.clipped_sum(batches, views, gradient.plan.clipping).gradients.values()
        gradient.ranks.add_up(sums)
        torch._foreach_lerp_(private, [total.div_(len(rows)) for total in sums], weight)

    gradient.after_noise.append(mix)
    gradient.variance *= (1 - weight) ** 2


def reset_moments(optimizer: Optimizer, which: Literal["first", "both", "none"]) -> None:
    """Clear an optimizer's moments. After "first", Adam keeps its second moment and its count."""
    if isinstance(optimizer, DiSK):
        reset_moments(optimizer.base, which)
    if which == "both":
        optimizer.state.clear()
    elif which == "first":
        for state in optimizer.state.values():
            for name in state.keys() & _FIRST_MOMENTS:
                state[name].zero_()
