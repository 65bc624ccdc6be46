"""What a rule returns, and the tables that hold the rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from torch import Tensor, nn

from dpkfc.engine.layout import BatchAxis, MatrixForm
from dpkfc.engine.rows import Rows
from dpkfc.engine.terms import Term


@dataclass
class Product:
    """Describes a weight that multiplies `input`, and the bias that is added to the result.

    `inputs` and `outputs` arrange the input and the output's gradient as [B, G, T, width].
    """

    weight: Tensor
    bias: Tensor | None
    form: MatrixForm
    input: Tensor
    inputs: Callable[[Tensor, BatchAxis], Rows]
    outputs: Callable[[Tensor, BatchAxis], Rows]


@dataclass
class Direct:
    """Describes an operand whose per-example gradients `term` computes from the output's gradient.

    `reads` is the tensor that `term` also needs, which the model must not change in place.
    """

    operand: Tensor | None
    term: Callable[[Tensor, BatchAxis], Term]
    reads: Tensor | None = None


@dataclass
class Spread:
    """Describes an operand that all examples share by broadcasting; it may be a parameter's view.

    `gradients` maps the output's gradient to the operand's, [B, *operand.shape].
    """

    operand: Tensor
    gradients: Callable[[Tensor, BatchAxis], Tensor]
    reads: Tensor | None = None


@dataclass
class View:
    """Describes an output that only rearranges `operand`.

    `pull` maps the output's per-example gradients, [B, *output shape], to the operand's.
    """

    operand: Tensor
    pull: Callable[[Tensor], Tensor | Term]


Component: TypeAlias = Product | Direct | Spread | View
# A rule takes the operation's own arguments. Parameters that it leaves out take the slow path.
Rule: TypeAlias = Callable[..., Sequence[Component]]
LayerRule: TypeAlias = Callable[..., Mapping[str, Tensor]]

RULES: dict[Any, Rule] = {}
# Operations rewritten in terms of others. A rewrite returns NotImplemented to decline.
REWRITES: dict[Any, Callable[..., Any]] = {}
LAYER_RULES: dict[type[nn.Module], LayerRule] = {}

_F = TypeVar("_F", bound=Callable[..., Any])


def _registrar(table: dict[Any, Any], keys: Sequence[Any]) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def rule(*operations: Any) -> Callable[[_F], _F]:
    """Return a decorator that registers a per-example gradient rule for these torch operations."""
    return _registrar(RULES, operations)


def rewrite(*operations: Any) -> Callable[[_F], _F]:
    """Return a decorator that registers a replacement for these operations, in terms of others."""
    return _registrar(REWRITES, operations)


def register_rule(layer_type: type[nn.Module]) -> Callable[[_F], _F]:
    """Register the per-example gradients of your own layer, to keep it off the slow path.

    The rule is called as `rule(layer, output_gradient, *args, **kwargs)`, with the arguments of the
    layer's `forward`, and returns `{parameter name: [batch, *shape]}` for the layer's own
    parameters. The layer must return one tensor, batch first. The self-check covers the rule.

    Args:
        layer_type: the layer's exact class. A subclass needs a rule of its own.

    Example:
        >>> import dpkfc, torch
        >>> class Gain(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.log_gain = torch.nn.Parameter(torch.zeros(2))
        ...
        ...     def forward(self, x):
        ...         return x * self.log_gain.exp()
        >>> @dpkfc.register_rule(Gain)
        ... def gain_rule(layer, output_gradient, x):
        ...     return {"log_gain": output_gradient * x * layer.log_gain.exp()}
        >>> x, y = torch.tensor([[3.0, 4.0], [0.0, 1.0]]), torch.ones(2, 2)
        >>> dpkfc.clipped_sum(Gain(), lambda out, y: (out * y).sum(1), x, y, clip=1.0).norms
        tensor([5., 1.])
    """
    return _registrar(LAYER_RULES, [layer_type])
