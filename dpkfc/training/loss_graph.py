"""Take a batch's loss apart into one loss an example, by reading autograd's graph.

Clipping bounds one example's effect only if the other examples' gradients do not depend on it. A
mean does, through its count. So each term of the loss is scaled back to a sum over examples, and a
loss that is not made of such terms is refused.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dpkfc.errors import UsageError
from dpkfc.training.graph import kind_of, shape_of
from dpkfc.training.padding import refuse_padding

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Alias", "Clone", "ToCopy", "View", "Squeeze", "Unsqueeze"}
_SUM = 2  # torch's code of that reduction


def edge_of(output: Tensor) -> GradientEdge:
    """Find where an output's gradient arrives.

    A cast is passed over, as a model's own loss does.
    """
    edge: Any = get_gradient_edge(output)
    return GradientEdge(*edge.node.next_functions[0]) if kind_of(edge.node) == "ToCopy" else edge


def ends_reached(loss: Tensor, ends: Sequence[GradientEdge]) -> tuple[list[int], list[Any]]:
    """Find the places of those `ends` that a loss comes from, and the nodes that lie between."""
    places = {(x.node, x.output_nr): n for n, x in enumerate(ends)}
    reached, seen, waiting = set(), dict[Any, None](), [(loss.grad_fn, loss.output_nr)]
    while waiting:
        if (edge := waiting.pop()) in places:
            reached.add(places[edge])
        elif (node := edge[0]) is not None and node not in seen:
            seen[node] = None
            waiting += node.next_functions
    return sorted(reached), [*seen]


@dataclass
class LossReader:
    """Reads the losses of one loop, and remembers how each term weighs an example.

    Attributes:
        batch_size: the expected one, which is public.
        is_mean: whether an example's loss is what a mean would have had, or else what a sum has.
        has_padding: whether batches have been seen to be padded to their longest example.
    """

    batch_size: float
    is_mean: bool
    has_padding: bool = False
    _lengths: dict[int, int] = field(default_factory=dict)
    _weights: dict[tuple[int, str], float] = field(default_factory=dict)
    _checked: set[tuple[str, ...]] = field(default_factory=set)

    def gradients(
        self,
        loss: Tensor,
        ends: Sequence[GradientEdge],
        nodes: list[Any],
        count: int,
        penalty: set[Any],
    ) -> Sequence[Tensor]:
        """Compute the gradient of each example's own loss, in its row of each of the `ends`."""
        nodes = [x for x in nodes if x not in penalty]
        terms = dict(_terms(loss.grad_fn, 1.0, scalar := set[Any](), penalty))
        for number, node in enumerate([x for x in terms if x in penalty]):
            self._steady(number, "penalty", terms.pop(node), [1])  # or it shows the batch's size
        if stray := next((x for x in nodes if x not in scalar and shape_of(x) == ()), None):
            _refuse(f"it uses a statistic of the whole batch ({kind_of(stray)})")
        if count > 1 and (kinds := tuple(map(kind_of, nodes))) not in self._checked:
            _check_mixing(loss, ends, count)
            self._checked.add(kinds)
        with contextlib.ExitStack() as hooks:
            for number, (node, divisor) in enumerate(terms.items()):
                factors = self._factors(number, node, divisor, count)
                hooks.enter_context(node.register_hook(_scaling(factors, count)))
            return torch.autograd.grad(loss, [*ends])

    def _factors(self, number: int, node: Any, divisor: float, count: int) -> Tensor | float:
        """What turns a term's gradient into that of each example's own loss."""
        unit, kind = 1.0 if self.is_mean else 1 / self.batch_size, kind_of(node)
        if kind == "Sum" or getattr(node, "_saved_reduction", None) == _SUM:
            # It may be a mean by hand, which divides by the count, or divide by a constant.
            by_count = [count] if divisor != 1 and divisor % count == 0 else []
            return unit * self._steady(number, kind, divisor, [*by_count, self.batch_size])
        self._steady(number, kind, divisor, [1])
        targets = node._saved_target if kind.startswith("NllLoss") else None
        size = shape_of(*node.next_functions[0]).numel() if targets is None else targets.numel()
        if size % count:
            _refuse("it is a mean over some of the rows, whose number is private")
        if targets is None:
            if (
                self._lengths.setdefault(number, size // count) != size // count
                and self.has_padding
            ):
                refuse_padding("the loss is a mean over the padded length")
            return unit * count
        # It was divided by all the targets that count, or by their class weights.
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
        own = (targets != ignored).reshape(count, -1).sum(1).clamp(min=1)
        return unit * node._saved_total_weight.float() / own

    def _steady(self, number: int, kind: str, divisor: float, factors: list[float]) -> float:
        """Choose the factor that gives an example the weight that it had in the first batch."""
        weight = self._weights.setdefault((number, kind), factors[0] / divisor)
        fitting = [x for x in factors if math.isclose(x / divisor, weight, rel_tol=1e-3)]
        if not fitting:
            _refuse("it is divided by a number that changes with the batch, such as a mask's sum")
        return fitting[0]


def _terms(
    node: Any, divisor: float, scalar: set[Any], penalty: set[Any]
) -> Iterator[tuple[Any, float]]:
    """Follow a loss down to the reductions over its batch, and note what each is divided by."""
    kind, edges = kind_of(node), [edge for edge in node.next_functions if edge[0] is not None]
    scalar.add(node)
    if node in penalty:
        yield node, divisor
        return
    if kind in ("Sum", "Mean") or hasattr(node, "_saved_reduction"):
        if kind not in ("Sum", "Mean") or shape_of(*edges[0]) != ():
            yield node, divisor
            return
    elif (
        kind in ("Mul", "Div") and len(edges) == 1 and (kind == "Mul" or node.next_functions[0][0])
    ):
        number = node._saved_other if node.next_functions[0][0] else node._saved_self
        if kind == "Div":
            divisor *= float(number) or 1
        elif isinstance(number, Tensor) and number:  # a plain number may follow a schedule
            divisor /= float(number)
    elif kind not in _LINEAR:
        _refuse(f"it is not a sum or a mean over the examples ({kind})")
    for parent, place in edges:
        if shape_of(parent, place).numel() > 1:
            _refuse(f"it is not a sum or a mean over the examples ({kind})")
        yield from _terms(parent, divisor, scalar, penalty)


def _check_mixing(loss: Tensor, ends: Sequence[GradientEdge], count: int) -> None:
    """No example's gradient may change with the outputs of others."""
    generator = torch.Generator().manual_seed(0)
    moved = (torch.randperm(count, generator=generator) % 2 == 0).to(loss.device)
    try:
        gradients = torch.autograd.grad(loss, [*ends], create_graph=True)
        probe = sum(
            (x[moved] * torch.randn(x[moved].shape, generator=generator).to(x)).sum()
            for x in gradients
        )
        changes = torch.autograd.grad(probe, [*ends], retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
    except RuntimeError:  # it is linear, or torch has no second derivative of it
        return
    if any(x[~moved].abs().max() > 1e-4 * x.abs().max() for x in changes if x is not None):
        _refuse("it compares examples with each other, as a contrastive loss does")


def _scaling(factors: Tensor | float, count: int) -> Any:
    def scaled(gradient: Tensor) -> Tensor:
        if not isinstance(factors, Tensor):
            return gradient * factors
        return (gradient.reshape(count, -1) * factors[:, None].to(gradient)).view_as(gradient)

    return lambda gradients, _: tuple(x if x is None else scaled(x) for x in gradients)


def _refuse(reason: str) -> NoReturn:
    raise UsageError(
        f"one example could change the others' gradients through this loss, since {reason}. "
        "Compute "
        "a loss for each example from its own outputs and targets, and take their mean or sum."
    )
