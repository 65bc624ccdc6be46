"""Gradient descent, and then a paid calibration of the classifier's last layer."""

import warnings
from functools import partial
from typing import Any

from torch import Tensor

from dpkfc.engine.batches import Fetch
from dpkfc.releases.sgd.descent import Descent
from dpkfc.training.calibration_rows import CalibrationRows
from dpkfc.training.heads import Head
from dpkfc.training.loop import Hook, LrSchedule
from dpkfc.training.private import PrivateGradient
from dpkfc.training.recalibration import Ask, Question
from dpkfc.training.steps import Training


class CalibratedDescent(Descent):
    """Calibrates `head` after the last step, if it has one."""

    def __init__(
        self, head: Head | None, training: Training, lr_schedule: LrSchedule, divisor: float
    ) -> None:
        super().__init__(training, lr_schedule, divisor)
        self.head, self._is_calibrated = head, False

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        super().fit(fetch, before_step, after_step)
        is_due = self.training.steps_taken == self.training.steps and not self._is_calibrated
        if self.head and is_due:
            self._is_calibrated = True
            self.head.calibrate(partial(self._once, self._asker(fetch)))
            self.spending.ranks.copy_leader(self.head.layer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"calibrated": self._is_calibrated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._is_calibrated = state.get("calibrated", False)

    def _once(self, ask: Ask, question: Question) -> tuple[Tensor, float] | None:
        """It is claimed last, so that a kill during the long pass over the rows loses nothing."""
        answer = ask(question)
        if self.may_release_sum(question.number):
            return answer
        warnings.warn(
            "a copy of this run, or a killed process, has spent the calibration. This model's "
            "probabilities may be off.",
            stacklevel=1,
        )
        return None

    def _asker(self, fetch: Fetch) -> Ask:
        assert isinstance(self.spending, PrivateGradient)
        return CalibrationRows(self.spending, fetch, self.training.physical_batch_size).answer
