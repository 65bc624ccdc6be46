"""Write a generator's values as the real file writes its cells."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dpkfc.data import Data
from dpkfc.data.source import OTHER, Source, Written
from dpkfc.data.spelling import word
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.columns import Columns, Range
from dpkfc.data.tables.encoding import table_of
from dpkfc.data.tables.formats import DATES, has_decimal_comma, usual_format, written
from dpkfc.data.tables.rows import Chunk
from dpkfc.errors import UsageError
from dpkfc.escape import spreadsheet

_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_HARMLESS = re.compile(r"-?\d[\d.,]*%?|[-+/]+")


@functools.lru_cache(maxsize=2**16)
def in_file(text: str) -> str:
    """Spell a cell so that no spreadsheet runs it. A negative number and a bare sign stay."""
    return text if _HARMLESS.fullmatch(text) else spreadsheet(text)


@dataclass(frozen=True)
class Writer:
    """Writes values [rows, columns]: a number, a day, a category's slot, or NaN for none."""

    table: Columns
    source: Source

    @classmethod
    def of(cls, data: Data, model: str) -> "Writer":
        """Make the writer of a table that was read for synthesis."""
        if data.objective != "density":
            raise UsageError(f"model={model} needs dataset=csv and dataset.objective=density")
        # Until its roles are discovered, a table has one feature and no column.
        return cls(table_of(data.encoder) or Columns({}), data.source)

    @property
    def reading(self) -> Source:
        """The options with which its cells read back as they are meant."""
        formats, blank = [x.format for x in self.source.written], self.source.blank
        blanks = {blank, *(x.blank or "" for x in self.source.written)}
        return Source(
            labels=(),
            missing=(*self.source.missing, *map(word, blanks), *map(word, map(in_file, blanks))),
            decimal="comma" if any(map(has_decimal_comma, formats)) else "point",
            day_first=any(x.startswith("%d") for x in formats),
        )

    def format(self, name: str) -> str:
        """Give the format of a column with a range."""
        role = self.table.columns[name]
        assert isinstance(role, Range)
        stated = next((x.format for x in self.source.written if x.name == name), "")
        return stated or (DATES[0] if role.kind == "dates" else usual_format(role.low, role.high))

    def cells(self, values: Array) -> dict[str, list[str]]:
        """Write rows by each column's name. Ids count up, and columns without a role are empty."""
        by_name, count = dict(zip(self.table.columns, values.T, strict=False)), len(values)
        found = {}
        for column in self.source.written:
            if column.name in by_name:
                found[column.name] = self._texts(column, by_name[column.name])
            else:
                found[column.name] = (
                    [*map(str, range(1, count + 1))] if column.is_id else [""] * count
                )
        return found

    def chunk(self, cells: Mapping[str, Sequence[str]]) -> Chunk:
        """Read written cells back."""
        source = self.reading
        columns = {name: Cells(pa.array(x, pa.string()), source) for name, x in cells.items()}
        return Chunk(1 + np.arange(len(next(iter(cells.values())))), columns, source)

    def _texts(self, column: Written, values: Array) -> list[str]:
        role = self.table.columns[column.name]
        blank = self.source.blank if column.blank is None else column.blank
        distinct, places = np.unique(values, return_inverse=True)  # NaN comes last
        known = distinct[~np.isnan(distinct)]
        if isinstance(role, Range):
            texts = written(known, self.format(column.name))
        else:
            are_numbers = all(map(_PLAIN_NUMBER.fullmatch, column.categories))
            names = [*column.categories, blank if are_numbers else OTHER]
            texts = [names[slot] for slot in known.astype(int)]
        return [*np.array([*texts, blank], object)[places]]
