"""The marks by which the ledger knows a table."""

from collections import defaultdict

import numpy as np

from dpkfc.data.holdout import Keys
from dpkfc.data.marks import ColumnMarks, headings_group, number_keys, rows_group
from dpkfc.data.tables.rows import ROW_NUMBERS, Chunk
from dpkfc.privacy.ledger.marks import Group


class TableMarks:
    """Collects the marks of a file's rows and columns, whatever roles those have."""

    def __init__(self) -> None:
        self._rows: list[Keys] = []
        self._columns = defaultdict[str, ColumnMarks](ColumnMarks)

    def add(self, chunk: Chunk) -> None:
        """Read some rows."""
        rows = np.zeros(len(chunk.rows), np.uint64)  # a sum, so the columns' order does not count
        for name in chunk.columns.keys() - {ROW_NUMBERS}:
            cells = chunk[name]
            rows += cells.meanings[cells.codes]
            numbers, is_long = number_keys(cells.numbers)
            is_number = ~np.isnan(cells.numbers) & ~cells.missing
            keys = np.where(is_number, numbers, cells.meanings)
            is_word = ~(is_number | cells.missing) & np.isnan(cells.days)
            self._columns[name].add(keys[cells.codes], keys[is_word | (is_number & is_long)])
        self._rows.append(rows)

    def groups(self) -> list[Group]:
        """List all marks."""
        columns = [x for _, column in sorted(self._columns.items()) for x in column.groups()]
        return [rows_group(self._rows), headings_group(self._columns), *columns]
