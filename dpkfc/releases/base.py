"""What every kind of release offers to the code that saves, scores and resumes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from dpkfc.engine.batches import Fetch
from dpkfc.errors import UsageError
from dpkfc.models.adapters import restore
from dpkfc.training.loop import Hook
from dpkfc.training.spending import Spending


class Release(ABC):
    """Fits a model to private rows under one plan.

    Attributes:
        model: what is fitted. Behind a frozen backbone, that is the head.
        plan: None for a fit without noise.
        spending: counts the steps of that plan.
        may_release_sum: takes a sum that follows the steps, once for all copies of a run.
        predicts: whether the model can be scored on held-out rows.
        moves_weights: whether gradients move the model's own weights, as most audits need.
    """

    predicts, moves_weights = True, False

    def __init__(self, model: nn.Module, spending: Spending) -> None:
        self.model, self.spending, self.plan = model, spending, spending.plan
        self.may_release_sum: Callable[[int], bool] = lambda number: True

    def prepare(self, cache: Path) -> None:  # noqa: B027
        """Do the work that needs no data, before anything is charged."""

    @abstractmethod
    def fit(self, fetch: Fetch, before_step: Hook = ..., after_step: Hook = ...) -> None:
        """Spend what is left of the plan on the rows that `fetch` loads."""

    def figures(self) -> dict[str, float]:
        """Give the public figures that belong beside an evaluation."""
        return self.spending.notes()

    def forfeit_until(self, step: int) -> None:
        """Count steps as spent without taking them, because a lost process may have."""
        self.spending.forfeit_until(step)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs."""
        return {"model": self.model.state_dict(), "training": self.spending.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a state that was saved under the same settings."""
        self.spending.load_state_dict(state["training"])
        load_parts(state, model=self.model)


def load_parts(state: dict[str, Any], **parts: Any) -> None:
    """Load a model or an optimizer from its key of a checkpoint."""
    try:
        for key, part in parts.items():
            if isinstance(part, nn.Module):
                restore(part, state[key])
            else:
                part.load_state_dict(state[key])
    except (RuntimeError, ValueError):
        raise UsageError(
            "the checkpoint does not fit the model, whose code must have changed. Change it back, "
            "or add rerun=true to set this run aside and start anew."
        ) from None
