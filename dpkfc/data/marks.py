"""Hashes of a file that outlast everyday edits, by which the ledger finds its account.

| Mark | It outlasts |
|---|---|
| rows | sorting, filtering, renaming, another format |
| rows without one column | the same, and adding, dropping or changing any one column |
| the words of all categories | all but recoding |
| headings | all but renaming |
| a column's distinctive values | all but rounding that column |
| the sum of a column's hashes | sorting, renaming, any change to other columns |
| the pattern of a column's first cells | scaling, recoding, renaming, any change to others |
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dpkfc.data.holdout import Keys, combined, key_of
from dpkfc.data.storage import Array
from dpkfc.privacy.ledger.marks import MOST_HASHES, Group

_SOME, _MOST = 0.1, 0.5  # the shares of a group at which files match
_NUMBERED = re.compile(r"(?:x|unnamed_|column_)\d+|dpkfc_label")  # headings that say nothing
_PATTERN, _LEAST_PATTERN = 256, 50  # rows
_LEAST_VALUES, _LEAST_WORDS = 5, 12
_MOST_COLUMNS = 64  # of an array


def rows_group(parts: Iterable[Keys]) -> Group:
    """Join the hashes of rows, or of users' ids."""
    return Group(np.concatenate([np.zeros(0, np.uint64), *parts]), _SOME)


def headings_group(names: Iterable[str]) -> Group:
    """Hash the names of a table's columns."""
    telling = [key_of(("heading", name)) for name in names if not _NUMBERED.fullmatch(name)]
    return Group(np.array(telling, np.uint64), _MOST)


def words_group(words: Iterable[int]) -> Group:
    """Join the hashes of a table's categories, if they are too many to be another's by chance."""
    hashes = combined(np.fromiter(words, np.uint64), key_of("category"))
    return Group(hashes if len(hashes) >= _LEAST_WORDS else hashes[:0], _MOST)


def number_keys(numbers: Array) -> tuple[Keys, Array]:
    """Hash numbers alike in single and double precision, and mark those that are distinctive.

    Ages, counts and other short numbers are the same in any two files.
    """
    with np.errstate(all="ignore"):
        is_whole = numbers == numbers.round()
        values = np.where(is_whole, numbers, numbers.astype(np.float32)).astype(float) + 0.0
        digits = values / 10 ** np.floor(np.log10(abs(values)) - 3)  # four before the point
        is_long = abs(digits - digits.round()) > 0.005
    whole = np.unique(numbers[is_whole])
    if len(whole) and len(whole) > np.ptp(whole) / 2:  # they count rows, as in any other file
        is_long &= ~is_whole
    return combined(values.view(np.uint64), 1), is_long


@dataclass
class ColumnMarks:
    """Collects the marks of one column, some rows at a time."""

    _values: list[Keys] = field(default_factory=list)
    _first: Keys = field(default_factory=lambda: np.zeros(0, np.uint64))
    _sum: int = 0
    _rows: int = 0

    def add(self, cells: Keys, distinctive: Keys) -> None:
        """Take the hash of each row's cell, and those of the distinctive values among them."""
        self._first = np.concatenate([self._first, cells[: _PATTERN - len(self._first)]])
        self._sum, self._rows = self._sum + int(cells.sum()), self._rows + len(cells)
        if len(distinctive) > len(cells) / 5:  # or they are categories, which many files have
            self._values.append(distinctive)
        if sum(map(len, self._values)) > MOST_HASHES / 2:
            self._values = [np.unique(np.concatenate(self._values))[: MOST_HASHES // 4]]

    def groups(self) -> list[Group]:
        """List the marks that could not be another file's by chance."""
        values = np.concatenate([np.zeros(0, np.uint64), *self._values])
        groups = [Group(values, _MOST)] if len(values) >= _LEAST_VALUES else []
        _, starts, codes = np.unique(self._first, return_index=True, return_inverse=True)
        pattern, whole = starts[codes], []  # the row in which each cell's value first occurs
        if len(starts) >= _LEAST_VALUES:
            whole.append(key_of(("sum", self._sum % 2**64, self._rows)))
        steps = np.diff(pattern)  # few distinct ones show a sorted or a cyclic column
        if len(pattern) >= _LEAST_PATTERN and 10 < (steps == 0).sum() < len(steps) - 20:
            whole.append(key_of(("pattern", pattern.tolist())))
        return groups + [Group(np.array([key], np.uint64), 0) for key in whole]


def array_groups(inputs: Array, labels: Array) -> list[Group]:
    """Mark the labels of an array, and its columns if it is a table of numbers."""
    is_table = inputs.ndim == 2 and inputs.dtype == np.float32
    columns = [*inputs.T[:_MOST_COLUMNS]] if is_table else []
    groups = []
    for numbers in [*columns, *labels.reshape(len(labels), -1).T[:1]]:
        keys, is_long = number_keys(np.asarray(numbers, float))
        (column := ColumnMarks()).add(keys, np.unique(keys[is_long]))
        groups += column.groups()
    return groups
