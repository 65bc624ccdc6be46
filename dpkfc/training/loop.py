"""The one loop. Every method runs through it."""

from collections.abc import Callable
from typing import Protocol

from dpkfc.training.steps import Fetch, Training

# The share of the run that is done -> the share of the learning rate to use.
LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "hold_then_linear": lambda done: min(1.0, 2 * (1 - done)),
}


class Listener(Protocol):
    def before_step(self) -> None: ...
    def after_step(self) -> None: ...


def train(
    training: Training, fetch: Fetch, lr: float, lr_schedule: str, listener: Listener
) -> None:
    """The learning rate follows from the step number, so it has no state to save."""
    for _ in training.batches():
        for group in training.optimizer.param_groups:
            group["lr"] = lr * LR_SCHEDULES[lr_schedule](training.steps_taken / training.steps)
        listener.before_step()
        training.step_with(fetch)
        listener.after_step()
