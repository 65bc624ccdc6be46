"""Features from the columns of a table, by their roles and nothing else.

A cell is stored as (slot, value): the one feature that it sets. The last slot of each column
stands for a missing cell.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.holdout import Keys, combined
from dpkfc.data.spelling import bucket, date_of, listing, place_among, quote
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells, hashes
from dpkfc.data.tables.codes import code_keys
from dpkfc.data.tables.rows import Chunk
from dpkfc.data.texts.words import BagOfWords
from dpkfc.errors import UsageError
from dpkfc.precondition.probes import Probes, draw_rows

UNKNOWN = -1  # the slot of a cell that its column's role cannot take
_SERIALS, _SERIAL_OF_1970 = (7000, 80_000), 25_569  # a spreadsheet's days, from 1919 to 2119
PARTS = 16  # between the quantiles of a range
_TRUTHS = hashes(["false", "true"])


@dataclass(frozen=True)
class Range:
    """A number or a date, clamped and scaled to [-1, 1].

    With `other`, any other cell is missing. So are the numbers in `blanks`, such as -999.
    `quantiles` cut the range into parts with about as many rows each. With a `reach` above 1, the
    range is only a scale, and values are clamped so far from its middle.
    """

    low: float
    high: float
    other: bool = False
    kind: Literal["range", "dates"] = "range"
    blanks: tuple[float, ...] = field(default=(), repr=False)
    quantiles: tuple[float, ...] = field(default=(), repr=False)
    reach: float = field(default=1.0, repr=False)
    is_filled: bool = field(default=False, repr=False)  # hardly any cell was missing in training
    slots: ClassVar[int] = 1

    @property
    def ends(self) -> list[str]:
        """The two ends, in words."""
        return [date_of(x) if self.kind == "dates" else f"{x:g}" for x in (self.low, self.high)]

    def knots(self) -> Array:
        """Cut [-1, 1] into parts that hold about as many rows each, and have some width."""
        known = np.sort([-1, *self.scaled(np.array(self.quantiles)).clip(-1, 1), 1])
        even = np.linspace(-1, 1, PARTS + 1)
        return 0.999 * np.interp(even, np.linspace(-1, 1, len(known)), known) + 0.001 * even

    def values(self, cells: Cells) -> Array:
        """Read each distinct text in the column's own units, or as NaN."""
        values = cells.quantities
        if self.kind == "dates":
            is_serial = (_SERIALS[0] < cells.numbers) & (cells.numbers < _SERIALS[1])
            days = cells.dates(near=(self.low + self.high) / 2)
            values = np.where(is_serial, cells.numbers // 1 - _SERIAL_OF_1970, days)
        is_truth = cells.meanings == _TRUTHS[:, None]
        return np.select([self._is_blank(cells), *is_truth], [np.nan, 0, 1], values)

    def _is_blank(self, cells: Cells) -> Array:
        return cells.missing | np.isin(cells.quantities, self.blanks)

    def scaled(self, values: Array) -> Array:
        """Map the range to [-1, 1], without clamping."""
        return 2 * (values - self.low) / (self.high - self.low) - 1

    def unscaled(self, scaled: Array) -> Array:
        """Map [-1, 1] to the range."""
        return self.low + (scaled + 1) * (self.high - self.low) / 2

    def encode(self, cells: Cells) -> tuple[Array, Array]:
        """Give each distinct text its slot and its value."""
        scaled = self.scaled(self.values(cells)).clip(-self.reach, self.reach)
        slots = np.where(np.isnan(scaled), np.where(self._is_blank(cells), 1, UNKNOWN), 0)
        return slots, np.nan_to_num(scaled, nan=1)

    def fault(self, cells: Cells, text: str) -> str:
        """Say why a text has no slot."""
        try:
            (cells.day if self.kind == "dates" else cells.number)(text)
        except UsageError as error:
            return str(error)
        return f"{quote(text)} cannot be read"

    def names(self, column: str) -> list[str]:
        """Name the slots, apart from the one for missing cells."""
        return [column]


@dataclass(frozen=True)
class Categories:
    """One-hot. With `other`, one further slot takes every value that is not listed."""

    listed: tuple[str, ...]
    other: bool = False
    kind: Literal["categories"] = "categories"
    is_filled: bool = field(default=False, repr=False)

    @property
    def slots(self) -> int:
        """The features of the column, apart from the one for missing cells."""
        return len(self.listed) + self.other

    def encode(self, cells: Cells) -> tuple[Array, Array]:
        """Give each distinct text its slot and its value."""
        known = {name: slot for slot, name in enumerate(self.listed)}
        slots = np.array([place_among(name, known) for name in cells.words], int)
        plainest_last = sorted(known, key=len, reverse=True)  # 7.00 is 7 rather than 007
        by_value = {x: known[n] for n in plainest_last if (x := _plain_number(n)) is not None}
        if self.other:  # as discovery counts them, by value: with decimal commas, 1.000 is not 1
            for value, slot in by_value.items():
                slots[(slots == slot) & (np.abs(cells.numbers - value) > 0)] = -1
        values = cells.exact_quantities
        for place in np.flatnonzero((slots < 0) & np.isin(values, [*by_value])):
            slots[place] = by_value[values[place]]  # 1.50 is 1.5, and so is 1.5 mg
        rest = len(self.listed) if self.other else UNKNOWN
        # A listed word is never missing: NA is also a region.
        slots = np.where(slots >= 0, slots, np.where(cells.missing, self.slots, rest))
        return slots, np.ones(len(cells))

    def fault(self, cells: Cells, text: str) -> str:
        """Say why a text has no slot."""
        return (
            f"{quote(text)} is none of {listing(self.listed)}. Add it to dataset.categories or "
            "dataset.missing, or list the column in dataset.other"
        )

    def names(self, column: str) -> list[str]:
        """Name the slots, apart from the one for missing cells."""
        return [f"{column} = {x}" for x in self.listed] + [f"{column}: other"] * self.other


@dataclass(frozen=True)
class Buckets:
    """One-hot of the value's hash."""

    slots: int
    kind: Literal["buckets"] = "buckets"

    def encode(self, cells: Cells) -> tuple[Array, Array]:
        """Give each distinct text its slot and its value."""
        slots = np.array([bucket(name, self.slots) for name in cells.words], int)
        return np.where(cells.missing, self.slots, slots), np.ones(len(cells))

    def names(self, column: str) -> list[str]:
        """Name the slots, apart from the one for missing cells."""
        return [f"{column}: bucket {slot}" for slot in range(self.slots)]


Column = Range | Categories | Buckets
# Told of a column, its cells, and the places of the distinct texts that have no slot.
OnUnknown = Callable[[str, Cells, Array], None]


def content_of(name: str, column: Column | None, cells: Cells) -> Keys:
    """Hash what decides each distinct text's features. None is a column yet to be discovered."""
    if column is None or isinstance(column, Range):
        keys = cells.meanings if column else code_keys(name, cells)
        return keys + (cells.has_short_year & ~np.isnan(cells.days))  # its century may be another
    slots = column.encode(cells)[0]
    keys = combined(hashes(cells.words), slots.astype(np.uint64))
    return np.where(slots == column.slots, np.uint64(0), keys)


@dataclass(frozen=True)
class Columns:
    """Encodes rows, decodes batches, and is a source of probes."""

    columns: Mapping[str, Column]
    dtype: ClassVar[type] = np.float32  # exact for every slot below the limit on features
    tokens: ClassVar[None] = None

    @property
    def probes(self) -> "Columns":
        """Itself, as a source of probes."""
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one stored row."""
        return len(self.columns), 2

    @property
    def width(self) -> int:
        """The number of features. Without columns there is one, which is always 0."""
        return self.starts[-1] or 1

    @functools.cached_property
    def starts(self) -> list[int]:
        """Where each column's features begin, and where the last ones end."""
        return [0, *itertools.accumulate(column.slots + 1 for column in self.columns.values())]

    def names(self) -> list[str]:
        """Name each feature."""
        return [x for n, kind in self.columns.items() for x in (*kind.names(n), f"{n}: missing")]

    def encode(self, chunk: Chunk, on_unknown: OnUnknown) -> Array:
        """Store some rows.

        An unknown category sets no feature, and an unknown number is missing.
        """
        stored = np.empty((len(chunk.rows), *self.shape), np.float32)
        for place, (name, column) in enumerate(self.columns.items()):
            slots, values = column.encode(cells := chunk[name])
            if (unknown := (slots == UNKNOWN) | cells.nested).any():
                on_unknown(name, cells, np.flatnonzero(unknown))
                slots[unknown], values[unknown] = column.slots, isinstance(column, Range)
            stored[:, place, 0] = (self.starts[place] + slots)[cells.codes]
            stored[:, place, 1] = values[cells.codes]
        return stored

    def decode(self, stored: Tensor) -> Tensor:
        """Spread stored rows over all features."""
        slots, values = stored.unbind(2)
        return stored.new_zeros(len(stored), self.width).scatter_(1, slots.long(), values)

    def long_rows(self, count: int) -> Tensor:
        """Make rows longer than most real ones, with extreme numbers and missing cells."""
        generator, starts = torch.Generator().manual_seed(0), torch.tensor(self.starts)
        choice, gap, sign = torch.rand(3, count, len(self.columns), generator=generator)
        slots = (starts[:-1] + (choice * (starts.diff() - 1)).long()).where(
            gap > 0.2, starts[1:] - 1
        )
        return self.decode(torch.stack([slots, (sign - 0.5).sign().where(self._is_numeric, 1)], 2))

    @property
    def _is_numeric(self) -> Tensor:
        return torch.tensor([isinstance(x, Range) for x in self.columns.values()], dtype=torch.bool)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Draw rows that are uniform over each range and each set of categories."""
        starts = torch.tensor(self.starts)
        choices = starts.diff() - 1
        numeric = self._is_numeric
        for rows in draw_rows(count, count, generator):
            uniform = torch.rand(len(rows), len(numeric), generator=generator)
            slots = starts[:-1] + (uniform * choices).long()
            yield self.decode(torch.stack([slots, (2 * uniform - 1).where(numeric, 1)], 2)), None


@dataclass(frozen=True)
class ColumnsAndText:
    """A table's columns, followed by a bag of words. A row is stored as the bytes of both."""

    table: Columns
    words: BagOfWords
    dtype: ClassVar[type] = np.uint8
    tokens: ClassVar[None] = None

    @property
    def probes(self) -> "ColumnsAndText":
        """Itself, as a source of probes."""
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one stored row."""
        return (8 * len(self.table.columns) + self.words.shape[0],)

    def decode(self, stored: Tensor) -> Tensor:
        """Spread stored rows over all features."""
        count = len(self.table.columns)
        cells = stored[:, : 8 * count].reshape(-1, count, 8).clone().view(torch.float32)
        return torch.cat([self.table.decode(cells), self.words.decode(stored[:, 8 * count :])], 1)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Join the probes of both."""
        parts = zip(
            self.table.draw(count, generator), self.words.draw(count, generator), strict=True
        )
        for (cells, _), (words, _) in parts:
            yield torch.cat([torch.as_tensor(cells), torch.as_tensor(words)], 1), None


def _plain_number(name: str) -> float | None:
    if name in ("false", "true"):
        return float(name == "true")
    try:
        return float(name) if name[-1:].isdigit() and "_" not in name else None
    except ValueError:
        return None
