"""Weights from gradient descent, as a release."""

from typing import Any

from dpkfc.engine.batches import Fetch
from dpkfc.models.adapters import checkpoint_weights
from dpkfc.releases.base import Release, load_parts
from dpkfc.training.loop import Hook, LrSchedule, train
from dpkfc.training.steps import Training


class Descent(Release):
    """Steps an optimizer on a gradient, at its own rates times a schedule, over `divisor`."""

    moves_weights = True

    def __init__(self, training: Training, lr_schedule: LrSchedule, divisor: float = 1.0) -> None:
        super().__init__(training.model, training.gradient)
        self.training, self._lr_schedule = training, lr_schedule
        self._rates = [rate / divisor for rate in training.base_rates]

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        train(self.training, fetch, self._rates, self._lr_schedule, before_step, after_step)

    def figures(self) -> dict[str, float]:
        return {"lr": self.training.optimizer.param_groups[0]["lr"]} | super().figures()

    def forfeit_until(self, step: int) -> None:
        self.training.forfeit_until(step)

    def state_dict(self) -> dict[str, Any]:
        return checkpoint_weights(self.model) | {
            "optimizer": self.training.optimizer.state_dict(),
            "training": self.training.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.training.load_state_dict(state["training"])
        load_parts(state, model=self.model, optimizer=self.training.optimizer)
