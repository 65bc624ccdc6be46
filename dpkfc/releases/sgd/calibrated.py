"""Gradient descent, and then a paid calibration of the classifier's last layer."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.data import Split
from dpkfc.engine.batches import IGNORED, Batch, Fetch, device_of, fetched, forward, logits_of
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import autocast
from dpkfc.releases.sgd.descent import Descent
from dpkfc.training.loop import Hook, LrSchedule
from dpkfc.training.recalibration import recalibration
from dpkfc.training.steps import PrivateTraining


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


class CalibratedDescent(Descent):
    """Folds a scale and shifts into `head` after the last step, so the model keeps its form."""

    training: PrivateTraining

    def __init__(
        self, head: nn.Linear, rows: Split, training: Any, lr_schedule: LrSchedule, divisor: float
    ) -> None:
        super().__init__(training, lr_schedule, divisor)
        self._head, self._rows, self._is_calibrated = head, len(rows), False
        self._owners = rows.owners

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        super().fit(fetch, before_step, after_step)
        if self.training.steps_taken == self.training.steps and not self._is_calibrated:
            self._is_calibrated = True
            self._calibrate(fetch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"calibrated": self._is_calibrated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._is_calibrated = state["calibrated"]

    @torch.no_grad()
    def _calibrate(self, fetch: Fetch) -> None:
        plan, streams = self.training.plan, self.spending.streams.branch("calibration")
        assert plan.calibration
        sums = plan.whole.noisy_sum(plan.calibration, self._rows, streams)
        logits, targets = self._outputs(fetch)
        if targets.ndim == 1:
            scale, shift = recalibration(logits[:, None], targets[:, None], self._total, sums)
            shift = shift[0]
        else:  # each label is a task with two classes
            pairs = torch.stack([torch.zeros_like(logits), logits], 2)
            labels = (targets > 0.5).long().where(targets != IGNORED, IGNORED)
            scale, shift = recalibration(pairs, labels, self._total, sums)
            shift = shift[:, 1] - shift[:, 0]
        weight, bias = self._head.weight, self._head.bias
        weight.mul_(scale.to(weight)[:, None])
        bias.mul_(scale.to(bias)).add_(shift.to(bias))
        self.spending.ranks.copy_leader(self._head)

    def _outputs(self, fetch: Fetch) -> tuple[Tensor, Tensor]:
        """Each training row's logits and target, in order. The ranks share the work."""
        ranks, limit = self.spending.ranks, self.training.physical_batch_size
        own, precision = (
            ranks.shard(torch.arange(self._rows)),
            self.training.gradient.engine.autocast,
        )
        with evaluating(self.model), autocast(device_of(self.model), precision):
            found = [
                (logits_of(forward(self.model, x)).float().cpu(), torch.as_tensor(y).cpu())
                for x, y in fetched(fetch, own, limit)
            ]
        order = torch.cat(ranks.gather(own)).argsort()
        logits, targets = zip(*(pair for part in ranks.gather(found) for pair in part), strict=True)
        return torch.cat(logits)[order], torch.cat(targets)[order]

    def _total(self, values: Tensor) -> Tensor:
        """A user weighs as in training: by their rows, up to a limit."""
        if self._owners is None:
            return values.sum(0)
        sizes = self._owners.bincount().clamp(min=self.training.plan.clipping.weighed_rows)
        return (values / sizes[self._owners, None, None]).sum(0)
