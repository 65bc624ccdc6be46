"""One loss an example, for a label, several labels at once, or next tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100


def logits_and_labels(outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[B, T, classes] and [B, T]. A label is one position; a text's targets are its own ids."""
    logits = getattr(outputs, "logits", outputs)
    if targets.ndim == 1:
        return logits[:, None], targets[:, None]
    return logits, functional.pad(targets[:, 1:], (0, 1), value=IGNORED)


def cross_entropy(outputs: Any, targets: Tensor) -> Tensor:
    """The mean over an example's own positions, so that padding changes nothing."""
    if targets.is_floating_point():
        each = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return each.where(targets != IGNORED, 0).mean(1)
    logits, labels = logits_and_labels(outputs, targets)
    losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return _mean_over_positions(losses.view(labels.shape), labels)


def accuracy(outputs: Any, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return ((outputs > 0) == (targets > 0.5)).to(torch.float32).mean(1)
    logits, labels = logits_and_labels(outputs, targets)
    return _mean_over_positions((logits.argmax(2) == labels).to(torch.float32), labels)


def _mean_over_positions(values: Tensor, labels: Tensor) -> Tensor:
    return values.sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
