"""The loss of a causal language model, computed only at the positions that have a target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.engine.batches import IGNORED, Batch, forward, logits_of
from dpkfc.engine.checkpointing import without_reentrancy
from dpkfc.engine.numerics import precise, precise_dtype, replaced

_CPU_LOGITS, _GPU_LOGITS = 8_000_000, 2**24  # at once. glibc maps a block over 32 MiB anew.
_ENDS_AT_ITS_HEAD: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def is_writer(model: Any) -> bool:
    """Tell whether this is a causal language model of transformers."""
    can_generate = getattr(model, "can_generate", bool)() and hasattr(model, "config")
    return can_generate and not model.config.is_encoder_decoder


def shifted(ids: Tensor) -> Tensor:
    """Give each position the next one's target."""
    return functional.pad(ids[:, 1:], (0, 1), value=IGNORED)


def mean_over_targets(losses: Tensor, labels: Tensor) -> Tensor:
    """Average each text's losses, [B, T] -> [B]. One without a target gets zero."""
    return losses.sum(1) / (labels != IGNORED).sum(1).clamp(min=1)


def token_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each position's cross-entropy, and whether its likeliest token is right."""
    flat = logits.flatten(0, 1).to(precise_dtype(logits))
    losses = functional.cross_entropy(flat, labels.flatten(), reduction="none")
    return losses.view(labels.shape), labels if losses.requires_grad else logits.argmax(2) == labels


@dataclass(frozen=True)
class NextTokenLoss:
    """A text's mean cross-entropy over its own targets, which are its ids, or -100 for no loss."""

    rows: int | None = None

    def __call__(self, outputs: Any, targets: Any) -> Tensor:
        labels = shifted(targets)
        return mean_over_targets(token_scores(logits_of(outputs), labels)[0], labels)

    def suits(self, model: Any, inputs: Batch, targets: Batch) -> bool:
        """Tell whether a causal model reads plain texts."""
        is_plain = isinstance(inputs, Mapping) and inputs.keys() <= {"input_ids", "attention_mask"}
        return is_plain and isinstance(targets, Tensor) and is_writer(model)

    def of_model(self, model: Any, inputs: Batch, targets: Any) -> Tensor:
        """Run the model too, which saves most of its logits if its head is frozen."""
        labels = shifted(targets)
        return mean_over_targets(self.scores(model, inputs, labels)[0], labels)

    def scores(self, model: Any, inputs: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model, and give `token_scores`. The second is only meant for an evaluation."""
        head = model.get_output_embeddings() if self.suits(model, inputs, labels) else None
        is_frozen = type(head) is nn.Linear and not (
            torch.is_grad_enabled() and any(p.requires_grad for p in head.parameters())
        )
        if is_frozen and head is not None and _ENDS_AT_ITS_HEAD.get(model, True):
            states, is_last = _states(model, head, inputs)
            if _ENDS_AT_ITS_HEAD.setdefault(model, is_last and states.shape[:2] == labels.shape):
                bias = None if head.bias is None else head.bias.detach()
                return _Chunked.apply(states, head.weight.detach(), bias, labels)
        return token_scores(logits_of(forward(model, inputs)), labels)


def _states(model: Any, head: nn.Linear, inputs: Any) -> tuple[Tensor, bool]:
    """What the head would read, and whether the model returns the head's output as it is."""
    seen: list[Tensor] = []

    def cut(states: Tensor) -> Tensor:
        seen.extend([states, states.new_zeros(1, 1, head.out_features)])
        return seen[-1]

    with replaced(head, "forward", cut), without_reentrancy():
        logits = logits_of(model(**inputs, use_cache=False))
    if len(seen) != 2:
        return logits, False
    return seen[0], logits is seen[1] and (logits.is_inference() or not logits._version)


class _Chunked(torch.autograd.Function):
    """Takes the logits of a few targets at a time, and their gradient while they are at hand."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        flat, wanted = states.flatten(0, 1), labels.flatten()
        losses = flat.new_zeros(len(flat), dtype=precise_dtype(flat))
        hits, ctx.gradients = torch.zeros_like(wanted, dtype=torch.bool), torch.zeros_like(flat)
        if torch.is_autocast_enabled(kind := flat.device.type):
            weight = weight.to(torch.get_autocast_dtype(kind))
        most = _CPU_LOGITS if kind == "cpu" else _GPU_LOGITS
        for rows in (wanted != IGNORED).nonzero()[:, 0].split(max(1, most // len(weight))):
            logs = precise(functional.linear(flat[rows], weight, bias)).log_softmax(1)
            own = wanted[rows, None]
            losses[rows] = -logs.gather(1, own)[:, 0]
            if ctx.needs_input_grad[0]:
                errors = logs.exp_().scatter_add_(1, own, logs.new_full(own.shape, -1))
                ctx.gradients[rows] = (errors.to(weight.dtype) @ weight).to(flat.dtype)
            else:
                hits[rows] = logs.argmax(1) == own[:, 0]
        return losses.view(labels.shape), hits.view(labels.shape)

    @staticmethod
    def backward(ctx: Any, d: Tensor, unused: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.gradients.view(*d.shape, -1) * d[..., None], None, None, None
