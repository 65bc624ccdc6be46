"""Between a table's features, the codes that a generator models, and the cells of a file."""

import functools
import math
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpkfc.data import Data
from dpkfc.data.source import OTHER, Source, Written
from dpkfc.data.tables.columns import Categories, Columns, Range
from dpkfc.data.tables.encoding import table_of
from dpkfc.data.tables.formats import DATES, usual_format, written
from dpkfc.errors import UsageError
from dpkfc.escape import spreadsheet

_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


@functools.lru_cache(maxsize=2**16)
def in_file(text: str) -> str:
    """Spell a cell so that no spreadsheet runs it. A negative number stays a number."""
    return text if _PLAIN_NUMBER.fullmatch(text) else spreadsheet(text)


@dataclass(frozen=True)
class Coding:
    """Gives each cell one code of its column, of which the last is for a missing cell.

    A number's code 0 is the low end of its range, which often holds many rows. The others are
    equal bins, each with its upper edge. Whole numbers get a bin each if they are few enough.
    """

    table: Columns
    source: Source
    bins: int

    @classmethod
    def of(cls, data: Data, bins: int, model: str) -> "Coding":
        """Make the coding of a table that was read for synthesis."""
        if data.objective != "density":
            raise UsageError(f"model={model} needs dataset=csv and dataset.objective=density")
        # Until its roles are discovered, a table has one feature and no column.
        return cls(table_of(data.encoder) or Columns({}), data.source, bins)

    @property
    def sizes(self) -> list[int]:
        """The number of codes of each column."""
        columns = self.table.columns.items()
        sizes = [self._bins(n, x) + 2 if isinstance(x, Range) else x.slots + 1 for n, x in columns]
        return sizes or [1]

    def codes(self, features: Tensor) -> Tensor:
        """Turn a batch of features into codes, [rows, columns]."""
        found = []
        for (name, column), start in zip(
            self.table.columns.items(), self.table.starts, strict=False
        ):
            own = features[:, start : start + column.slots + 1]
            if isinstance(column, Range):
                bins = self._bins(name, column)
                place = ((own[:, 0] + 1) / 2 * bins - 1e-4).ceil().clamp(0, bins)
                found.append(place.where(own[:, 1] < 0.5, bins + 1))
            else:
                found.append(own @ torch.arange(own.shape[1]).to(own))
        whole = torch.stack(found, 1) if found else 0 * features
        return whole.long().clamp(min=0).minimum(torch.tensor(self.sizes, device=whole.device) - 1)

    def labels(self, name: str) -> list[str]:
        """Name a column's codes. A bin goes by its upper edge."""
        role = self.table.columns[name]
        if isinstance(role, Range):
            edges = np.linspace(role.low, role.high, self._bins(name, role) + 1)
            return [*written(edges, self._format(name, role)), "missing"]
        listed = next(x.categories for x in self.source.written if x.name == name)
        return [*listed, *[OTHER] * (role.slots - len(listed)), "missing"]

    def rare_codes(self) -> list[list[int]]:
        """List each column's codes for missing and for unlisted cells, which it may never have."""
        kinds = zip(self.table.columns.values(), self.sizes, strict=False)
        return [[n - 1, *[n - 2] * (isinstance(x, Categories) and x.other)] for x, n in kinds]

    def cells(self, codes: Tensor, generator: torch.Generator) -> dict[str, list[str]]:
        """Write rows as the file does, by heading. Columns that were left out are empty."""
        by_name, count = dict(zip(self.table.columns, codes.T, strict=False)), len(codes)
        found = {}
        for column in self.source.written:
            if column.name in by_name:
                texts = self._texts(column, by_name[column.name].numpy(), generator)
            else:
                texts = [*map(str, range(1, count + 1))] if column.is_id else [""] * count
            found[column.heading] = texts
        return found

    def _texts(self, column: Written, codes: np.ndarray, generator: torch.Generator) -> list[str]:
        role, blank = self.table.columns[column.name], self.source.blank
        if not isinstance(role, Range):
            are_numbers = all(map(_PLAIN_NUMBER.fullmatch, column.categories))
            unlisted = [blank if are_numbers else OTHER] * (role.slots - len(column.categories))
            names = [*column.categories, *unlisted, blank]
            return [names[code] for code in codes]
        bins, form = self._bins(column.name, role), self._format(column.name, role)
        uniform = torch.rand(len(codes), generator=generator, dtype=torch.float64).numpy()
        values = role.low + (codes - uniform).clip(0, bins) * (role.high - role.low) / bins
        scale = 10.0 ** len(form[2:]) if role.kind == "range" else 1.0
        highest = math.floor(role.high * scale + 1e-6)
        texts = written(np.minimum(np.ceil(values * scale - 1e-6), highest) / scale, form)
        return [blank if code > bins else x for code, x in zip(codes, texts, strict=True)]

    def _format(self, name: str, role: Range) -> str:
        stated = next((x.format for x in self.source.written if x.name == name), "")
        return stated or (DATES[0] if role.kind == "dates" else usual_format(role.low, role.high))

    def _bins(self, name: str, role: Range) -> int:
        span = role.high - role.low
        is_counted = self._format(name, role) == "0" and role.low % 1 == span % 1 == 0
        return int(span) if is_counted and span <= 2 * self.bins else self.bins
