"""What an additive model has learnt: each column's effect, and the strongest pairs.

All of it follows from the weights and the roles, so it is as private as they are.
"""

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from dpkfc.data.schema import Schema
from dpkfc.data.tables.columns import PARTS, Categories, Columns, Range
from dpkfc.models.additive import Curves
from dpkfc.models.coefficients import named_outputs

_POINTS, _GRID = 96, 16  # of a curve, and along a side of a surface
_MOST_COLUMNS, _MOST_PAIRS, _MOST_OUTPUTS = 48, 4, 10
_STANDS_OUT = 1.7


class Effect(BaseModel):
    """How one column moves each output, from its mean.

    Attributes:
        at: numbers that are evenly spread over its range, or its categories. Dates are in days.
        values: [outputs, at].
        strength: their root mean square, over a number's ranks or over the categories.
    """

    column: str
    kind: str
    at: list[float] | list[str]
    values: list[list[float]]
    strength: float


class Pair(BaseModel):
    """What two numbers add to their own curves, in the output where that is most.

    Attributes:
        at: for each of the two, the middles of parts that hold about as many rows each.
        values: [first, second].
    """

    columns: tuple[str, str]
    kinds: tuple[str, str]
    output: str
    at: list[list[float]]
    values: list[list[float]]
    strength: float


class Effects(BaseModel):
    """The strongest effects and pairs, strongest first. `unit` names their scale."""

    unit: str
    outputs: list[str]
    columns: list[Effect]
    pairs: list[Pair]


@torch.no_grad()
def effects_of(model: nn.Module, schema: Schema) -> Effects | None:
    """Read a model's effects off its weights, if it is additive."""
    curves, table = next(model.children(), None), schema.encoder
    if not (isinstance(curves, Curves) and isinstance(table, Columns)):
        return None
    outputs, weights = named_outputs(schema, model.get_parameter("1.weight").detach())
    outputs, weights = [*outputs[:_MOST_OUTPUTS]], weights[:_MOST_OUTPUTS]
    numbers = {name: x for name, x in table.columns.items() if isinstance(x, Range)}
    even = torch.linspace(-1, 1, _POINTS).to(weights)[:, None].expand(-1, len(numbers))
    drawn, typical = (curves.curves(x, weights) for x in (even, _by_rank(curves, _POINTS)))
    columns = [
        _effect(name, column.kind, column.unscaled(np.linspace(-1, 1, _POINTS)).tolist(), *own)
        for (name, column), *own in zip(numbers.items(), drawn, typical, strict=True)
    ]
    for (name, column), start in zip(table.columns.items(), table.starts, strict=False):
        if isinstance(column, Categories):
            own = weights[:, start : start + len(column.listed)]
            columns.append(_effect(name, column.kind, [*column.listed], own, own))
    grid, pairs = _by_rank(curves, _GRID), []
    for places, surfaces in zip(curves.pairs.T, curves.surfaces(grid, weights), strict=True):
        strength, output = surfaces.square().mean((1, 2)).sqrt().max(0)
        first, second = ([*numbers][place] for place in places)
        at = zip((numbers[first], numbers[second]), grid.T[places].cpu().double(), strict=True)
        pairs.append(
            Pair(
                columns=(first, second),
                kinds=(numbers[first].kind, numbers[second].kind),
                output=outputs[output],
                at=[column.unscaled(x.numpy()).tolist() for column, x in at],
                values=surfaces[output].tolist(),
                strength=float(strength),
            )
        )
    if pairs[2:]:  # most pairs are noise alone, and show how strong that is
        noise = np.median([x.strength for x in pairs])
        pairs = [x for x in pairs if x.strength > _STANDS_OUT * noise]
    return Effects(
        unit="the prediction" if schema.target_range else "the log odds",
        outputs=outputs,
        columns=sorted(columns, key=lambda x: -x.strength)[:_MOST_COLUMNS],
        pairs=sorted(pairs, key=lambda x: -x.strength)[:_MOST_PAIRS],
    )


def _by_rank(curves: Curves, count: int) -> Tensor:
    """Scaled values [count, numbers], which each stand for as many rows."""
    places = (torch.arange(count).to(curves.knots) + 0.5) * PARTS / count
    below, above = (curves.knots[:, places.long() + x] for x in (0, 1))
    return below.lerp(above, places.frac()).T


def _effect(
    name: str, kind: str, at: list[float] | list[str], values: Tensor, typical: Tensor
) -> Effect:
    mean = typical.mean(1, keepdim=True)
    strength = float((typical - mean).square().mean().sqrt())
    return Effect(column=name, kind=kind, at=at, values=(values - mean).tolist(), strength=strength)
