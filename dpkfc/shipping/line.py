"""Write a linear model of a table in the units of its columns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpkfc.data.tables.columns import Columns, Range
from dpkfc.shipping.model import Model
from dpkfc.training.auto import is_linear


class Line(NamedTuple):
    """A slope for each number and category, which holds for complete rows within their ranges.

    It gives a regression's prediction, or each class's logit. A date counts in days since 1970.
    """

    terms: list[str]
    slopes: NDArray[Any]  # (outputs, terms)
    intercepts: NDArray[Any]  # (outputs,)


def line_of(model: Model) -> Line | None:
    """Find the line of a model that is linear in a table's columns."""
    table = model.schema.encoder
    if not isinstance(table, Columns) or not is_linear(model.module):
        return None
    weights, bias = (x.detach().double().numpy() for x in model.module.parameters())
    if weights.shape[1] != table.width:  # it has features of its own, such as curves
        return None
    terms, places, scales, shifts = [], list[int](), [], []
    for (name, column), start in zip(table.columns.items(), table.starts, strict=False):
        terms += column.names(name)
        places += range(start, start + column.slots)
        zero, one = column.scaled(np.arange(2.0)) if isinstance(column, Range) else (0, 1)
        scales += [one - zero] * column.slots
        shifts += [zero] * column.slots
    slopes, intercepts = weights[:, places] * scales, bias + weights[:, places] @ shifts
    if model.schema.target_range:
        low, high = model.schema.target_range
        return Line(terms, slopes * (high - low) / 2, low + (intercepts + 1) * (high - low) / 2)
    return Line(terms, slopes, intercepts)
