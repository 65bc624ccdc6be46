"""A non-private phase on public rows, before the private one (Bu et al., arXiv 2402.18752)."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch.optim import Optimizer

from dpkfc.training.loop import train
from dpkfc.training.optimizers import DiSK
from dpkfc.training.steps import Fetch, Training

# In torch's Adam and AdamW, in its SGD, in AdamBC and in DiSK.
_FIRST_MOMENTS = ("exp_avg", "momentum_buffer", "mean", "filtered")


class _PlateauError(Exception):
    pass


@dataclass
class _Patience:
    training: Training
    loss: Callable[[], float]
    epochs: int | None
    best: float = math.inf
    waited: int = 0

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        if self.epochs and self.training.steps_taken % self.training.schedule.steps_in(1) == 0:
            loss = self.loss()
            self.best, self.waited = (loss, 0) if loss < self.best else (self.best, self.waited + 1)
            if self.waited >= self.epochs:
                raise _PlateauError


def train_until_plateau(
    training: Training,
    fetch: Fetch,
    lr: float,
    lr_schedule: str,
    held_out_loss: Callable[[], float],
    patience: int | None,
) -> None:
    """Without `patience`, for all its steps."""
    with contextlib.suppress(_PlateauError):
        train(training, fetch, lr, lr_schedule, _Patience(training, held_out_loss, patience))


def reset_moments(optimizer: Optimizer, which: Literal["first", "both", "none"]) -> None:
    """After "first", Adam keeps its second moment and its step count."""
    if isinstance(optimizer, DiSK):
        reset_moments(optimizer.base, which)
    if which == "both":
        optimizer.state.clear()
    elif which == "first":
        for state in optimizer.state.values():
            for name in state.keys() & _FIRST_MOMENTS:
                state[name].zero_()
