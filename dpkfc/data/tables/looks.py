"""Find how a table writes its cells, for a synthetic one to copy. It is part of discovery."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpkfc.data.examples import in_order
from dpkfc.data.spelling import word
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.formats import DATES, NUMBER, formats_of, usual_format, written
from dpkfc.data.tables.people import least_ids
from dpkfc.data.tables.roles import Roles
from dpkfc.privacy.histograms import NoisyCounts

_MOST_VALUES = 30  # of a numeric column whose values are each kept as they are
_WORDS = re.compile(r"name|mail|phone|author")  # tell people apart, and are no numbers


@dataclass
class Tally:
    """Counts one text for each row, such as its format, and keeps those that stand out.

    The number of distinct texts is free: a row adds either to that or to a text that others have.
    """

    texts: Array
    weight: float = 0.4  # most of a column's cells share one format, so it stands out
    common: dict[str, float] = field(default_factory=dict)  # the commonest first
    distinct: float = 0.0

    def second_counts(self) -> Array:
        """Count the texts, and last their number."""
        self._names, counts = np.unique(self.texts[self.texts != ""], return_counts=True)
        return np.append(counts, len(counts)).astype(float)

    def read_second(self, noisy: NoisyCounts) -> None:
        """Take note of the noisy counts."""
        counts, self.distinct = noisy.counts[:-1], float(noisy.counts[-1])
        order = [n for n in (-counts).argsort() if counts[n] > noisy.threshold]
        self.common = {self._names[n]: float(counts[n]) for n in order}


class Looks:
    """Tallies formats, the numbers that are codes, and what empty cells hold.

    Args:
        each: applies a function of a column's distinct texts to its rows.
        numeric: the discovered columns of numbers or dates, with the commonest word in each.
        formless: the stated columns that have no format.
        varied: the discovered columns with many words.
    """

    def __init__(
        self,
        each: Callable[[str, Callable[[Cells], Any]], Array],
        numeric: Mapping[str, str | None],
        formless: Sequence[str],
        stated: Sequence[str],
        varied: Sequence[str],
    ) -> None:
        self._numeric, self._stated, self._varied = numeric, stated, varied
        self._formats = {x: Tally(each(x, formats_of)) for x in (*numeric, *formless)}
        self._values = {x: Tally(each(x, _numbers), 0.8) for x in numeric}
        first = np.array([""], object)
        for name in (*numeric, *stated):
            first = np.where(first == "", each(name, _blanks), first)
        self._blanks = Tally(first)  # a row's first empty cell

    def tallies(self) -> list[Tally]:
        """List what is to be counted."""
        return [*self._formats.values(), *self._values.values(), self._blanks]

    def applied(self, roles: Roles) -> Roles:
        """Add what the counts show to the roles."""
        codes = {x: own for x in self._values if (own := self._codes(x, roles))}
        serial = [x for x in roles.ranges if x in self._values and self._is_serial(x, roles)]
        serial += [x for x in self._varied if x in roles.ignore and _names_records(x)]
        formats, empties = {}, {x: "" for x in roles.categories if x not in self._stated}
        for name, tally in self._formats.items():
            numbers = [x for x in tally.common if NUMBER.fullmatch(x)]
            if name in roles.ranges:  # the most decimals that are common
                usual = usual_format(*roles.ranges[name])
                formats[name] = max(numbers, key=lambda x: (len(x), x[0] != "#"), default=usual)
            elif name in roles.dates:
                formats[name] = next((x for x in tally.common if x not in numbers), DATES[0])
            if (common := self._numeric.get(name)) and name not in roles.categories:
                empties[name] = common
            elif name in roles.blanks and name in formats:
                empties[name] = written(np.array(roles.blanks[name]), "0.0")[0].removesuffix(".0")
        blank = next((x[1:] for x in self._blanks.common), None)
        found = roles.over(Roles(formats=formats, blank=blank, empties=empties))
        changes: dict[str, Any] = {"categories": codes, "ignore": serial, "serial": serial}
        return Roles(**changes).over(found.without([*codes, *serial]))

    def _codes(self, name: str, roles: Roles) -> list[str]:
        """List a numeric column's values as they are spelled, if they are few or have zeros."""
        common, rows = self._values[name].common, sum(self._formats[name].common.values())
        top, covered = max(common.values(), default=0), sum(common.values())
        are_padded = any(re.match(r"0\d", x) for x in common) and covered > rows / 2
        are_few = 1 < len(common) <= _MOST_VALUES and covered - top > 0.85 * (rows - top)
        is_whole = all(word(x).removeprefix("-").isdecimal() for x in common)
        are_counts = is_whole and np.ptp(roles.ranges.get(name, [0])) < 2 * _MOST_VALUES
        if not (are_padded or (are_few and not are_counts)):
            return []
        spellings = {word(x): x for x in filter(None, [self._numeric[name], *[*common][::-1]])}
        return [spellings[x] for x in in_order(spellings)]

    def _is_serial(self, name: str, roles: Roles) -> bool:
        """A quantity with so few possible values would repeat more often."""
        rows, distinct = self._formats[name].common.get("0", np.inf), self._values[name].distinct
        is_dense = np.ptp(roles.ranges[name]) < 3 * rows and distinct > 0.94 * rows
        return bool(is_dense or (_names_records(name) and distinct > rows / 2))


def _names_records(name: str) -> bool:
    return bool(least_ids(name)) and not _WORDS.search(name)


def _numbers(cells: Cells) -> Array:
    texts = np.array([text.strip() for text in cells.texts.to_pylist()], object)
    return np.where(np.isnan(cells.exact_quantities) | cells.missing, "", texts)


def _blanks(cells: Cells) -> Array:
    texts = [f"={text.strip()}" for text in cells.texts.to_pylist()]
    return np.where(cells.missing, np.array(texts, object), "")
