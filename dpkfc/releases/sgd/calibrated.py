"""Gradient descent, and then a paid calibration of the classifier's last layer."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import Batch, Fetch, forward, logits_of
from dpkfc.engine.independence import evaluating
from dpkfc.releases.sgd.descent import Descent
from dpkfc.training.calibration_rows import CalibrationRows
from dpkfc.training.loop import Hook, LrSchedule
from dpkfc.training.recalibration import Ask, recalibration
from dpkfc.training.steps import PrivateTraining, Training


@torch.no_grad()
def last_layer(model: nn.Module, inputs: Batch) -> nn.Linear | None:
    """Find the linear layer whose output the model returns. It must train a bias, and be untied."""
    seen: list[tuple[nn.Linear, Tensor, int]] = []
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    hooks = [
        x.register_forward_hook(lambda layer, _, out: seen.append((layer, out, out._version)))
        for x in model.modules()
        if type(x) is nn.Linear
    ]
    try:
        with evaluating(model):
            logits = logits_of(forward(model, inputs))
    finally:
        for hook in hooks:
            hook.remove()
    for layer, output, version in seen[-1:]:
        is_own = layer.bias is not None and layer.bias.requires_grad and uses[id(layer.weight)] == 1
        is_once = sum(other is layer for other, _, _ in seen) == 1
        if is_own and is_once and output is logits and version == logits._version:
            return layer
    return None


class Head(NamedTuple):
    """The layer that a calibration changes, and whether each output is a label by itself."""

    layer: nn.Linear
    is_multilabel: bool

    @property
    def form(self) -> tuple[int, int]:
        """Its number of tasks, and that of each one's classes."""
        return (self.layer.out_features, 2) if self.is_multilabel else (1, self.layer.out_features)

    @torch.no_grad()
    def calibrate(self, ask: Ask) -> None:
        """Fold a scale and shifts into the layer, so that the model keeps its form."""
        scale, shift = recalibration(ask, *self.form)
        shift = shift[:, 1] - shift[:, 0] if self.is_multilabel else shift[0]
        weight, bias = self.layer.weight, self.layer.bias
        weight.mul_(scale.to(weight)[:, None])
        bias.mul_(scale.to(bias)).add_(shift.to(bias))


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
            self.head.calibrate(self._asker(fetch))
            self.spending.ranks.copy_leader(self.head.layer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"calibrated": self._is_calibrated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._is_calibrated = state.get("calibrated", False)

    def _asker(self, fetch: Fetch) -> Ask:
        assert isinstance(self.training, PrivateTraining)
        return CalibrationRows(self.training, fetch).answer
