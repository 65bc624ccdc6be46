"""Find the roles of a table's columns from two rounds of noisy counts.

In the first round each cell falls into one bin of its column: a signed power of two for a number or
a date, or its own word. The second round looks closer at the bins that stood out. Each cell is read
alone, and all that is returned follows from the noisy counts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpkfc.data.examples import in_order
from dpkfc.data.holdout import Keys
from dpkfc.data.labels import too_few_labels
from dpkfc.data.spelling import date_of, place_among, word
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells, hashes
from dpkfc.data.tables.codes import code_keys, names_codes, names_measure, padded, spelled_out
from dpkfc.data.tables.columns import PARTS
from dpkfc.data.tables.hints import mixed_units
from dpkfc.data.tables.looks import Looks
from dpkfc.data.tables.people import may_name_people
from dpkfc.data.tables.roles import Roles
from dpkfc.data.tables.rows import Chunk
from dpkfc.data.types import Data, Discovery, Split
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.histograms import NoisyCounts, noisy_counts
from dpkfc.privacy.plan import Demand

_POWERS = 2.0 ** np.arange(-24, 64)
_EDGES = np.concatenate([-_POWERS[::-1], [0], _POWERS])  # bin n is [edge n, edge n + 1)
_BINS = len(_EDGES) - 1
_SIZES = np.maximum(-_EDGES[:-1], _EDGES[1:])
_WHOLE, _FRACTION, _DATE, _PADDED = _KINDS = range(4)  # each kind of value has its own bins
_HOLDS_DATES = (_EDGES[:-1] >= -(2**18)) & (_EDGES[1:] <= 2**18)  # the years 1252 to 2687
_STANDS_OUT = 4.0  # deviations
_MOST_CODES = 20
_TENS = _EDGES.searchsorted(10.0 ** np.arange(1, 19), "right") - 1  # 09 and 10 share such a bin
# Numbers that often stand for a missing cell. Each has a bin of its own in the first round.
_LONG_BLANKS = [
    x for n in range(3, 9) for x in (10**n - 1, 10**n - 2, 10**n - 3, int("8" * n), int("7" * n))
]
_BLANKS = np.array(
    [-1, -2, -7, -8, -9, -88, -98, -99, 99, 99.9, 999.9, -99.9, -999.9, *_LONG_BLANKS, -999, -9999]
)
_FORMAT_DEMAND = 0.02
_SYNTHETIC_DEMAND = 4  # a synthetic table needs categories that are half as common
_ROUNDS = (0.65, 0.35)  # their shares of the budget
_ALL_BUT_CONSTANT = 0.98  # the share of the rows in a column's only category


@dataclass(frozen=True)
class _Column:
    """The cells of one column, in the rows that may be read."""

    chunks: Sequence[Chunk]
    name: str
    rows: Array
    by_word: bool  # as for labels: numbers are words too
    as_spelled: bool = False  # each spelling of a word is counted apart, and so can be shown

    def each(self, of: Callable[[Cells], Array]) -> Array:
        cells = (chunk[self.name] for chunk in self.chunks)
        return np.concatenate([of(x)[x.codes] for x in cells])[self.rows]

    def keys_of(self, cells: Cells) -> Keys:
        """0 for a cell that is no candidate for a category."""
        keys = hashes(cells.words) if self.by_word else code_keys(self.name, cells)
        if self.as_spelled:
            texts = np.array([x.strip() for x in cells.texts.to_pylist()], object)
            places = np.flatnonzero(self._is_word(cells))
            keys[places] = hashes(texts[places].tolist())
        is_date = ~np.isnan(cells.dates()) & (not self.by_word)
        # To a synthetic table, NA may be a region, and - a dipstick's result.
        is_empty = cells.match(r"^\s*$") if self.as_spelled else cells.missing
        return np.where(is_empty | is_date, np.uint64(0), keys)

    def is_empty(self, cells: Cells) -> Array:
        return cells.missing & (self.keys_of(cells) == 0)

    def _is_word(self, cells: Cells) -> Array:
        is_code = self.by_word or (self.as_spelled and names_codes(self.name))
        return np.isnan(cells.numbers) | spelled_out(self.name, cells) | is_code

    def are_missing(self, keys: Keys) -> Array:
        """Mark the keys of words that count as empty cells, such as NA."""
        parts = (chunk[self.name] for chunk in self.chunks if self.as_spelled)
        return np.isin(keys, [key for x in parts for key in self.keys_of(x)[x.missing]])

    def values(self, kind: int) -> Array:
        found = self.each(
            lambda x: np.where(
                x.missing, np.nan, x.dates() if kind == _DATE else x.exact_quantities
            )
        )
        return found[~np.isnan(found)]

    def words(self, with_numbers: bool) -> tuple[Keys, Array]:
        def of(cells: Cells) -> Keys:
            is_counted = with_numbers or np.isnan(cells.exact_quantities)
            return np.where(is_counted, self.keys_of(cells), np.uint64(0))

        keys = self.each(of)
        return np.unique(keys[keys != 0], return_counts=True)

    def rows_by_class(self, classes: Sequence[str]) -> Array:
        """Count each label's rows. The spellings of one class count together."""
        known = {name: place for place, name in enumerate(classes)}

        def of(cells: Cells) -> Keys:
            places = np.array([place_among(x, known) for x in cells.words], int)
            return np.where(places < 0, self.keys_of(cells), (places + 1).astype(np.uint64))

        keys = self.each(of)
        return np.unique(keys[keys != 0], return_counts=True)[1]

    def spelled(self, keys: Keys) -> list[str]:
        """Name the categories behind some keys, in a way that no row's spelling changes.

        Of several spellings of one, the last key's is kept.
        """
        names: dict[int, str] = {}
        for cells in (chunk[self.name] for chunk in self.chunks):
            own, is_word = self.keys_of(cells), self._is_word(cells)
            for place in np.flatnonzero(np.isin(own, keys)).tolist():
                text = cells.text(place).strip() if self.as_spelled else word(cells.text(place))
                value = float(cells.numbers[place]) + 0.0
                names[int(own[place])] = text if is_word[place] else word(value)
        if not self.as_spelled:
            return in_order(names.values())
        texts = [names[key] for key in keys.tolist()]
        spellings = {word(x): x for x in texts}
        return [spellings[name] for name in in_order(spellings)]


@dataclass
class _Finding:
    """What the counts so far say of one column. `role` and `value` are keys of a roles file."""

    column: _Column
    units: int  # their noisy count
    is_target: bool = False  # of a regression
    role: str = "ignore"
    value: Any = None
    covered: float = 0.0  # the share of the rows in its categories
    is_varied: bool = False  # it clearly has many words
    blanks: list[float] = field(default_factory=list)
    quantiles: list[float] = field(default_factory=list)
    commonest: str | None = None  # of its words
    _kinds: int = 0  # the common words that do not count as empty cells
    _has_gaps: bool = False
    _has_words: bool = False
    _kind: int = _FRACTION
    _edges: Array | None = None  # of the second round's bins
    _keys: Keys | None = None  # of the words that are being counted

    @property
    def is_numeric(self) -> bool:
        return self._edges is not None

    @property
    def is_filled(self) -> bool:
        """Whether no kind of missing cell has stood out."""
        is_number = self.role != "categories"
        return not (self._has_gaps or (is_number and (self._has_words or self.blanks)))

    def first_counts(self) -> Array:
        column, fixed, blanks = self.column, np.zeros((len(_KINDS), _BINS)), np.zeros(len(_BLANKS))
        if not column.by_word:
            numbers = column.each(lambda x: np.where(x.missing, np.nan, x.exact_quantities))
            is_suspect = np.isin(numbers, _BLANKS) & (not self.is_target)
            blanks = (numbers[is_suspect] == _BLANKS[:, None]).sum(1)
            kinds = np.where(column.each(padded), _PADDED, _WHOLE)
            kinds[numbers != numbers.round()] = _FRACTION
            for kind in (_WHOLE, _FRACTION, _PADDED):
                is_counted = (kinds == kind) & ~(is_suspect | np.isnan(numbers))
                fixed[kind] = _histogram(numbers[is_counted], _EDGES)
            fixed[_DATE] = _histogram(column.values(_DATE), _EDGES)
        empty, words = column.each(column.is_empty).sum(), self._word_counts(column.by_word)
        return np.concatenate([*fixed, blanks, [empty], words])

    def read_first(self, noisy: NoisyCounts) -> None:
        ends, level = (
            len(_KINDS) * _BINS + np.cumsum([0, len(_BLANKS), 1]),
            noisy.level(_STANDS_OUT),
        )
        fixed, blanks, (empty,), words = np.split(noisy.counts, ends)
        self._has_gaps = empty > noisy.level(2.5)
        fixed = fixed.reshape(-1, _BINS)
        has_twins = np.delete(fixed[[_WHOLE, _PADDED]].min(0) > level, _TENS).any()  # 007 and 7
        fixed[_WHOLE] += fixed[_PADDED] * (fixed[_PADDED] > level)
        self._read_blanks(blanks * (blanks > level), fixed, level)
        numbers = fixed[_WHOLE] + fixed[_FRACTION]
        clear = (fixed[:_DATE].max(0) > level) | (numbers > level * math.sqrt(2))
        # Among so many empty bins one may stand out by chance. Far beyond the rest, it needs more.
        is_sure = (numbers > 1.5 * level * math.sqrt(2)) & (_SIZES > 1)  # zero sets no scale
        if is_sure.any():
            clear &= np.less_equal(_SIZES, 64 * _SIZES[is_sure].max())
        dates = (fixed[_DATE] > level) & _HOLDS_DATES
        in_words = self._read_words(replace(noisy, counts=words))
        self._has_words = in_words > 0
        if in_words > 3 * numbers[clear].sum() and numbers.max() < 1.5 * level * math.sqrt(2):
            clear[:] = False
        in_numbers, in_dates = numbers[clear].sum(), fixed[_DATE, dates].sum()
        if self.column.by_word:
            return
        # A number may have a few common words, such as "unknown". Codes have many.
        name, kinds = self.column.name, self._kinds
        are_codes = in_words > in_numbers / (9 if kinds > 3 else 1) and kinds > 1
        are_codes |= names_codes(name) or (has_twins and not names_measure(name))
        bins = np.clip(in_numbers / (5 * noisy.deviation + 1e-9), 6, 64)  # that can each stand out
        if in_dates > max(in_numbers, in_words) and not self.is_target:
            self._kind, self._edges = _DATE, _refined(dates, 64)
        elif clear.any() and are_codes and not self.is_target:
            self._keys = self.column.words(with_numbers=True)[0]  # numbers and words are all codes
        elif clear.any():
            self._edges = edges = _refined(clear, bins)
            fractions = fixed[_FRACTION, clear]
            is_whole = (
                fractions.sum() < noisy.level(3 * math.sqrt(clear.sum()))
                and fractions.sum() < in_numbers / 4
            )
            if is_whole and edges[-1] - edges[0] <= max(16, 2 * bins):
                # One further bin at each end takes the values beyond.
                self._kind, self._edges = _WHOLE, np.arange(edges[0] // 1 - 1, edges[-1] + 2)

    def _read_blanks(self, counts: Array, fixed: Array, level: float) -> None:
        """Keep those that lie far from all else, or are a spike. The others go back to `fixed`."""
        others = fixed[_WHOLE] + fixed[_FRACTION]
        is_clear = others > level * math.sqrt(2)
        for value, count in zip(_BLANKS[counts > 0].tolist(), counts[counts > 0], strict=True):
            place = int(_EDGES.searchsorted(value, "right")) - 1
            is_near = is_clear[_EDGES[:-1] < 0].any() if -10 < value < 0 else is_clear[place]
            is_spike = abs(value) > 100 and count > others[place] / 10
            if is_clear.any() and (is_spike or not is_near):
                self.blanks.append(value)
            else:
                fixed[_FRACTION if value % 1 else _WHOLE, place] += count

    def second_counts(self) -> Array | None:
        if self._edges is not None:
            values = self.column.values(self._kind)
            is_blank = np.isin(values, self.blanks) & (self._kind != _DATE)
            return _histogram(values[~is_blank], self._edges)
        return None if self._keys is None else self._word_counts(with_numbers=True)

    def read_second(self, noisy: NoisyCounts) -> None:
        may_be_codes = not (self.is_target or self.column.as_spelled)  # which would lose rare ones
        if (edges := self._edges) is None:
            self._read_words(noisy)
        elif self._kind == _WHOLE and may_be_codes and (codes := _codes(noisy)).any():
            numbers = sorted([*edges[:-1][codes], *self.blanks])
            self.role, self.value = (
                "categories",
                [word(float(x)) for x in numbers] + (self.value or []),
            )
            self.covered = 1.0
        else:
            # A power of two spans decades of dates, so a tail of noise would cost them more.
            first, last = _bulk(noisy, 4.5 if self._kind == _DATE else 2.5)
            low, high = edges[first], edges[last + 1] - (self._kind == _WHOLE and last > first)
            if self._kind == _FRACTION and 2.5 * noisy.deviation > noisy.counts.sum() / 20:
                # The noise hides whole tails, so each end moves out by a bin and half the range.
                half = (high - low) / 2
                lower = 2 * low - edges[first + 1] - half
                low, high = max(lower, 0) if low >= 0 else lower, 2 * high - edges[last] + half
            self.role, self.value = "ranges", [float(low), float(high)]
            self.quantiles = _quantiles(noisy, edges, low, high)
            if self._kind == _DATE:
                self.role, self.value = "dates", [date_of(low // 1), date_of(high // 1 + 1)]

    def _word_counts(self, with_numbers: bool) -> Array:
        """Each word's rows, and last the number of words.

        That is free: a row either adds to a word that others have, or to the number of words.
        """
        self._keys, counts = self.column.words(with_numbers)
        return np.append(counts, len(counts)).astype(float)

    def _read_words(self, noisy: NoisyCounts) -> float:
        assert self._keys is not None
        counts, distinct, threshold = noisy.counts[:-1], noisy.counts[-1], noisy.threshold
        order = counts.argsort()[np.sort(counts) > threshold]
        keys, self._keys = self._keys[order], None
        is_word = ~self.column.are_missing(keys)
        common, self._kinds = float(counts[order][is_word].sum()), int(is_word.sum())
        self.covered, self.is_varied = (
            counts[order].sum() / self.units,
            bool(distinct > noisy.level(3)),
        )
        self.commonest = next(iter(self.column.spelled(keys[-1:])), None) if len(keys) else None
        is_constant = len(keys) == 1 and counts.max() > _ALL_BUT_CONSTANT * self.units
        is_constant &= not self.column.as_spelled  # a synthetic table keeps such a column
        is_constant |= not self._kinds and self.covered < 0.5
        if len(keys) and not self.is_target and (self.column.by_word or not is_constant):
            self.role, self.value = "categories", self.column.spelled(keys)
        return common


@dataclass(frozen=True, eq=False)
class TableDiscovery(Discovery):
    """The `Discovery` of a table, whose unresolved rows hold their own numbers.

    Attributes:
        features: the columns without a role.
        label: the label's column, if its classes or its range are to be found too.
        formless: for synthesis, the columns with a role whose format is to be found. Spellings,
            and the other columns' formats, are then found as well.
        has_features: whether something is left to train on if no further column is found.
    """

    chunks: Sequence[Chunk]
    features: Sequence[str]
    label: str | None
    is_regression: bool
    stated: Roles
    encode: Callable[[Roles], Data]
    formless: Sequence[str] | None = None
    has_features: bool = False

    @property
    def columns(self) -> list[str]:
        return [*self.features, *filter(None, [self.label])]

    @property
    def demand(self) -> Demand:
        if self.formless is None:
            return Demand(len(self.columns), _ROUNDS)
        columns = _SYNTHETIC_DEMAND * len(self.columns) + _FORMAT_DEMAND * len(self.formless)
        return Demand(columns, _ROUNDS)

    def shortfall(self, found: dict[str, Any], rows: Split | None = None) -> str | None:
        roles = Roles(**found)
        if self.label and self.is_regression and self.label not in roles.ranges:
            return (
                f"the label {self.label} has too few rows for its range to be found at this "
                f"epsilon. State it, as in 'dataset.ranges.{self.label}=[LOW,HIGH]'"
            )
        if self.label and not self.is_regression:
            classes, counts = roles.classes or [], None
            if rows is not None:
                column = _Column(self.chunks, self.label, np.asarray(rows.inputs)[:, 0], True)
                counts = column.rows_by_class([*map(str, classes)])
            if reason := too_few_labels(classes, counts):
                return reason
        for name in () if rows is None else roles.features:
            if name in self.columns and (
                mixed := mixed_units(name, [x[name] for x in self.chunks])
            ):
                return mixed
        if self.has_features or {*roles.features} - {self.label}:
            return None
        return (
            "no column has enough rows with common values to be found at this epsilon. State "
            "their roles, as in 'dataset.ranges.age=[0,100]' 'dataset.categories.sex=[f,m]'"
        )

    def run(
        self, rows: Split, units: int, stages: Sequence[NoisySum], failure: float
    ) -> dict[str, Any]:
        numbers = np.asarray(rows.inputs)[:, 0]
        spelled = self.formless is not None
        findings = {
            x: _Finding(_Column(self.chunks, x, numbers, False, spelled), units)
            for x in self.features
        }
        weights = dict.fromkeys(findings, 1.0)
        if self.label:  # a run cannot do without it, so it gets less noise
            column = _Column(self.chunks, self.label, numbers, not self.is_regression)
            findings[self.label] = _Finding(column, units, self.is_regression)
            weights[self.label] = math.sqrt(max(2, len(self.features) / 4))
        _release(
            [(x.first_counts(), x.read_first, weights[n]) for n, x in findings.items()],
            stages[0],
            failure,
        )
        parts: list[tuple[Any, float]] = [(x, weights[name]) for name, x in findings.items()]
        looks = self._looks(findings, numbers)
        parts += [(tally, tally.weight) for tally in looks.tallies()] if looks else []
        _release([(x.second_counts(), x.read_second, w) for x, w in parts], stages[1], failure)
        # A value that stands out among users is many people's, but among rows it may be one's.
        for name, x in findings.items() if rows.users is None else ():
            is_feature = x.role == "categories" and name != self.label
            if is_feature and may_name_people(name, x.value, x.covered, x.is_varied):
                x.role = "ignore"
        roles = self._roles(findings)
        return (looks.applied(roles) if looks else roles).model_dump(exclude_defaults=True)

    def _looks(self, findings: dict[str, _Finding], rows: Array) -> Looks | None:
        if self.formless is None:
            return None

        def each(name: str, of: Callable[[Cells], Any]) -> Array:
            return _Column(self.chunks, name, rows, False).each(lambda x: np.array(of(x), object))

        numeric = {name: x.commonest for name, x in findings.items() if x.is_numeric}
        varied = [name for name, x in findings.items() if x.is_varied]
        return Looks(each, numeric, self.formless, self.stated.features, varied)

    def resolve(self, found: dict[str, Any]) -> Data:
        return self.encode(Roles(**found))

    def _roles(self, findings: dict[str, _Finding]) -> Roles:
        roles: dict[str, Any] = {
            "ranges": {},
            "dates": {},
            "categories": {},
            "blanks": {},
            "quantiles": {},
            "other": [],
            "filled": [],
            "ignore": [],
        }
        for name, found in findings.items():
            if name == self.label and not self.is_regression:
                roles["classes"] = found.value
                roles["other"] += [name] * (len(found.value or ()) == 1)  # it, against the rest
            elif found.role != "ignore":
                roles[found.role][name] = found.value
                roles["other"] += [name] * (name != self.label)
                if name != self.label and self.formless is None:
                    roles["filled"] += [name] * found.is_filled
                    roles["quantiles"] |= {name: found.quantiles} if found.quantiles else {}
                if found.role == "ranges" and found.blanks:
                    roles["blanks"][name] = found.blanks
            elif name != self.label:
                roles["ignore"].append(name)
        return self.stated.over(Roles(**roles))


def _release(
    parts: Sequence[tuple[Array | None, Callable[[NoisyCounts], None], float]],
    stage: NoisySum,
    failure: float,
) -> None:
    """Make one round from (counts, what reads them, their weight)."""
    if kept := [part for part in parts if part[0] is not None]:
        exact, readers, weights = zip(*kept, strict=True)
        for read, noisy in zip(
            readers, noisy_counts(exact, weights, stage, failure / 2), strict=True
        ):
            read(noisy)


def _histogram(values: Array, edges: Array) -> Array:
    """The bins at the ends also take the values beyond them."""
    bins = (edges.searchsorted(values, "right") - 1).clip(0, len(edges) - 2)
    return np.bincount(bins, minlength=len(edges) - 1).astype(float)


def _refined(clear: Array, bins: float) -> Array:
    """Cut each bin that stood out into equal parts, about `bins` in all."""
    parts = 2 ** max(2, round(math.log2(bins / clear.sum())))
    cuts = [np.linspace(_EDGES[n], _EDGES[n + 1], parts + 1) for n in np.flatnonzero(clear)]
    edges = np.unique(cuts)
    edges = edges[(edges == 0) | (abs(edges) > _POWERS[0])]
    # With one edge all is zero, but for a few values of unknown size.
    return edges if len(edges) > 1 else np.array([0.0, 1.0])


def _bulk(noisy: NoisyCounts, deviations: float) -> tuple[int, int]:
    """Find the first and last bin, after cutting tails that are noise or a two-hundredth of all."""
    counts = noisy.counts
    least = np.maximum(
        noisy.level(deviations) * np.sqrt(np.arange(1, len(counts) + 1)), counts.sum() / 200
    )
    alone = max(noisy.level(deviations - 0.5), counts.sum() / 200)

    def cut(bins: Array) -> int:
        place = int((bins.cumsum() > least).argmax())
        while place and bins[place - 1] > alone:  # the noise of many empty bins can hide these
            place -= 1
        return place

    ends = cut(counts), len(counts) - 1 - cut(counts[::-1])
    return min(ends), max(ends)


def _quantiles(noisy: NoisyCounts, edges: Array, low: float, high: float) -> list[float]:
    """Cut a range by its noisy counts, in which a spike takes only a part of the scale."""
    counts = noisy.counts.clip(0)
    counts = counts.clip(max=1.5 * np.sort(counts)[-3:][0]) + noisy.deviation + 1e-9
    ranks = np.append(0, counts.cumsum())
    first, last = np.interp([low, high], edges, ranks)
    wanted = np.linspace(first, last, PARTS + 1)[1:-1]
    places = 2 - math.floor(math.log10((high - low) / PARTS))
    return [round(float(x), places) for x in np.interp(wanted, ranks, edges)]


def _codes(noisy: NoisyCounts) -> Array:
    """Mark the common values of whole numbers that look like codes, or none for a quantity.

    A quantity's counts rise to one peak and fall again. Codes are few, or their counts jump about.
    """
    clear = noisy.counts > noisy.level(3.5)
    clear[[0, -1]] = False
    counts = noisy.counts * clear
    rest = noisy.counts.sum() - counts.sum()
    are_few = clear.sum() <= 4 and rest < noisy.level(2 * math.sqrt(len(counts)))
    jumps = abs(np.diff(counts)).sum() > 2.5 * counts.max() and clear.sum() <= _MOST_CODES
    return clear & bool((are_few or jumps) and rest < counts.sum() / 9)
