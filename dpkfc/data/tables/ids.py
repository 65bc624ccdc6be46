"""The ids of users and of sites, as hashes that no spelling changes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

from dpkfc.data.examples import report
from dpkfc.data.holdout import Keys
from dpkfc.data.source import Source
from dpkfc.data.tables.cells import Cells, as_text, hashes
from dpkfc.data.tables.problems import Problems
from dpkfc.data.tables.rows import Chunk
from dpkfc.privacy.users import plain_id

_ROUNDED = r"^\s*\d(?:[.,]\d{1,5})?[eE]\+\d\d\s*$"  # as a spreadsheet saves a long number


class Ids:
    """Collects a column of ids. Those that differ in case, spaces or leading zeros are one."""

    def __init__(self, column: str, problems: Problems) -> None:
        self._column, self._problems = column, problems
        self._parts: list[Keys] = []  # each [3, rows]: the id, its spelling, and the row's number

    def add(self, chunk: Chunk) -> None:
        """Read the ids of some rows."""
        cells, where = chunk[self._column], f"column {self._column}"
        is_rounded = np.asarray(compute.match_substring_regex(cells.texts, _ROUNDED))
        faults = dict.fromkeys(
            np.flatnonzero(is_rounded).tolist(),
            f"in {where}, a spreadsheet has rounded the id, which merges people. Save it as text",
        ) | dict.fromkeys(
            np.flatnonzero(cells.missing | cells.nested).tolist(),
            f"{where} has no id. Fill it in or delete the row",
        )
        chunk.complain(self._problems, self._column, faults)
        keys = hashes([*map(plain_id, cells.words)])
        spellings = hashes(cells.texts.to_pylist())
        rows = chunk.rows.astype(np.uint64)
        self._parts.append(np.stack([keys[cells.codes], spellings[cells.codes], rows]))

    def keys(self) -> Keys:
        """Return the hash of each row's id, and warn if one is spelled in several ways."""
        self._problems.check()
        keys, spellings, rows = np.concatenate(self._parts, 1)
        order = keys.argsort(kind="stable")
        is_respelled = (np.diff(keys[order]) == 0) & (np.diff(spellings[order]) != 0)
        if is_respelled.any():
            first, second = rows[order[is_respelled.argmax() :][:2]]
            report(
                f"{self._problems.source}: ids in {self._column} that differ only in case, spaces "
                f"or leading zeros count as one, as in rows {first} and {second}. If those are "
                "not the same, number them anew."
            )
        return keys


def keys_of_ids(ids: Sequence[object], name: str, source: object) -> Keys:
    """Read ids that come from anything but a table."""
    texts = pa.array([as_text(x, Source()) for x in ids], pa.large_string())
    column = Ids(name, Problems(source))
    column.add(Chunk(np.arange(1, len(ids) + 1), {name: Cells(texts, Source())}, Source()))
    return column.keys()
