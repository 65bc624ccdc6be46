"""The last layer of a classifier, into which a calibration is folded."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import Batch, forward, logits_of
from dpkfc.engine.independence import evaluating
from dpkfc.training.recalibration import Ask, recalibration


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
