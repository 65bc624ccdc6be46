"""The weights of a linear model on a table, by the names of its columns."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dpkfc.data.schema import Schema
from dpkfc.data.tables.columns import Range
from dpkfc.data.tables.encoding import table_of
from dpkfc.models.additive import Curves

_MOST_FEATURES, _KEPT = 100_000, 200


def coefficients(model: nn.Module, schema: Schema) -> list[dict[str, Any]]:
    """List the largest weights, or none if the model is not linear in a table's columns.

    `effect` is the change in the log odds, or in a regression's label, over a number's whole range
    or from the mean of a column's categories to one. `per_unit` is a number's, for one unit or day.
    """
    table, layers = table_of(schema.encoder), [x for x in model.modules() if [*x.parameters(False)]]
    if not (table and table.columns and table.width <= _MOST_FEATURES and len(layers) == 1):
        return []
    if not isinstance(layers[0], nn.Linear) or any(isinstance(x, Curves) for x in model.modules()):
        return []
    outputs, weights = named_outputs(schema, layers[0].weight.detach().cpu().double())
    found = []
    for (name, column), start in zip(table.columns.items(), table.starts, strict=False):
        own, span = weights[:, start : start + column.slots], None
        if isinstance(column, Range):
            own, span = 2 * own, column.high - column.low
        else:
            own = own - own.mean(1, keepdim=True)
        names = itertools.product(outputs, column.names(name))
        for (output, feature), effect in zip(names, own.flatten().tolist(), strict=True):
            per_unit = effect / span if span else None
            found.append(
                {"output": output, "feature": feature, "effect": effect, "per_unit": per_unit}
            )
    return sorted(found, key=lambda row: -abs(row["effect"]))[:_KEPT]


def named_outputs(schema: Schema, weights: Tensor) -> tuple[Sequence[str], Tensor]:
    """Name what a linear layer predicts, and put its weights in log odds or the label's unit."""
    names = schema.class_names or ()
    if schema.target_range:
        low, high = schema.target_range
        return schema.source.labels, weights * (high - low) / 2
    if schema.objective != "classification":
        return names, weights
    if len(names) != 2:
        return names, weights - weights.mean(0)
    event, rest = (0, 1) if schema.source.other_class else (1, 0)
    return [f"{names[event]} against {names[rest]}"], (weights[event] - weights[rest])[None]
