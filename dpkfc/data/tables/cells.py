"""The cells of one column, read each by itself but in bulk.

Each distinct text is read once. Arrow takes the common forms, and `spelling` and `quantities`
take all others. `meanings` goes by plain numbers and dates alone, since it decides a row's split.
"""

import datetime
import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import compute

from dpkfc.data.holdout import Keys, combined, key_of
from dpkfc.data.quantities import MONTH_LIKE, QUANTITY_LIKE, SHORT_YEAR, Quantity, month, quantity
from dpkfc.data.source import Source
from dpkfc.data.spelling import DATE, EPOCH, AmbiguousError, day, number, word
from dpkfc.data.storage import Array
from dpkfc.errors import UsageError

_Value = TypeVar("_Value")
_CENTURY = 36_525  # days
NESTED = "\0"  # begins a cell that held a list or an object, and is followed by its type or JSON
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

    def match(self, pattern: str) -> Array:
        """Mark the distinct texts that match a regular expression."""
        return _matches(self.texts, pattern)

    @cached_property
    def words(self) -> list[str]:
        """Each text as a label or a category."""
        return self.words_at(np.arange(len(self)))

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
    def dressed(self) -> dict[int, Quantity]:
        """The texts that are numbers with a unit or a sign of their own, by their place."""
        places = self._others[np.isnan(self.numbers[self._others])]
        places = places[np.isnan(self.days[places]) & ~self.missing[places]]
        places = places[_matches(self.texts.take(places), QUANTITY_LIKE)]
        found = {x: self._tried(x, partial(quantity, read=self.number)) for x in places.tolist()}
        return {place: x for place, x in found.items() if x and place not in self.ambiguous}

    @cached_property
    def quantities(self) -> Array:
        """Each text as the number that it stands for in a range, or NaN."""
        values = self.numbers.copy()
        values[[*self.dressed]] = [x.value for x in self.dressed.values()]
        return values

    @cached_property
    def exact_quantities(self) -> Array:
        """The same without bounds such as <3, which count as words among categories."""
        values = self.quantities.copy()
        values[[place for place, x in self.dressed.items() if x.is_bound]] = np.nan
        return values

    def dates(self, near: float | None = None) -> Array:
        """Read each text as the day that it stands for in a range, or as NaN. A month has one too.

        A year of two digits is the one nearest to the day `near`, or else at most next year.
        """
        days, is_short = self._dates, self.has_short_year
        if near is None:
            near = (datetime.date.today() - EPOCH).days + 366 - _CENTURY / 2
        return np.where(is_short, days + _CENTURY * ((near - days) / _CENTURY).round(), days)

    @cached_property
    def has_short_year(self) -> Array:
        """Whether each text is a date or a month whose year has two digits."""
        is_short = np.zeros(len(self), bool)
        is_short[self._others] = _matches(self.texts.take(self._others), SHORT_YEAR)
        return is_short

    @cached_property
    def _dates(self) -> Array:
        return self._read(self.days.copy(), MONTH_LIKE, month)

    @cached_property
    def missing(self) -> Array:
        """Whether each text counts as an empty cell."""
        blanks = ["", *self._source.missing]
        codes = Cells(pa.array(blanks), self._source).numbers  # such as -999
        found = self._is_plain & np.isin(self.numbers, codes)
        lookup = frozenset(blanks)
        found[self._others] = [name in lookup for name in self.words_at(self._others)]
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
        keys[rest] = hashes(self.words_at(rest))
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

    def words_at(self, places: Array) -> list[str]:
        """Read some distinct texts as labels or categories."""
        texts = self.texts.take(places)
        found = compute.ascii_lower(texts).to_pylist()
        for place in np.flatnonzero(~_matches(texts, _SIMPLE_WORD)).tolist():
            found[place] = word(found[place])
        return found

    def _read(self, values: Array, form: str, read: Callable[[str], float]) -> Array:
        places = self._others[_matches(self.texts.take(self._others), form)]
        for place in places.tolist():
            if (value := self._tried(place, read)) is not None:
                values[place] = value
        return values

    def _tried(self, place: int, read: Callable[[str], _Value]) -> _Value | None:
        try:
            return read(self.text(place))
        except AmbiguousError as error:
            self.ambiguous[place] = str(error)
        except UsageError:
            pass
        return None


def hashes(texts: list[str]) -> Keys:
    """Hash each text."""
    return np.fromiter((key_of(text.encode()) for text in texts), np.uint64, len(texts))


def as_text(cell: Any, source: Source) -> str:
    """Write a value from a typed file so that it reads back as itself."""
    if isinstance(cell, list | tuple | dict | bytes | np.ndarray):
        return NESTED + (json.dumps(cell, default=str) if source.form else type(cell).__name__)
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
