"""From the files of a table to `Data`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dpkfc.data.examples import (
    Examples,
    Labels,
    Rows,
    assemble,
    divide,
    report,
    scaled_targets,
    stated_classes,
)
from dpkfc.data.holdout import Keys, combined
from dpkfc.data.labels import class_names, warn_of_blanks
from dpkfc.data.marks import rows_group
from dpkfc.data.source import Source, Written
from dpkfc.data.spelling import SYNONYMS, listing
from dpkfc.data.storage import Array, require_within, store
from dpkfc.data.tables.cells import hashes
from dpkfc.data.tables.columns import Columns, ColumnsAndText, content_of
from dpkfc.data.tables.discovery import TableDiscovery
from dpkfc.data.tables.encoding import InputEncoding, label_cells, label_rows, label_values
from dpkfc.data.tables.hints import require_header, warn_of_columns
from dpkfc.data.tables.ids import Ids
from dpkfc.data.tables.marks import TableMarks
from dpkfc.data.tables.people import has_repeated_ids, objection_to_ids
from dpkfc.data.tables.roles import Roles
from dpkfc.data.tables.rows import ROW_NUMBERS, Chunk, TableFile
from dpkfc.data.tables.rules import Rule, require_plausible
from dpkfc.data.texts.words import BagOfWords
from dpkfc.data.types import Data, DataRequest
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError
from dpkfc.options import suggestion

_UNNAMED = re.compile(r"unnamed_\d+")


@dataclass
class _Read:
    """What has been read of one file, apart from its inputs."""

    labels: Labels
    values: list[Array] = field(default_factory=list)  # the targets, unless they are classes
    contents: list[Keys] = field(default_factory=list)
    marks: TableMarks = field(default_factory=TableMarks)
    ids: dict[str, Keys] = field(default_factory=dict)  # of the users and the sites

    def keys(self) -> Keys:
        if not self.values:
            return self.labels.keys()
        keys = np.concatenate(self.contents)
        for column in np.concatenate(self.values).astype(float).T:
            keys = combined(keys, (column + 0.0).view(np.uint64))
        return keys


class TableReader:
    """Reads a training file and perhaps a test file.

    If every column has a role, the rows stream through. Otherwise their cells are kept until
    discovery has found the other roles. `ids` names the columns of the "users" and the "sites".
    """

    def __init__(
        self,
        files: Sequence[TableFile],
        stated: Roles,
        from_file: Roles,
        objective: str,
        test_share: float,
        request: DataRequest,
        ids: Mapping[str, str],
        discovers: bool = True,
    ) -> None:
        self._files, self._objective, self._share, self._request = (
            files,
            objective,
            test_share,
            request,
        )
        _require_width(Columns(stated.columns()))
        head = next(chunks := files[0].chunks())
        labels, texts = (
            tuple(map(head.name_of, x)) for x in (head.source.labels, head.source.texts)
        )
        self._ids = {kind: head.name_of(heading) for kind, heading in ids.items()}
        outcome = head.source.outcome and head.name_of(head.source.outcome)
        self._source = replace(head.source, labels=labels, texts=texts, outcome=outcome)
        earlier = from_file.without(from_file.ignore).named(head.name_of)
        earlier = earlier.model_copy(
            update={"ignore": [x for x in earlier.ignore if x not in texts]}
        )
        self._roles = roles = stated.named(head.name_of).over(earlier)
        self._has_saved_classes = stated.classes is None and roles.classes is not None
        may_have_range = labels if objective == "regression" else ()
        others = [x for x in roles.features if not (x in may_have_range and x in roles.ranges)]
        if twice := {*others, *roles.ignore} & {*labels, *texts} or {*labels} & {*texts}:
            raise UsageError(f"dataset gives {listing([*twice])} more than one role. Keep one.")
        self._known = {*roles.features, *roles.ignore, *labels, *texts}
        if objective == "density" and not (head.source.header or files[0].needed or roles.features):
            require_header(files[0], head)
        for rule in self._source.rules:
            require_plausible(Rule(rule), head)
        if not discovers:
            self._known |= head.columns.keys()
        self._unknown = self._without_role(head)
        if unused := sorted(head.columns.keys() - {*self._known, *self._unknown, ROW_NUMBERS}):
            report(f"{files[0].path}: {listing(unused)} has no heading, and is not used")
        for name in {*stated.named(head.name_of).ignore} - head.columns.keys():
            if hint := suggestion(str(name), self._unknown):  # or that column would be trained on
                raise UsageError(f"dataset.ignore names {name}, which {files[0].path} lacks.{hint}")
            if self._unknown:
                report(f"dataset.ignore names {name}, which {files[0].path} lacks")
        self._stated = {name: x for name, x in roles.columns().items() if name not in labels}
        self._head = replace(head, source=self._source)
        self._chunks: list[Iterable[Chunk]] = [
            itertools.chain([head], chunks),
            *(x.chunks() for x in files[1:]),
        ]
        for file in files[1:]:
            file.needed = [*file.needed, *roles.features, *self._unknown]
        if absent := [x for x in earlier.features if x not in head.columns]:
            raise UsageError(f"dataset.roles names {listing(absent)}, which {files[0].path} lacks.")

    def _without_role(self, chunk: Chunk) -> list[str]:
        """A column without a heading is left out, or one cell could add it to every row."""
        return sorted(x for x in chunk.columns.keys() - self._known if not _UNNAMED.fullmatch(x))

    def data(self) -> Data:
        """Encode the table or, if roles are left to discover, only number its rows."""
        label, roles, formless = next(iter(self._source.labels), None), self._roles, None
        lacks_range = self._objective == "regression" and label not in roles.ranges
        if self._objective == "density":
            formless = [x for x in (*roles.ranges, *roles.dates) if x not in roles.formats]
        if not (self._unknown or lacks_range or formless):
            if not (self._stated or self._source.texts):
                raise UsageError("no column is a feature. Take one out of dataset.ignore.")
            return self._encoded(roles)
        self._chunks = [
            list(self._checked(*pair)) for pair in zip(self._files, self._chunks, strict=True)
        ]
        warn_of_columns(self._head, self._unknown, self._objective)
        lacks_classes = self._objective == "classification" and roles.classes is None
        discovery = TableDiscovery(
            list(self._chunks[0]),
            self._unknown,
            label if lacks_range or lacks_classes else None,
            self._objective == "regression",
            roles,
            lambda found: replace(self._encoded(found), discovery=discovery),
            formless,
            has_features=bool(self._stated or self._source.texts),
        )
        return replace(self._encoded(roles, is_pending=True), discovery=discovery)

    def objection(self, is_by_row: bool) -> str | None:
        """Say why the table, once read, may not be released. `is_by_row` if its user says so."""
        file = self._files[0]
        strays = [name for name in file.uneven if name in self._unknown]
        if strays or (self._objective == "density" and not file.is_uniform):
            what = f"have the key {listing(strays)}" if strays else "have the same keys in order"
            usual = [heading for name, heading in file.headings.items() if name not in file.uneven]
            return (
                f"not all records of {file.path} {what}, and a key that only some have can give "
                f"them away. List the keys to read, as in 'dataset.columns=[{','.join(usual)}]'."
            )
        if is_by_row or not self._unknown:
            return None
        chunks, users = self._chunks[0], None
        if column := self._ids.get("users"):
            users = np.concatenate([x[column].meanings[x[column].codes] for x in chunks])
        for name in self._unknown:
            if has_repeated_ids(name, [chunk[name] for chunk in chunks], users):
                remedy = "If it is no id, give it a role, or list it in dataset.ignore."
                return objection_to_ids(f"column {name}", name, remedy)
        return None

    def _checked(self, file: TableFile, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Find before anything is spent the cells that no role could read."""
        for chunk in chunks:
            for name in self._unknown:
                cells = chunk[name]
                cells.meanings, cells.quantities  # noqa: B018 (they read every cell)
                faults = dict(itertools.islice(cells.ambiguous.items(), 1))
                faults |= dict.fromkeys(
                    np.flatnonzero(cells.nested), "it holds nested data. Ignore it"
                )
                chunk.complain(
                    file.problems, name, {k: f"in column {name}, {x}" for k, x in faults.items()}
                )
            yield chunk

    def _encoded(self, roles: Roles, is_pending: bool = False) -> Data:
        encoder = self._encoder(roles)
        read = [
            self._read(*pair, encoder, is_pending)
            for pair in zip(self._files, self._chunks, strict=True)
        ]
        data = self._with_targets(read, roles, is_pending)
        marks = [x for _, own in read for x in (rows_group([own.keys()]), *own.marks.groups())]
        other_class = self._objective == "classification" and self._source.labels[0] in roles.other
        source = self._as_written(roles) if self._objective == "density" else self._source
        signs = {name: x[-1] for name, x in self._files[0].headings.items() if x.endswith((*"+-",))}
        source = replace(source, other_class=other_class, signs=(*signs.items(),))
        data = replace(data, marks=marks, source=source)
        return data if is_pending else data.encoded_by(encoder)

    def _as_written(self, roles: Roles) -> Source:
        file, words = self._files[0], self._source.missing
        written = (
            Written(
                name,
                heading,
                tuple(map(str, roles.categories.get(name, ()))),
                roles.formats.get(name, ""),
                name == self._ids.get("users") or name in roles.serial,
                roles.empties.get(name),
            )
            for name, heading in file.headings.items()
            if not _UNNAMED.fullmatch(name)
        )
        blank = words[0] if roles.blank is None and len(words) == 1 else roles.blank or ""
        return replace(self._source, written=(*written,), separator=file.separator, blank=blank)

    def _encoder(self, roles: Roles) -> Any:
        columns = roles.columns(self._request.reach)
        table = Columns({k: x for k, x in columns.items() if k not in self._source.labels})
        _require_width(table)
        if not self._source.texts:
            return table
        if isinstance(words := self._request.text, BagOfWords) and table.columns:
            return ColumnsAndText(table, words)
        if table.columns or (self._unknown and not isinstance(words, BagOfWords)):
            raise UsageError(
                "a model that reads tokens cannot read other columns beside the text. Use "
                f"model=logreg, or list {listing([*table.columns, *self._unknown])} in "
                "dataset.ignore."
            )
        return words

    def _read(
        self, file: TableFile, chunks: Iterable[Chunk], encoder: Any, is_pending: bool
    ) -> tuple[Array, _Read]:
        read, encode = _Read(Labels(file.path)), InputEncoding(encoder, file.problems)

        ids = {kind: Ids(name, file.problems) for kind, name in self._ids.items()}

        def encoded() -> Iterator[Array]:
            for chunk in (replace(chunk, source=self._source) for chunk in chunks):
                if late := [x for x in self._without_role(chunk) if x not in self._unknown]:
                    raise UsageError(
                        f"{file.path} has columns that the first training rows lack: "
                        f"{listing(late)}. Give them a role, or list them in dataset.ignore."
                    )
                self._read_targets(chunk, file, read)
                for column in ids.values():
                    column.add(chunk)
                yield encode(chunk)

        inputs = store(encoded(), encoder.shape, encoder.dtype)
        file.problems.check()
        encode.warn()
        read.ids = {kind: column.keys() for kind, column in ids.items()}
        if is_pending:  # its number, and for the fingerprint its content under the stated roles
            stated = repr(self._roles.columns()) + repr(self._roles.classes)
            stated += f"{self._roles.blanks or ''}{self._roles.quantiles or ''}"
            contents = combined(read.keys(), hashes([stated]))
            inputs = np.stack([np.arange(len(inputs)), contents.view(np.int64)], 1)
        return inputs, read

    def _read_targets(self, chunk: Chunk, file: TableFile, read: _Read) -> None:
        """A row's key covers the columns that may be used, and not what discovery makes of them."""
        contents = np.zeros(len(chunk.rows), np.uint64)
        for name in (*self._stated, *self._unknown):
            own = content_of(name, self._stated.get(name), cells := chunk[name])
            # An empty cell adds nothing, as one row of JSON Lines can bring in a column.
            contents += np.where(own == 0, own, combined(own, hashes([name])))[cells.codes]
        for cells in map(chunk.__getitem__, self._source.texts):
            contents = combined(contents, hashes(cells.texts.to_pylist())[cells.codes])
        read.marks.add(chunk)
        read.contents.append(contents)
        if self._objective == "classification":
            may_lack = self._roles.classes is not None
            read.labels.extend(label_cells(chunk, file.problems, may_lack), contents)
        elif self._objective == "density":
            read.values.append(np.zeros((len(contents), 1), np.int64))
        elif self._objective == "regression":
            read.values.append(label_values(chunk, file.problems))
        else:
            read.values.append(label_rows(chunk, file.problems, self._several_labels()))

    def _several_labels(self) -> Sequence[str]:
        if len(labels := self._source.labels) > 1:
            return labels
        if self._roles.classes is None:
            raise UsageError(
                "dataset.objective=multilabel needs a column of 0 and 1 for each label, as in "
                "'dataset.label=[a,b]', or one column of lists together with dataset.classes."
            )
        return stated_classes(self._roles.classes)

    def _with_targets(
        self, read: list[tuple[Array, _Read]], roles: Roles, is_pending: bool
    ) -> Data:
        label, parts = next(iter(self._source.labels), ""), []
        if self._objective == "classification":
            return self._with_classes(
                [Examples(x, r.labels, **r.ids) for x, r in read], roles, is_pending
            )
        names, ends = None, None
        if self._objective == "multilabel":
            names = tuple(self._several_labels())
        elif self._objective == "regression":
            low, high = roles.ranges.get(label, (0, 1))  # which stands in until it is found
            ends = low, high
        for inputs, found in read:
            values = np.concatenate(found.values)
            targets = scaled_targets(values, ends) if ends else torch.from_numpy(values)
            targets = targets if label else targets[:, 0]
            parts.append(
                Rows(found.labels.source, inputs, targets, found.keys(), None, **found.ids)
            )
        splits = divide(parts[0], parts[1] if parts[1:] else None, self._share, self._request)
        classes = len(names) if names else 1
        return Data(
            *splits, classes, class_names=names, target_range=ends, objective=self._objective
        )

    def _with_classes(self, examples: list[Examples], roles: Roles, is_pending: bool) -> Data:
        (label,), (train, test) = self._source.labels, (*examples, None)[:2]
        assert train is not None
        is_discovered = self._has_saved_classes or (self._unknown and self._roles.classes is None)
        has_other = label in roles.other
        if self._roles.classes is None:
            _question_none(train.labels, label)
        if not (is_discovered or has_other):
            return assemble(train, test, self._share, self._request, roles.classes)
        classes = stated_classes(roles.classes or ["0", "1"], least=1)
        # A row with a rare label stays as a blank, so that the number of rows does not show it.
        others = len(classes) if has_other else IGNORED
        rows = [x.of_classes(classes, others) for x in examples]
        if not is_pending:
            warn_of_blanks(rows[0].targets, len(classes))
        names = class_names(classes, has_other)
        splits = divide(rows[0], rows[1] if test else None, self._share, self._request)
        return Data(*splits, len(names), class_names=names)


def _require_width(table: Columns) -> None:
    require_within("values an example", table.width, "the sum of buckets and categories")


def _question_none(labels: Labels, column: str) -> None:
    """Python writes an empty cell as None, but it is also a grade of severity."""
    if "none" in labels.names:
        advice = (
            "If it is a class, list it in dataset.classes. Labels that are not listed are left out."
        )
        problem = (
            f"{labels.source}: column {column} has the label 'None', which may mean that it is "
            "missing."
        )
        truths = {*SYNONYMS, "yes", "no"}
        if all(x in truths or x.isdecimal() for x in labels.names.keys() - {"none"}):
            raise UsageError(f"{problem} {advice}")
        report(f"{problem} {advice}")
