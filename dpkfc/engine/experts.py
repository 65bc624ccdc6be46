"""Hugging Face's mixtures of experts. The engine routes them itself, to know each row's owner."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.engine.layout import BatchAxis, MatrixForm
from dpkfc.engine.numerics import precise, replaced
from dpkfc.engine.rows import EVERY, Groups
from dpkfc.engine.terms import Outer, Scrub, Term

# Each has gate_up_proj [E, 2 I, H], down_proj [E, H, I] and act_fn, and treats a token alone.
_CLASSES = {"MixtralExperts", "OlmoeExperts", "Qwen2MoeExperts", "Qwen3MoeExperts"}
# (a weight, how to multiply by it, its gradients from those of the product) -> the product
Multiply: TypeAlias = Callable[
    [Tensor, Callable[[Tensor], Tensor], Callable[[Tensor, BatchAxis], Term]], Tensor
]


@dataclass
class Routed(Term):
    """Holds the gradients of weights [E, O, I], of which each row has met one expert's.

    The rows are sorted by expert, with `counts` for each, and within that by their `owners`.
    """

    outputs: Tensor  # [rows, O]
    inputs: Tensor  # [rows, I]
    owners: Tensor
    counts: list[int]
    examples: int

    def dense(self, examples: slice = EVERY) -> Tensor:
        return torch.stack([part.dense(examples) for part in self._by_expert()], 1)

    def squared_norms(self) -> Tensor:
        return torch.stack([part.compact().squared_norms() for part in self._by_expert()]).sum(0)

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        d, a = scrub(self.outputs) * weights.to(self.outputs)[self.owners, None], scrub(self.inputs)
        total = d.new_empty(len(self.counts), d.shape[1], a.shape[1])
        for one, left, right in zip(total, d.split(self.counts), a.split(self.counts), strict=True):
            torch.mm(left.T, right, out=one)
        return total

    def merged(self, groups: Groups) -> Term:
        kept = (self.owners >= groups.examples.start) & (self.owners < groups.examples.stop)
        counts = torch.stack([rows.sum() for rows in kept.split(self.counts)]).tolist()
        group_of = torch.repeat_interleave(torch.tensor(groups.sizes, device=kept.device))
        owners = group_of[self.owners[kept] - groups.examples.start]
        return Routed(self.outputs[kept], self.inputs[kept], owners, counts, len(groups.sizes))

    def _by_expert(self) -> Iterator[Outer]:
        """Each example's rows at one expert, padded with zeros to the most that any has."""
        form = MatrixForm((self.outputs.shape[1], self.inputs.shape[1]), (0,), (1,))
        parts = (rows.split(self.counts) for rows in (self.owners, self.outputs, self.inputs))
        for owners, *sides in zip(*parts, strict=True):
            places = torch.arange(len(owners), device=owners.device) - torch.searchsorted(
                owners, owners
            )
            most = int(places.max()) + 1 if len(owners) else 1
            d, a = (
                x.new_zeros(self.examples, most, x.shape[1]).index_put_((owners, places), x)
                for x in sides
            )
            yield Outer(d[:, None], a[:, None], form)


def with_routing(model: nn.Module, multiply: Multiply) -> contextlib.ExitStack:
    """Route the model's experts ourselves inside this block, with `multiply` for each product."""
    return _standing_in(model, partial(_route, multiply))


def without_routing(model: nn.Module) -> contextlib.ExitStack:
    """Hide the experts' routing from the search for selections, but not that they read weights."""

    def forward(
        layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        read = 0 * (layer.gate_up_proj[0, 0, 0] + layer.down_proj[0, 0, 0])
        return (hidden_states * top_k_weights.sum(1, keepdim=True) + read).to(hidden_states)

    return _standing_in(model, forward)


def _standing_in(model: nn.Module, forward: Callable[..., Tensor]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for layer in model.modules():
        if type(layer).__name__ in _CLASSES and type(layer).__module__.startswith("transformers."):
            stack.enter_context(replaced(layer, "forward", partial(forward, layer)))
    return stack


def _route(
    multiply: Multiply,
    layer: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    with torch._C.DisableTorchFunction():  # the engine has no need to watch its own code
        experts, order = top_k_index.flatten().sort(stable=True)
        tokens, all_tokens = order // top_k_index.shape[1], len(hidden_states)
        counts = experts.bincount(minlength=len(layer.down_proj)).tolist()

        def product(rows: Tensor, weight: Tensor) -> Tensor:
            def apply(weights: Tensor) -> Tensor:
                return torch.cat([*map(functional.linear, rows.split(counts), weights)])

            def gradients(d: Tensor, batch: BatchAxis) -> Routed:
                owners = tokens // (all_tokens // batch.examples)
                return Routed(precise(d), precise(rows), owners, counts, batch.examples)

            return multiply(weight, apply, gradients)

        gate, up = product(hidden_states.index_select(0, tokens), layer.gate_up_proj).chunk(2, 1)
        rows = (
            product(layer.act_fn(gate) * up, layer.down_proj) * top_k_weights.flatten()[order, None]
        )
        return torch.zeros_like(hidden_states).index_add(0, tokens, rows.to(hidden_states))
