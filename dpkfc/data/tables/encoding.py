"""From a table's cells to stored inputs and targets, alike in training and in prediction."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpkfc.data.examples import report, report_each
from dpkfc.data.spelling import listing, place_among, quote, word
from dpkfc.data.storage import Array, chunks
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.columns import (
    UNKNOWN,
    Buckets,
    Categories,
    Column,
    Columns,
    ColumnsAndText,
    Range,
)
from dpkfc.data.tables.problems import Problems
from dpkfc.data.tables.rows import Chunk

_MOST_FAULTS = 20  # of one column in one chunk
_LEAST_ROWS = 30  # from which a column that fits badly is worth a warning
_MOST_CLAMPED = 0.15
_FAR = -1.5, 5  # in halves of a range, from its middle. Most long tails are upper ones.


def table_of(encoder: Any) -> Columns | None:
    """Find the columns that an encoder reads, if it reads any."""
    found = getattr(encoder, "table", encoder)
    return found if isinstance(found, Columns) else None


@dataclass
class InputEncoding:
    """Encodes the chunks of one file, and keeps count of the cells that fit badly.

    Attributes:
        is_strict: an unknown category is a fault, as in training. In prediction it is scored.
        unseen: in prediction, the columns whose value is unlike any in training, by a row's place.
    """

    encoder: Any
    problems: Problems
    is_strict: bool = True
    unseen: dict[int, list[str]] = field(default_factory=dict)
    _units: dict[str, Counter[str]] = field(default_factory=dict)
    _unknown: dict[str, Counter[str]] = field(default_factory=dict)
    _inside: Counter[str] = field(default_factory=Counter)  # cells in their range or categories
    _filled: Counter[str] = field(default_factory=Counter)
    _rows: int = 0

    def __call__(self, chunk: Chunk) -> Array:
        table, parts = table_of(self.encoder), []
        if table:
            parts.append(table.encode(chunk, lambda *found: self._note(table, chunk, *found)))
            for name, column in () if self.is_strict else table.columns.items():
                self._mark(name, column, chunk[name])
            self._count(table, chunk)
        if table is not self.encoder:
            parts.append(self._texts(chunk))
        if len(parts) == 1:
            return parts[0]
        return np.hstack([parts[0].reshape(len(chunk.rows), -1).view(np.uint8), parts[1]])

    def warn(self) -> None:
        """Say which cells had no place, and which columns lay wholly outside their range."""
        source, table = self.problems.source, table_of(self.encoder)
        report_each(
            {
                name: f"{source}: {counts.total():,} cells of {name} are not among its categories "
                "or are no numbers, such as "
                f"{listing([quote(x) for x, _ in counts.most_common(3)])}. They count as unknown."
                for name, counts in self._unknown.items()
            }
        )
        doubts = {name: self._doubt(name, x) for name, x in table.columns.items()} if table else {}
        report_each({name: f"{source}: {doubt}" for name, doubt in doubts.items() if doubt})
        if self._units:
            units = [f"{name} in {' and '.join(seen)}" for name, seen in self._units.items()]
            report(
                f"{source} has {listing(units, 50)}. No unit is converted, so they must be those "
                "of the training file."
            )
        if self.unseen:
            names = listing([*dict.fromkeys(x for row in self.unseen.values() for x in row)])
            report(
                f"{source}: in {len(self.unseen):,} of {self._rows:,} rows, the model has no "
                f"place for the value of {names}. task=predict marks them in its column unseen."
            )

    def _doubt(self, name: str, column: Column) -> str | None:
        filled, inside, is_range = self._filled[name], self._inside[name], isinstance(column, Range)
        if is_range and filled and not inside:
            return (
                f"every value of {name} lies outside its range, so it tells the model next to "
                "nothing. Check its range and its unit."
            )
        if self._rows < _LEAST_ROWS or isinstance(column, Buckets):
            return None
        if not filled and not self.is_strict:
            return f"column {name} has no value in any row."
        if isinstance(column, Categories) and filled >= _LEAST_ROWS and not inside:
            return f"no cell of {name} is among its categories, {listing(column.listed)}."
        is_clamped = isinstance(column, Range) and column.other and column.reach == 1
        if is_clamped and inside < (1 - _MOST_CLAMPED) * filled:
            return (
                f"{1 - inside / filled:.0%} of the values of {name} lie outside its range, "
                "and count as its ends. Discovery can miss the tails, so state the range."
            )
        return None

    def _texts(self, chunk: Chunk) -> Array:
        words = self.encoder.words if isinstance(self.encoder, ColumnsAndText) else self.encoder
        segments = []
        for name in chunk.source.texts:
            cells = chunk[name]
            faults = {x: _nested(name, cells, x) for x in np.flatnonzero(cells.nested).tolist()}
            chunk.complain(self.problems, name, faults)
            segments.append(
                [x if x.strip() else "" for x in cells.texts.take(cells.codes).to_pylist()]
            )
        texts = [*zip(*segments, strict=True)]
        return np.concatenate([words.encode(texts[x]) for x in chunks(len(texts), words.shape)])

    def _note(self, table: Columns, chunk: Chunk, name: str, cells: Cells, places: Array) -> None:
        column: Any = table.columns[name]
        is_fault = not getattr(column, "other", False) and (
            self.is_strict or isinstance(column, Range)
        )
        faults, counts = dict[int, str](), np.bincount(cells.codes)
        for place in places.tolist():
            if cells.nested[place] or place in cells.ambiguous or is_fault:
                if cells.nested[place]:
                    faults[place] = _nested(name, cells, place)
                elif len(faults) < _MOST_FAULTS:
                    faults[place] = f"in column {name}, {column.fault(cells, cells.text(place))}"
            else:
                seen = self._unknown.setdefault(name, Counter())
                seen[cells.text(place) if len(seen) < 1000 else "..."] += int(counts[place])
        chunk.complain(self.problems, name, faults)

    def _mark(self, name: str, column: Column, cells: Cells) -> None:
        """Note the rows with a value that the model has not seen, such as a row of totals."""
        if isinstance(column, Range):
            scaled = column.scaled(column.values(cells))
            is_odd = (scaled < _FAR[0]) | (scaled > _FAR[1])
            is_odd |= column.encode(cells)[0] == UNKNOWN
            if units := {place: x.unit for place, x in cells.dressed.items() if x.unit}:
                seen = self._units.setdefault(name, Counter())
                seen.update(units[x] for x in cells.codes.tolist() if x in units)
                usual = seen.most_common(1)[0][0]
                is_odd[[place for place, unit in units.items() if unit != usual]] = True
        elif isinstance(column, Categories):
            is_odd = ~np.isin(column.encode(cells)[0], [*range(len(column.listed)), column.slots])
        else:
            return
        if column.is_filled:
            is_odd |= column.encode(cells)[0] == column.slots
        for row in np.flatnonzero(is_odd[cells.codes]).tolist():
            self.unseen.setdefault(self._rows + row, []).append(name)

    def _count(self, table: Columns, chunk: Chunk) -> None:
        self._rows += len(chunk.rows)
        for name, column in table.columns.items():
            cells = chunk[name]
            if isinstance(column, Range):
                values = column.values(cells)
                filled, inside = ~np.isnan(values), (column.low <= values) & (values <= column.high)
            elif isinstance(column, Categories) and not self._inside[name]:
                inside = np.isin(column.encode(cells)[0], range(len(column.listed)))
                filled = inside | ~cells.missing
            else:
                continue
            self._filled[name] += int(filled[cells.codes].sum())
            self._inside[name] += int(inside[cells.codes].sum())


def label_cells(chunk: Chunk, problems: Problems, may_lack: bool) -> Cells:
    """Check the cells that hold the classes."""
    (name,) = chunk.source.labels
    cells, faults = chunk[name], {}
    for place in np.flatnonzero(cells.nested | (cells.missing & (not may_lack))).tolist():
        found = cells.text(place).strip()
        hint = f". If {found} is a class, list it in dataset.classes" * bool(found)
        fault = f"column {name} has no label. Fill it in or delete the row{hint}"
        faults[place] = _nested(name, cells, place) if cells.nested[place] else fault
    chunk.complain(problems, name, faults)
    return cells


def label_values(chunk: Chunk, problems: Problems) -> Array:
    """Read the targets of a regression, in their own units."""
    (name,), column = chunk.source.labels, Range(0, 1)
    values = column.values(cells := chunk[name])
    faults = {
        place: f"column {name} has no label. Fill it in or delete the row"
        if cells.missing[place]
        else f"in column {name}, {column.fault(cells, cells.text(place))}"
        for place in np.flatnonzero(np.isnan(values))[:_MOST_FAULTS]
    }
    chunk.complain(problems, name, faults)
    return values[cells.codes, None]


def label_rows(chunk: Chunk, problems: Problems, classes: Sequence[str]) -> Array:
    """Read several labels a row: from a column of yes or no for each, or from one list of them."""
    if len(names := chunk.source.labels) == 1:
        cells, known = chunk[names[0]], {name: place for place, name in enumerate(classes)}
        rows = np.zeros((len(cells), len(classes) + 1), np.float32)  # the last takes all others
        for place, text in enumerate(cells.texts.to_pylist()):
            rows[place, [place_among(word(x), known) for x in re.split("[,;|]", text)]] = 1
        nested = {x: _nested(names[0], cells, x) for x in np.flatnonzero(cells.nested).tolist()}
        chunk.complain(problems, names[0], nested)
        return rows[cells.codes, :-1]
    columns = []
    for name in names:
        slots, _ = Categories(("false", "true")).encode(cells := chunk[name])
        faults = {
            place: f"in column {name}, {quote(cells.text(place))} is neither 0 nor 1. Mend it"
            for place in np.flatnonzero((slots != 0) & (slots != 1))[:_MOST_FAULTS]
        }
        chunk.complain(problems, name, faults)
        columns.append(slots[cells.codes])
    return np.stack(columns, 1).astype(np.float32)


def _nested(name: str, cells: Cells, place: int) -> str:
    return f"in column {name}, the cell holds {cells.text(place)[1:]} data, not a word or a number"
