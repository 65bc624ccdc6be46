"""The marks by which the ledger knows a table."""

from collections import defaultdict

import numpy as np

from dpkfc.data.holdout import Keys
from dpkfc.data.marks import ColumnMarks, headings_group, number_keys, rows_group, words_group
from dpkfc.data.tables.rows import ROW_NUMBERS, Chunk
from dpkfc.privacy.ledger.marks import Group

_WIDTHS = range(5, 65)  # of a table whose rows are marked without each column too
_MOST_CELLS, _MOST_WORDS = 2**20, 10_000


class TableMarks:
    """Collects the marks of a file's rows and columns, whatever roles those have."""

    def __init__(self) -> None:
        self._rows: list[Keys] = []
        self._columns = defaultdict[str, ColumnMarks](ColumnMarks)
        self._without = defaultdict[str, list[Keys]](list)
        self._words: set[int] = set()

    def add(self, chunk: Chunk) -> None:
        """Read some rows."""
        columns = {name: x for name, x in chunk.columns.items() if name != ROW_NUMBERS}
        rows = np.zeros(len(chunk.rows), np.uint64)  # a sum, so the columns' order does not count
        for name, cells in columns.items():
            rows += cells.meanings[cells.codes]
            numbers, is_long = number_keys(cells.numbers)
            is_number = ~np.isnan(cells.numbers) & ~cells.missing
            keys = np.where(is_number, numbers, cells.meanings)
            is_word = ~(is_number | cells.missing) & np.isnan(cells.days)
            self._columns[name].add(keys[cells.codes], keys[is_word | (is_number & is_long)])
            if len(cells) < len(rows) / 5 and len(self._words) < _MOST_WORDS:
                self._words.update(keys[is_word].tolist())
        if len(columns) in _WIDTHS and sum(map(len, self._rows)) * len(columns) < _MOST_CELLS:
            for name, cells in columns.items():
                rest = np.unique(rows - cells.meanings[cells.codes])
                if len(rest) > 0.9 * len(rows):  # or other people have such rows too
                    self._without[name].append(rest)
        self._rows.append(rows)

    def groups(self) -> list[Group]:
        """List all marks."""
        whole = [rows_group(self._rows), headings_group(self._columns), words_group(self._words)]
        columns = [x for _, column in sorted(self._columns.items()) for x in column.groups()]
        return [*whole, *map(rows_group, self._without.values()), *columns]
