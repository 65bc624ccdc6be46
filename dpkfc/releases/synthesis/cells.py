"""Between a table's features, the equal bins that the mixture and AIM model, and its values."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.storage import Array
from dpkfc.data.tables.columns import Categories, Range
from dpkfc.data.tables.formats import steps_in_one
from dpkfc.releases.synthesis.writing import Writer


@dataclass(frozen=True)
class Coding:
    """Gives each cell one code of its column, of which the last is for a missing cell.

    A number's code 0 is the low end of its range, which often holds many rows. The others are
    equal bins, each with its upper edge. Whole numbers get a bin each if they are few enough.
    """

    writer: Writer
    bins: int

    @property
    def sizes(self) -> list[int]:
        """The number of codes of each column."""
        columns = self.writer.table.columns.items()
        sizes = [self._bins(n, x) + 2 if isinstance(x, Range) else x.slots + 1 for n, x in columns]
        return sizes or [1]

    def codes(self, features: Tensor) -> Tensor:
        """Turn a batch of features into codes, [rows, columns]."""
        found, table = [], self.writer.table
        for (name, column), start in zip(table.columns.items(), table.starts, strict=False):
            own = features[:, start : start + column.slots + 1]
            if isinstance(column, Range):
                bins = self._bins(name, column)
                place = ((own[:, 0] + 1) / 2 * bins - 1e-4).ceil().clamp(0, bins)
                found.append(place.where(own[:, 1] < 0.5, bins + 1))
            else:
                found.append(own @ torch.arange(own.shape[1]).to(own))
        whole = torch.stack(found, 1) if found else 0 * features
        return whole.long().clamp(min=0).minimum(torch.tensor(self.sizes, device=whole.device) - 1)

    def rare_codes(self) -> list[list[int]]:
        """List each column's codes for missing and for unlisted cells, which it may never have."""
        kinds = zip(self.writer.table.columns.values(), self.sizes, strict=False)
        return [[n - 1, *[n - 2] * (isinstance(x, Categories) and x.other)] for x, n in kinds]

    def values(self, codes: Tensor, generator: torch.Generator) -> Array:
        """Turn codes into what a `Writer` takes. A number is uniform within its bin."""
        values = np.where(codes.numpy() == np.array(self.sizes) - 1, np.nan, codes.numpy())
        for (name, role), own in zip(self.writer.table.columns.items(), values.T, strict=False):
            if isinstance(role, Range):
                bins, scale = self._bins(name, role), steps_in_one(self.writer.format(name))
                uniform = torch.rand(len(own), generator=generator, dtype=torch.float64).numpy()
                exact = role.low + (own - uniform).clip(0, bins) * (role.high - role.low) / bins
                highest = math.floor(role.high * scale + 1e-6)
                own[:] = np.minimum(np.ceil(exact * scale - 1e-6), highest) / scale
        return values

    def _bins(self, name: str, role: Range) -> int:
        span = role.high - role.low
        is_counted = self.writer.format(name) == "0" and role.low % 1 == span % 1 == 0
        return int(span) if is_counted and span <= 2 * self.bins else self.bins
