"""Find the header and the rows in delimited text, or in a sheet of a workbook.

Not pandas: it infers a column's type from its cells, pads short rows, and loses line numbers.
"""

import csv
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dpkfc.data.examples import report
from dpkfc.data.spelling import column_name, column_names, listing, quote
from dpkfc.data.tables.problems import Problems
from dpkfc.errors import UsageError

LONGEST_LINE = 2**24  # characters
CHUNK_CELLS = 2**18
_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 100  # lines
Rows: TypeAlias = list[Sequence[str]]
Numbered: TypeAlias = tuple[Sequence[int], Rows]  # with their numbers, as an editor shows them


@dataclass
class Grid:
    """Rows of text under one header.

    Attributes:
        needed: the columns by which the header is known; the first is the label's, if there is one.
        stated: the headings, for a file that has none.
    """

    problems: Problems
    needed: Sequence[str]
    stated: Sequence[str] | None
    quotes: bool | None = None
    separator: str = ""
    header: Sequence[str] = ()

    def of_lines(self, lines: Iterator[str]) -> Iterator[Numbered]:
        """Read delimited text. `header` and `separator` are set before the first rows come."""
        csv.field_size_limit(LONGEST_LINE)
        head = list(itertools.islice(lines, _HEADER_WITHIN))
        ranks = [(*rank, x) for x in _SEPARATORS for rank in self._candidates(_records(head, x))]
        *_, width, above, self.separator = self._best(ranks)
        if width == 1:  # a lone heading shows no separator, and its texts may hold any
            self.separator = ","
        reader = csv.reader(
            itertools.chain(head[above:], lines),
            delimiter=self.separator,
            quoting=csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        start, rows = above + 1, Rows()
        try:
            self._begin(self.stated or next(reader), head[:above])
            while True:
                start, rows = above + reader.line_num + 1, []
                # As tuples, which the garbage collector soon stops following.
                rows.extend(
                    itertools.islice(map(tuple, reader), 1 + CHUNK_CELLS // len(self.header))
                )
                numbers: Sequence[int] = range(start, above + reader.line_num + 1)
                if len(numbers) > len(rows):
                    numbers = _first_lines(start, rows)[:-1]
                    self._check_quotes(numbers, rows)
                if not rows:
                    return
                yield self._regular(numbers, rows)
        except csv.Error as error:
            yield self._regular((numbers := _first_lines(start, rows))[:-1], rows)
            problem = f"its quotes do not pair up ({error}). If they are plain text, set"
            self.problems.add(numbers[-1], f"{problem} dataset.quotes=false")

    def of_sheet(self, rows: Iterator[list[str]]) -> Iterator[Numbered]:
        """Read rows that are already cut into cells."""
        head = list(itertools.islice(rows, _HEADER_WITHIN))
        above = self._best([*self._candidates(enumerate(head))])[-1]
        self._begin(self.stated or head[above], [" ".join(row) for row in head[:above]])
        start = above + (not self.stated)
        rows = itertools.chain(head[start:], rows)
        while some := Rows(itertools.islice(rows, 1 + CHUNK_CELLS // len(self.header))):
            yield self._regular(range(start + 1, (start := start + len(some)) + 1), some)

    def _candidates(self, records: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, ...]]:
        """Rank lines as the start of the table. The first that names most needed columns wins."""
        for above, cells in records:
            names = {
                x for x, cell in zip(column_names(cells), cells, strict=True) if column_name(cell)
            }
            if names and self.stated:
                yield (
                    _filled(cells) <= len(self.stated) <= len(cells),
                    len(names) > 1,
                    -above,
                    len(cells),
                    above,
                )
            elif names:
                known = sum(x in names or f"{x}_plus" in names for x in self.needed)
                yield known, len(names) > 1, -above, len(names), above

    def _best(self, ranks: Collection[tuple[Any, ...]]) -> tuple[Any, ...]:
        if not ranks:
            source = self.problems.source
            raise UsageError(f"{source} has no header in its first {_HEADER_WITHIN} lines.")
        return max(ranks)

    def _begin(self, header: Sequence[str], above: Sequence[str]) -> None:
        self.header = header
        if title := [quote(line.strip()) for line in above if column_name(line)]:
            report(f"{self.problems.source}: skipped {listing(title)} above the header")

    def _regular(self, numbers: Sequence[int], rows: Rows) -> Numbered:
        """Drop empty rows and repeated headers, and give the others the header's width."""
        header, width = [*self.header], len(self.header)
        odd = [n for n, x in enumerate(rows) if len(x) != width or x[0].strip() in ("", header[0])]
        dropped = set()
        for place in odd:
            cells = [*rows[place]]
            if cells == header:
                report(
                    f"{self.problems.source}: skipped row {numbers[place]}, which repeats "
                    "the header"
                )
            elif (filled := _filled(cells)) > width or (filled and len(cells) < _filled(header)):
                problem = f"it has {len(cells)} cells for {width} columns"
                remedy = f". Quote cells that hold {self.separator!r}" * bool(self.separator)
                self.problems.add(numbers[place], problem + remedy)
            elif filled and cells != header:
                rows[place] = (cells + [""] * width)[:width]
                continue
            dropped.add(place)
        if not dropped:
            return numbers, rows
        kept = [place for place in range(len(rows)) if place not in dropped]
        return [numbers[place] for place in kept], [rows[place] for place in kept]

    def _check_quotes(self, numbers: Sequence[int], rows: Rows) -> None:
        """A stray quote swallows rows up to the next one. Many TSV files have no quoting at all."""
        if self.quotes is not None:
            return
        for number, cells in zip(numbers, rows, strict=True):
            spans = any("\n" in cell for cell in cells)
            if spans and (self.separator == "\t" or self._holds_rows(cells)):
                problem = "a quote runs on to the next line. If that is meant, set"
                self.problems.add(number, f"{problem} dataset.quotes=true, and if not, false")

    def _holds_rows(self, cells: Sequence[str]) -> bool:
        """Whether most of a record's lines look like rows of their own, going by one short cell."""
        names = column_names(self.header)
        whole = [n for n, cell in enumerate(cells[: len(names)]) if "\n" not in cell]
        if not whole:
            return False
        witness = next((n for n in whole if names[n] in self.needed[:1]), whole[0])
        lines = [x.split(self.separator) for x in self.separator.join(cells).split("\n") if x]
        own = _form(cells[witness])
        alike = sum(len(x) == len(names) and _form(x[witness]) == own for x in lines)
        return alike > max(1, len(lines) / 2)


def _records(head: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, above = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            yield above, cells
            above = reader.line_num
    except csv.Error:
        return  # under the right separator, reading the rows names the fault


def _first_lines(start: int, rows: Rows) -> list[int]:
    spans = (1 + sum(cell.count("\n") for cell in cells) for cells in rows)
    return [*itertools.accumulate(spans, initial=start)]


def _filled(cells: Sequence[str]) -> int:
    """Count the cells up to the last that is not blank."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _form(cell: str) -> tuple[bool, ...]:
    """Prose has a space after its commas, and a label seldom has many words."""
    return bool(cell), cell[:1].isspace(), cell[:1].isdigit(), len(cell.split()) > 3
