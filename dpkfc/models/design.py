"""A regression's design matrix, and its coefficients in the columns' own units."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.data.tables.columns import Columns, Range
from dpkfc.errors import UsageError

Family: TypeAlias = Literal["linear", "logistic", "poisson"]


def family_of(data: Data, stated: Family | None) -> Family:
    """Choose the family that suits a label, or check the stated one."""
    family = stated or ("logistic" if data.objective == "classification" else "linear")
    if data.objective != (needed := "classification" if family == "logistic" else "regression"):
        raise UsageError(f"a {family} regression needs dataset.objective={needed}.")
    return family


def meaning_of(data: Data, family: Family) -> str:
    """Say what a coefficient is."""
    if family != "logistic":
        return "change in the outcome" if family == "linear" else "log rate ratio"
    order = -1 if data.source.other_class and data.classes == 2 else 1
    first, second, *more = [*(data.class_names or range(data.classes))][::order]
    return f"log odds ratio {'' if more else f'of {second} '}against {first}"


@dataclass(frozen=True, eq=False)
class Design:
    """An intercept and a table's features, less the first category of each column.

    Attributes:
        kept: the features that it keeps.
        units: turns coefficients of its columns into those of the table's own units.
        numbers: the places in a row of the entries that are not 0 or 1.
        columns: the most entries of a row that are not zero.
    """

    names: list[str]
    kept: Tensor
    units: Tensor
    numbers: list[int]
    columns: int

    @classmethod
    def of(cls, table: Columns | None, width: int) -> "Design":
        """Make the design of a table, or of `width` plain features."""
        if not (table and table.columns):
            names = ["intercept", *(f"x{n}" for n in range(width))]
            units, numbers = torch.eye(width + 1).double(), [*range(1, width + 1)]
            return cls(names, torch.arange(width), units, numbers, width + 1)
        starts = dict(zip(table.starts, table.columns.values(), strict=False))
        kept = [n for n in range(table.width) if n not in starts or isinstance(starts[n], Range)]
        units, numbers = torch.eye(len(kept) + 1).double(), []
        for place, n in enumerate(kept, 1):
            if isinstance(column := starts.get(n), Range):  # the feature is slope x value + offset
                slope = 2 / (column.high - column.low)
                offset = -1 - slope * column.low
                # A missing cell, which is the next feature, has no value and so no offset.
                units[place, [place, 0, place + 1]] = units.new_tensor([slope, offset, -offset])
                numbers.append(place)
        features = table.names()
        names = ["intercept", *(features[n] for n in kept)]
        return cls(names, torch.tensor(kept), units, numbers, len(starts) + 1)

    def rows(self, features: Tensor) -> Tensor:
        """Make the design's rows from a batch of features."""
        return functional.pad(features.flatten(1)[:, self.kept], (1, 0), value=1.0)
