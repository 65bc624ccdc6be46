"""The rows of a table in any format, some thousands at a time."""

import codecs
import io
import itertools
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import webencodings
from xopen import xopen

from dpkfc.data.examples import report
from dpkfc.data.source import Source
from dpkfc.data.spelling import column_name, column_names, fold, listing, quote, signed_name
from dpkfc.data.storage import Array, require_within
from dpkfc.data.tables.cells import Cells, as_text, texts_of
from dpkfc.data.tables.delimited import CHUNK_CELLS, LONGEST_LINE, Grid, Numbered
from dpkfc.data.tables.frames import PACKAGES, batches_of, frame_of
from dpkfc.data.tables.problems import Problems
from dpkfc.errors import UsageError
from dpkfc.options import suggestion

_COMPRESSED = (".gz", ".bz2", ".xz")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_ROWS = 2**14
ROW_NUMBERS = "unnamed_1"  # pandas writes them without a heading


@dataclass(frozen=True)
class Chunk:
    """Some rows: their numbers as an editor shows them, and their cells by column."""

    rows: Array
    columns: Mapping[str, Cells]
    source: Source

    def __getitem__(self, name: str) -> Cells:
        """A column that these rows lack, as those of JSON Lines may, is empty."""
        return self.columns.get(name) or Cells(pa.array([""] * len(self.rows)), self.source)

    def name_of(self, heading: object) -> str:
        """Find the name of the column that a user means by a heading."""
        signed = signed_name(str(heading))
        return signed if signed in self.columns else column_name(str(heading))

    def complain(self, problems: Problems, name: str, faults: Mapping[int, str]) -> None:
        """Note faults in a column, given by the place of their distinct text."""
        if faults:
            _, first, counts = np.unique(self[name].codes, return_index=True, return_counts=True)
            # One setting settles all ambiguous cells, so the first is enough to show.
            repeats = {*[place for place in faults if place in self[name].ambiguous][1:]}
            for place in (place for place in faults if place not in repeats):
                problems.add(self.rows[first[place]], faults[place], counts[place])


@dataclass
class TableFile:
    """A file of text, JSON Lines, Parquet, Excel, Stata, SPSS or SAS, or a folder of Parquet.

    Attributes:
        needed: the headings of the columns that it must have.
        frame: its rows, if they are in memory. `path` then only names them.
        usual: further names that show which line is its header.
        records: if given, it gets each object of JSON Lines as the file has it, by its line.
        problems: its faults so far. Whoever reads its cells adds to them, and checks them.
        headings: by each column's name, once its first rows are read. So is `separator`.
        uneven: the keys that some records or Parquet files lack, once all are read.
        is_uniform: whether all records also spell and order their keys alike.
    """

    path: Path
    source: Source
    needed: Sequence[str] = ()
    encoding: str = "utf-8"
    quotes: bool | None = None
    frame: Sequence[pa.RecordBatch] | None = None
    sheet: str | None = None
    usual: Sequence[str] = ()
    records: dict[int, dict[str, Any]] | None = None
    problems: Problems = field(init=False)

    def __post_init__(self) -> None:
        self.problems, self.headings, self.separator = Problems(self.path), dict[str, str](), ","
        self.uneven, self.is_uniform = list[str](), True

    def chunks(self) -> Iterator[Chunk]:
        """Read the file to its end, or until it has too many faults."""
        name = self.path.name.lower()
        suffix = Path(Path(name).stem if name.endswith(_COMPRESSED) else name).suffix
        known = [*map(column_name, self.needed), *self.usual]
        grid = Grid(self.problems, known, self.source.header, self.quotes)
        if self.sheet is not None and suffix not in _WORKBOOKS:
            raise UsageError(f"{self.path} is no workbook. Leave dataset.sheet out.")
        if suffix == ".zip":
            raise UsageError(f"{self.path} is an archive. Unpack it, and name the table inside it.")
        if self.frame is not None:
            chunks = self.of_batches(self.frame)
        elif suffix in (".parquet", ".pq") or self.path.is_dir():
            chunks = self._parquet()
        elif self.path.suffix.lower() in PACKAGES:
            chunks = self.of_batches(batches_of(frame_of(self.path), self.source))
        elif suffix in (".jsonl", ".ndjson", ".json"):
            chunks = self._json_lines()
        elif suffix in _WORKBOOKS:
            chunks = self._under(grid, grid.of_sheet(self._sheet()))
        else:
            chunks = self._under(grid, grid.of_lines(self._lines()))
        count = 0
        try:
            for chunk in chunks:
                require_within("examples", count := count + len(chunk.rows), self.path)
                yield chunk
                if self.problems.is_full:
                    break
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"{self.path} cannot be read: {reason}.") from None
        self.problems.check()
        if not count:
            raise UsageError(f"{self.path} holds no examples.")

    def of_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
        """Read typed columns, such as a data frame's."""
        start = 1
        for batch in (batch for batch in batches if len(batch)):
            self._require_columns(names := self._names(batch.schema.names))
            cells = (Cells(texts_of(values, self.source), self.source) for values in batch.columns)
            rows = np.arange(start, start := start + len(batch))
            yield Chunk(rows, dict(zip(names, cells, strict=True)), self.source)

    def _parquet(self) -> Iterator[Chunk]:
        from pyarrow import dataset

        try:
            files = dataset.dataset(self.path, format="parquet", partitioning="hive")
            size, kept = 1 + CHUNK_CELLS // max(1, len(files.schema)), files.schema.names
            layouts = {(*part.physical_schema.names,) for part in files.get_fragments()}
            if self.source.header:
                stated = column_names(self.source.header)
                kept = [
                    x for x, name in zip(kept, column_names(kept), strict=True) if name in stated
                ]
            elif len(layouts) > 1:
                names = [{*column_names(layout)} for layout in layouts]
                self.uneven, self.is_uniform = (
                    [*set.union(*names) - set.intersection(*names)],
                    False,
                )
            batches = files.to_batches(columns=kept, batch_size=size, use_threads=False)
            yield from self.of_batches(batches)
        except pa.ArrowException as error:
            raise UsageError(f"{self.path} cannot be read as Parquet: {error}") from None

    def _json_lines(self) -> Iterator[Chunk]:
        seen, count, stated = Counter[str](), 0, self.source.header
        self._layout: tuple[str, ...] | None = None
        kept = stated and self._names(stated)
        lines = ((number, line) for number, line in enumerate(self._lines(), 1) if line.strip())
        while some := list(itertools.islice(lines, _JSON_ROWS)):
            records = {
                number: x for number, line in some if (x := self._record(number, line)) is not None
            }
            seen.update(keys := [*itertools.chain(*records.values())])
            names, count = kept or dict.fromkeys(keys), count + len(records)
            texts = {x: [as_text(r.get(x), self.source) for r in records.values()] for x in names}
            columns = {x: Cells(pa.array(texts[x], pa.large_string()), self.source) for x in names}
            if records:
                yield Chunk(np.array([*records]), columns, self.source)
        self.problems.check()
        if seen:
            self._require_columns(kept or sorted(seen))
        self.uneven = [] if kept else [name for name in seen if seen[name] < count]

    def _record(self, number: int, line: str) -> dict[str, Any] | None:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and self.records is not None:
            self.records[number] = record
        if isinstance(record, dict) and self.source.header:
            return dict(zip(column_names(record), record.values(), strict=True))
        if isinstance(record, dict):
            self._layout = self._layout or (*record,)
            self.is_uniform &= self._layout == (*record,)
            return dict(zip(self._names(record), record.values(), strict=True))
        if self._layout is None and line.lstrip().startswith("["):
            raise self._stop(
                number, "the file is a JSON array. Write one {...} object on each line"
            )
        self.problems.add(number, "JSON Lines needs one whole {...} object on each line")
        return None

    def _sheet(self) -> Iterator[list[str]]:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            book = CalamineWorkbook.from_path(self.path)
            sheets = [x for x in map(book.get_sheet_by_name, book.sheet_names) if x.height]
        except CalamineError as error:
            raise UsageError(f"{self.path} cannot be read as a workbook: {error}.") from None
        names = listing([quote(x.name) for x in sheets], 20)
        if self.sheet is not None:
            if not (sheets := [x for x in sheets if fold(x.name) == fold(self.sheet)]):
                raise UsageError(
                    f"{self.path} has no sheet {quote(self.sheet)} with rows, but {names}."
                )
        elif sheets[1:]:
            report(
                f"{self.path}: read only its first sheet, of {names}. dataset.sheet chooses one."
            )
        for row in sheets[0].iter_rows() if sheets else ():
            whole = (int(x) if isinstance(x, float) and x.is_integer() else x for x in row)
            yield [as_text(cell, self.source) for cell in whole]

    def _under(self, grid: Grid, parts: Iterator[Numbered]) -> Iterator[Chunk]:
        first = next(parts, ((), []))
        self._require_columns(names := self._names(grid.header))
        self.separator = grid.separator if grid.separator in (";", "\t", "|") else ","
        for numbers, rows in itertools.chain([first], parts):
            flat, columns = pa.array([*itertools.chain(*rows)], pa.large_string()), {}
            for place, (name, heading) in enumerate(zip(names, grid.header, strict=True)):
                texts = flat.take(np.arange(place, len(flat), len(names)))
                cells = Cells(texts, self.source, grid.separator == ";")
                # Spreadsheets leave empty columns with no heading.
                if heading.strip() or any(cells.words):
                    columns[name] = cells
            if rows:
                yield Chunk(np.array(numbers), columns, self.source)

    def _lines(self) -> Iterator[str]:
        number, encoding = 1, self.encoding
        try:
            with xopen(self.path, "rb", threads=0) as raw:  # a byte-order mark wins
                stated = webencodings.Encoding(encoding, codecs.lookup(encoding))
                encoding = webencodings.decode(raw.read(4), stated)[1].name
            # Bad bytes are let through, and caught line by line, so that the row can be named.
            packed = xopen(self.path, "rb", threads=0)
            with io.TextIOWrapper(packed, encoding, "surrogateescape") as file:
                while line := file.readline(LONGEST_LINE):
                    if len(line) == LONGEST_LINE:
                        raise self._stop(number, f"the limit is {LONGEST_LINE:,} characters")
                    if b"\0" in line.encode():
                        problem = "it holds a NUL. Remove it, or set dataset.encoding=utf-16-le"
                        raise self._stop(number, problem)
                    yield line.lstrip("\ufeff")
                    number += 1
        except UnicodeError:
            problem = f"it is not {encoding} text. Set dataset.encoding, such as to cp1252"
            raise self._stop(number, problem) from None
        except LookupError:
            raise UsageError(f"dataset.encoding={encoding} is unknown. Try cp1252.") from None

    def _stop(self, number: int, problem: str) -> UsageError:
        self.problems.add(number, problem)
        return self.problems.error()

    def _names(self, headings: Collection[str]) -> list[str]:
        if len(set(names := column_names(headings))) < len(names):
            ((name, _),) = Counter(names).most_common(1)
            raise UsageError(
                f"{self.path} has two columns named {quote(name)}. Rename one. If the file has no "
                "header, name its columns with 'dataset.columns=[A,B]'."
            )
        if not self.headings.keys() >= {*names}:
            self.headings = dict(zip(names, map(str.strip, headings), strict=True)) | self.headings
        return names

    def _require_columns(self, names: list[str]) -> None:
        lacking = [x for x in self.needed if not {column_name(x), signed_name(x)} & {*names}]
        if absent := [*map(column_name, lacking)]:
            headless = sum(name.startswith("column_") for name in names) > len(names) / 4
            raise UsageError(
                f"{self.path} has no column {listing(absent, 20)}.{suggestion(absent[0], names)} "
                f"Its columns are {listing([*map(quote, names)], 20)}."
                + " If it has no header, name its columns with 'dataset.columns=[A,B]'."
                * headless
            )
