"""The cells of one column, read each by itself but in bulk.

Each distinct text is read once. Arrow takes the common forms, and `spelling` takes all others.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from dpkfc.data.holdout import Keys, combined, key_of
from dpkfc.data.source import Source
from dpkfc.data.spelling import DATE, AmbiguousError, day, number, word
from dpkfc.data.storage import Array
from dpkfc.errors import UsageError

NESTED = "\0"  # begins a cell that held a list or an object, and is followed by its type
_SIMPLE_WORD = r"^(?:[A-Za-z][\w@.-]*[\w@-]|[\w@-]*)$"  # `word` would only lower its case
_NUMBER_LIKE = r"^[^A-DF-Za-df-z]*[^A-Za-z\s][^A-DF-Za-df-z]*$"


class Cells:
    """A column of some rows. Every array but `codes` has one entry for each distinct text.

    Attributes:
        codes: each row's place among the distinct texts.
        ambiguous: why a text can be read in two ways, by its place.
    """

    def __init__(self, texts: pa.Array, source: Source, has_semicolons: bool = False) -> None:
        encoded = texts.dictionary_encode()
        self.codes: Array = encoded.indices.to_numpy()
        self.texts, self._source, self.ambiguous = encoded.dictionary, source, dict[int, str]()
        # Semicolons come from countries that write a thousand as 1.000.
        self._suspect_points = has_semicolons

    def __len__(self) -> int:
        return len(self.texts)

    def text(self, place: int) -> str:
        """Return one distinct text as the file has it."""
        return self.texts[int(place)].as_py()

    @cached_property
    def words(self) -> list[str]:
        """Each text as a label or a category."""
        return self._words(np.arange(len(self)))

    @cached_property
    def numbers(self) -> Array:
        """Each text as a number, or NaN."""
        values, plain = np.full(len(self), np.nan), self.texts.filter(self._is_plain)
        values[self._is_plain] = compute.replace_substring(plain, ",", ".").cast(pa.float64())
        return self._read(values, _NUMBER_LIKE, self.number)

    @cached_property
    def days(self) -> Array:
        """Each text as days since 1970, or NaN."""
        return self._read(np.full(len(self), np.nan), f"(?i){DATE}", self.day)

    @cached_property
    def missing(self) -> Array:
        """Whether each text counts as an empty cell."""
        blanks = ["", *self._source.missing]
        codes = Cells(pa.array(blanks), self._source).numbers  # such as -999
        found = self._is_plain & np.isin(self.numbers, codes)
        lookup = frozenset(blanks)
        found[self._others] = [name in lookup for name in self._words(self._others)]
        return found

    @cached_property
    def nested(self) -> Array:
        """Whether each text stands for a list or an object."""
        return np.asarray(compute.starts_with(self.texts, NESTED))

    @cached_property
    def meanings(self) -> Keys:
        """A hash of each text's number, date or word, whatever its spelling. 0 is missing."""
        is_date = ~np.isnan(self.days)
        values = np.where(is_date, self.days, self.numbers) + 0.0  # which makes -0 into 0
        keys = combined(values.view(np.uint64), is_date.astype(np.uint64) + np.uint64(1))
        rest = np.flatnonzero(np.isnan(values))
        keys[rest] = hashes(self._words(rest))
        return np.where(self.missing, np.uint64(0), keys)

    def number(self, text: str) -> float:
        """Read one text as a number, or raise the reason why it is none."""
        return number(text, self._source.decimal, suspect_points=self._suspect_points)

    def day(self, text: str) -> float:
        """Read one text as a date, or raise the reason why it is none."""
        return day(text, self._source.day_first)

    @cached_property
    def _is_plain(self) -> Array:
        """Numbers without grouping, whose decimal mark is not in doubt."""
        marks = {"point": ".", "comma": ",", None: ".,"}[self._source.decimal]
        is_plain = _matches(self.texts, rf"^-?\d{{1,30}}(?:[{marks}]\d+)?(?:[eE][+-]?\d\d?)?$")
        if self._source.decimal is None:
            doubtful = ".," if self._suspect_points else ","
            is_plain &= ~_matches(self.texts, rf"^-?[1-9]\d?\d?[{doubtful}]\d{{3}}(?:$|[eE])")
        return is_plain

    @cached_property
    def _others(self) -> Array:
        return np.flatnonzero(~self._is_plain)

    def _words(self, places: Array) -> list[str]:
        texts = self.texts.take(places)
        found = compute.ascii_lower(texts).to_pylist()
        for place in np.flatnonzero(~_matches(texts, _SIMPLE_WORD)).tolist():
            found[place] = word(found[place])
        return found

    def _read(self, values: Array, form: str, read: Callable[[str], float]) -> Array:
        places = self._others[_matches(self.texts.take(self._others), form)]
        for place, text in zip(places.tolist(), self.texts.take(places).to_pylist(), strict=True):
            try:
                values[place] = read(text)
            except AmbiguousError as error:
                self.ambiguous[place] = str(error)
            except UsageError:
                continue
        return values


def hashes(texts: list[str]) -> Keys:
    """Hash each text."""
    return np.fromiter((key_of(text.encode()) for text in texts), np.uint64, len(texts))


def as_text(cell: Any, source: Source) -> str:
    """Write a value from a typed file so that it reads back as itself."""
    if isinstance(cell, list | tuple | dict | bytes | np.ndarray):
        return NESTED + type(cell).__name__
    if isinstance(cell, float) and source.decimal == "comma":
        return repr(cell).replace(".", ",")
    text = "" if cell is None or cell != cell else str(cell)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def texts_of(values: pa.Array, source: Source) -> pa.Array:
    """Apply `as_text` to a column."""
    kind = values.type
    if pa.types.is_floating(kind):
        values = compute.if_else(compute.is_nan(values), None, values.cast(pa.float64()))
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        mark = "," if source.decimal == "comma" else "."
        return compute.replace_substring(values.cast(pa.string()), ".", mark).fill_null("")
    if pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string()):
        return values.cast(pa.large_string()).fill_null("")
    return pa.array([as_text(cell, source) for cell in values.to_pylist()], pa.large_string())


def _matches(texts: pa.Array, pattern: str) -> Array:
    return np.array(compute.match_substring_regex(texts, pattern), bool)
