"""Find the part of a loss that reads the weights and no row, such as FedProx's pull."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from torch.autograd.graph import GradientEdge

from dpkfc.errors import UsageError
from dpkfc.training.graph import kind_of, shape_of

_SUMS = {"Add", "Sub", "Rsub"}
# None of these can bring a weight together with a batch of rows, unless it broadcasts.
_ON_WEIGHTS = {
    *(*_SUMS, "Mul", "Div", "Neg", "Pow", "Abs", "Sqrt", "Sum", "Mean", "Dot", "MseLoss"),
    *("LinalgVectorNorm", "Norm", "Dist", "View", "UnsafeView", "ReshapeAlias", "Cat", "Stack"),
    *("Clone", "ToCopy", "Alias", "Squeeze", "Unsqueeze", "torch::autograd::AccumulateGrad"),
}


def penalty_of(nodes: Sequence[Any], ends: Collection[GradientEdge]) -> set[Any]:
    """Pick those of a loss's nodes that come from none of the `ends`, which are the outputs."""
    users, outputs = defaultdict[Any, list[Any]](list), {(x.node, x.output_nr) for x in ends}
    for node in nodes:
        for edge in node.next_functions:
            users[None if edge in outputs else edge[0] or node].append(node)
    penalty, waiting = {*nodes}, users[None]
    while waiting:
        if (node := waiting.pop()) in penalty:
            penalty.remove(node)
            waiting += users[node]
    joints = (x for node in penalty for x in users[node] if x not in penalty)
    is_added = all(kind_of(x) in _SUMS and shape_of(x).numel() == 1 for x in joints)
    if not (is_added and all(map(_reads_no_row, penalty))):
        raise UsageError(
            "the loss reads trainable parameters by another way than the model's outputs with a "
            "row for each example, so that gradient could not be clipped. Compute it inside the "
            "model's forward, and return it. A penalty on the weights alone may be added to the "
            "loss, or be the optimizer's weight_decay."
        )
    return penalty


def _reads_no_row(node: Any) -> bool:
    sizes = [shape_of(*edge).numel() for edge in node.next_functions if edge[0] is not None]
    return kind_of(node) in _ON_WEIGHTS and (not sizes or shape_of(node).numel() <= sum(sizes))
