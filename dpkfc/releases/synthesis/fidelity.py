"""Compare a synthetic file with the real one, cell by cell. This reads that without noise."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpkfc.data.source import OTHER
from dpkfc.data.spelling import date_of, listing, quote
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells

_MOST_VALUES, _PARTS, _MOST_PAIRED = 30, 10, 60
_EXPECTED = 10  # rows by chance, from which a combination that no real row has cannot occur
_FAR = 0.1  # a distance that counts as a fault


class Fault(NamedTuple):
    """What is wrong with a share of the synthetic rows. `rows` marks any that cannot be real."""

    share: float
    text: str
    rows: Array | None = None


@dataclass(frozen=True)
class Both:
    """One column's codes in the real and the synthetic rows, and the codes' labels.

    Attributes:
        values: the numbers or the days on each side, if the codes are parts of their range.
    """

    real: Array
    made: Array
    labels: list[str]
    values: tuple[Array, Array] | None = None
    is_date: bool = False

    @classmethod
    def of(cls, real: Cells, made: Cells) -> "Both":
        """Code many numbers or dates by the real ones' tenths, and all else by its spelling."""
        is_date = bool(np.isfinite(real.dates()).mean() > 0.5)
        own = [
            np.where(x.missing, np.nan, x.dates() if is_date else x.quantities)
            for x in (real, made)
        ]
        texts = [
            np.array([t.strip() or "(empty)" for t in x.texts.to_pylist()], object)
            for x in (real, made)
        ]
        known, values, first = own[0][real.codes], None, list[str]()
        is_coded = (
            real.match(r"^\s*(0\d[^:]*$|[A-Za-z]\d)")[real.codes].mean() > 0.005 and not is_date
        )
        if np.isfinite(own[0]).sum() > max(_MOST_VALUES, len(real) / 2) and not is_coded:
            values = known, own[1][made.codes]
            edges = np.unique(np.nanquantile(known, np.linspace(0, 1, _PARTS + 1), method="lower"))
            ends = [date_of(x) if is_date else f"{x:.10g}" for x in edges]
            first = [
                f"up to {ends[0]}",
                *map(" to ".join, itertools.pairwise(ends)),
                f"above {ends[-1]}",
            ]
            for side, numbers in zip(texts, own, strict=True):
                side[np.isfinite(numbers)] = np.array(first)[
                    edges.searchsorted(numbers[np.isfinite(numbers)])
                ]
        codes, labels = pd.factorize(np.concatenate([np.array(first, object), *texts]))
        codes = codes[len(first) :]
        return cls(codes[real.codes], codes[len(real) + made.codes], [*labels], values, is_date)

    @cached_property
    def shares(self) -> tuple[Array, Array]:
        """Each code's share of the real rows and of the synthetic ones."""
        real, made = (
            np.bincount(x, minlength=len(self.labels)) / len(x) for x in (self.real, self.made)
        )
        return real, made

    @property
    def distance(self) -> float:
        """The share of the rows that would have to move."""
        return float(abs(np.subtract(*self.shares)).sum() / 2)

    def beside(self, other: "Both") -> "Both":
        """Code each combination with another column's codes."""
        width = len(other.labels)
        cells = np.append(self.real * width + other.real, self.made * width + other.made)
        codes, seen = pd.factorize(cells)
        return Both(codes[: len(self.real)], codes[len(self.real) :], [*seen])


class Fidelity:
    """Compares the columns that both files have, by their headings."""

    def __init__(self, real: Mapping[str, Cells], made: Mapping[str, Cells]) -> None:
        self.columns = {name: Both.of(real[name], cells) for name, cells in made.items()}
        self._paired = [*itertools.combinations([*self.columns][:_MOST_PAIRED], 2)]

    @cached_property
    def pairs(self) -> dict[tuple[str, str], float]:
        """The distance of each pair of columns."""
        return {(a, b): self.columns[a].beside(self.columns[b]).distance for a, b in self._paired}

    @cached_property
    def faults(self) -> list[Fault]:
        """All that is wrong, with what cannot be real first, and then by the share of the rows."""
        found = [x for name in self.columns for x in self._of_column(name)]
        for a, b in self._paired:
            are_dates = self.columns[a].is_date and self.columns[b].is_date
            found += self._of_dates(a, b) if are_dates else ()
            found += self._of_combinations(a, b)
        return sorted((x for x in found if x.share), key=lambda x: (x.rows is None, -x.share))

    @property
    def impossible(self) -> float:
        """The share of the synthetic rows that cannot be real."""
        marks = [x.rows for x in self.faults if x.rows is not None]
        return float(np.any(marks, 0).mean()) if marks else 0.0

    def _of_column(self, name: str) -> Iterator[Fault]:
        real, made = (column := self.columns[name]).shares
        is_new = (real == 0) & (made > 0)
        if column.values:
            is_new[column.made[np.isfinite(column.values[1])]] = False
        if OTHER in column.labels and is_new[place := column.labels.index(OTHER)]:
            is_new[place] = False
            yield Fault(made[place], f"{name} is '{OTHER}', for values too rare to be found")
        elif column.distance > _FAR:
            worst = abs(real - made).argmax()
            shares = f"{made[worst]:.1%} of the rows, for a real {real[worst]:.1%}"
            yield Fault(column.distance, f"{name} is {quote(column.labels[worst])} in {shares}")
        examples = listing([quote(column.labels[n]) for n in np.argsort(-made) if is_new[n]][:3])
        text = f"{name} has values that the real file lacks, such as {examples}"
        yield Fault(made[is_new].sum(), text, is_new[column.made])

    def _of_dates(self, a: str, b: str) -> Iterator[Fault]:
        if not ((first := self.columns[a].values) and (second := self.columns[b].values)):
            return
        real, made = (y - x for x, y in zip(first, second, strict=True))
        if min(np.isfinite(real).sum(), np.isfinite(made).sum()) < 2 * _EXPECTED:
            return
        for sign, words in ((1, "after"), (-1, "before")):
            if (sign * real > 0).sum() <= np.isfinite(real).sum() / 1000:
                yield Fault((sign * made > 0).mean(), f"{b} is {words} {a}", sign * made > 0)
        low, middle, high = np.nanquantile(real, [0.3, 0.5, 0.7])
        if not low <= (median := np.nanmedian(made)) <= high:
            text = f"the median gap from {a} to {b} is {median:g} days, for a real {middle:g}"
            yield Fault(float(np.isfinite(made).mean()) / 2, text)

    def _of_combinations(self, a: str, b: str) -> Iterator[Fault]:
        sides = [
            _presence(self.columns[x])
            if self.columns[a].values and self.columns[b].values
            else self.columns[x]
            for x in (a, b)
        ]
        (first, second), pair = sides, sides[0].beside(sides[1])
        places = np.divmod(np.array(pair.labels), len(second.labels))
        expected = first.shares[0][places[0]] * second.shares[0][places[1]] * len(first.real)
        if (is_unseen := (pair.shares[0] == 0) & (expected >= _EXPECTED)).any():
            worst = (pair.shares[1] * is_unseen).argmax()
            x, y = (quote(side.labels[own[worst]]) for side, own in zip(sides, places, strict=True))
            text = f"{a} and {b} have values that never occur together, such as {x} with {y}"
            yield Fault(pair.shares[1][is_unseen].sum(), text, is_unseen[pair.made])


def _presence(column: Both) -> Both:
    """Two numbers may lie apart by chance, so only their empty cells can be impossible."""
    assert column.values
    real, made = (np.isfinite(x).astype(int) for x in column.values)
    return Both(real, made, ["(empty)", "(a value)"])
