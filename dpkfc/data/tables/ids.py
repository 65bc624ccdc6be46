"""The ids of users and of sites, as hashes that no spelling changes."""

import re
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


_ID = r"id|ids|nbr|no|nr|num|number|key|index|uuid"
_PEOPLE = r"patient|pat|pt|subject|subj|usubj|person|user|customer|client|participant|member"
_PEOPLE += r"|respondent|student|employee|account|household|record|nhs|speaker|author"
_NAMES_PEOPLE = re.compile(
    rf"(?:{_PEOPLE})(?:s?_?(?:{_ID}|code|name))?|(?:full_?)?name|mrn|ssn|e_?mail|phone|[epu]?id"
)
NAMES_IDS = re.compile(rf"(?:^|_)(?:{_ID}|mrn)$|^id_")
_ID_LIKE = r"^\s*\S*(?:\d\S*[A-Za-z-]|[A-Za-z-]\S*\d|@)\S*\s*$"  # P0042, 12-3456, a@b.org
_LEAST_PEOPLE, _MANY = 10, 100
_FEW_ROWS = 20  # of one id, or else a five-hundredth of all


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


def names_people(name: str) -> bool:
    """Whether a column's name says that it tells people apart."""
    return bool(_NAMES_PEOPLE.fullmatch(name))


def looks_like_ids(name: str, columns: Sequence[Cells]) -> bool:
    """Whether a column, in all its parts, holds ids that repeat. This reads it without noise."""
    head = columns[0]
    numbers, is_filled = head.numbers[~head.missing], ~head.missing
    if (numbers % 1 > 0).any() or np.isfinite(head.days).any() or not is_filled.any():
        return False
    keys = np.concatenate([x.meanings[x.codes] for x in columns])
    counts = np.unique(keys[keys != 0], return_counts=True)[1]
    if len(counts) < _LEAST_PEOPLE or counts.max() == 1:
        return False
    if names_people(name):
        return True
    # A category or a code has a few values that hold most rows, and an id has none.
    rare = counts[counts <= max(_FEW_ROWS, len(keys) / 500)]
    if len(counts) < _MANY or rare.sum() < 0.75 * counts.sum():
        return False
    if np.isfinite(numbers).all():  # numbered one by one, or from a long start
        low, high = numbers.min(), numbers.max()
        is_numbered = len(numbers) > max(5 * _MANY, 0.95 * (high - low)) or high - low < low / 100
        return bool(NAMES_IDS.search(name) or is_numbered)
    is_id_like = np.asarray(compute.match_substring_regex(head.texts, _ID_LIKE))[is_filled]
    return bool(NAMES_IDS.search(name) or is_id_like.mean() > 0.9)


def are_ids(name: str, found: int, covered: float, is_varied: bool) -> bool:
    """Whether a column's common values may be people with many rows. This reads only noisy counts.

    Args:
        found: how many values stand out.
        covered: their share of the rows.
        is_varied: whether the column clearly has many others.
    """
    if names_people(name):  # unless it is a flag, such as student
        return found >= _LEAST_PEOPLE or covered < 0.9
    return covered < (0.5 if NAMES_IDS.search(name) else 0.3 if is_varied else 0)


def repeated_ids(what: str, name: str, *remedies: str) -> str:
    """Word the objection to ids that repeat while a row is the unit."""
    return (
        f"{what} looks like ids, and some occur in several rows. A guarantee for one row does not "
        f"protect a person who has many. If it names people, add dataset.user={name}. If one row "
        f"is the unit all the same, add dataset.unit=row.{''.join(f' {x}' for x in remedies)}"
    )
