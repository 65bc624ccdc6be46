"""dataset=text: texts, prompts with completions, or chats, for a model that writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch

from dpkfc.data.examples import Rows, TestPath, TestShare, Unit, divide, report
from dpkfc.data.holdout import Keys, key_of
from dpkfc.data.marks import rows_group
from dpkfc.data.source import Form, Source
from dpkfc.data.spelling import Word, column_name, listing, quote
from dpkfc.data.storage import Array, locate, store
from dpkfc.data.tables.ids import Ids
from dpkfc.data.tables.people import has_repeated_ids, objection_to_ids
from dpkfc.data.tables.rows import Chunk, TableFile
from dpkfc.data.texts.chats import KEYS, Piece, RowError, Template, form_of
from dpkfc.data.texts.codes import code_line, whole_pieces
from dpkfc.data.texts.records import records, with_nested_keys
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.data.types import Data, DataRequest, Split
from dpkfc.errors import UsageError
from dpkfc.registry import datasets, option

Column = Annotated[str | None, option("its column, if that has another heading")]
_WORDS = {"text": "a text", "completion": "a prompt", "messages": "a chat", "replies": "two chats"}


@datasets.register("text")
def text_file(
    request: DataRequest,
    *,
    path: Annotated[str, option("a JSON Lines, CSV, Excel or Parquet file")],
    text: Column = None,
    prompt: Column = None,
    completion: Column = None,
    messages: Column = None,
    codes: Annotated[list[Word], option("columns that a synthetic row is written to")] = [],  # noqa: B006
    objective: Annotated[
        Literal["answers", "density"], option("density learns whole rows, for synthesis")
    ] = "answers",
    user: Annotated[str | None, option("the column that says whose a row is")] = None,
    unit: Unit = None,
    test_path: TestPath = None,
    test_share: TestShare = 0.1,
    sheet: Annotated[str | None, option("of a workbook; null is the first")] = None,
    encoding: Annotated[str, option("of a file with no byte-order mark")] = "utf-8",
    quotes: Annotated[bool | None, option('whether " encloses cells or is plain text')] = None,
) -> Data:
    """Read texts, prompts with completions, or chats."""
    encoder = writing_encoder(request, "text")
    if codes and objective != "density":
        raise UsageError("dataset.codes is for task=synthesize. Leave it out.")
    given = zip(KEYS, (messages, prompt, completion, text), strict=True)
    named = {key: heading for key, heading in given if heading}
    # A named prompt goes with the usual completion, and the other way round.
    pair = {key: key for key in ("prompt", "completion") if prompt or completion}
    headings = pair | named or {key: key for key in KEYS}
    names = tuple(map(str, codes))
    template = Template(encoder.tokenizer, encoder.length)
    reader = _Reader(template, headings, names, objective == "density", user, unit)
    needed = [*named.values(), *names]
    usual = [*KEYS, column_name(user or "user")]  # a user's id may lie inside an object
    options: dict[str, Any] = {"encoding": encoding, "quotes": quotes, "sheet": sheet}
    train, test = (
        reader.read(
            TableFile(locate(x, folder=None), Source(form="text"), needed, usual=usual, **options)
        )
        if x is not None
        else None
        for x in (path, test_path)
    )
    assert train
    assert reader.form
    kept = tuple(headings[key] for key in keys_of(reader.form))
    return replace(
        writing_data(encoder, *divide(train, test, test_share, request)),
        source=Source(
            labels=(), texts=kept, form=reader.form, codes=names, is_whole=objective == "density"
        ),
        marks=[rows_group([x.keys]) for x in (train, test) if x],
        codes=reader.codes,
        objection=reader.objection,
    )


def keys_of(form: Form) -> tuple[str, ...]:
    """List the keys that rows of this form have."""
    return (form,) if form in KEYS and form != "completion" else ("prompt", "completion")


def writing_encoder(request: DataRequest, dataset: str) -> Tokenized:
    """Return the request's encoder, and raise unless it is a tokenizer."""
    if not isinstance(request.text, Tokenized):
        raise UsageError(f"dataset={dataset} needs a model that writes, such as model=lm")
    return request.text


def writing_data(encoder: Tokenized, train: Split, test: Split) -> Data:
    """Make a data set of splits whose inputs are as `Template.stored` gives them."""

    def apart(split: Split) -> Split:
        both = torch.as_tensor(split.inputs)
        return replace(split, inputs=both[:, 0], targets=both[:, 1].long())

    tokens = replace(encoder.tokens, last=encoder.tokenizer.eos_token_id, next_token=True)
    parts = apart(train), apart(test), tokens.vocabulary
    return Data(*parts, tokens=tokens, decode=encoder.decode, encoder=encoder)


def _objection(chunks: Sequence[Chunk], users: Keys | None) -> str | None:
    """Look among the columns beside the texts for people who are in several units."""
    for name in dict.fromkeys(name for chunk in chunks for name in chunk.columns):
        if has_repeated_ids(name, [chunk[name] for chunk in chunks], users):
            return objection_to_ids(f"column {name}", name)
    return None


@dataclass
class _Reader:
    """Reads the training file, and then any test file in the same form."""

    template: Template
    headings: Mapping[str, str]
    names: tuple[str, ...]
    is_whole: bool
    user: str | None
    unit: str | None
    form: Form | None = None
    objection: str | None = None
    codes: dict[tuple[int, ...], tuple[str, ...]] = field(default_factory=dict)

    def read(self, file: TableFile) -> Rows:
        keys, cut, others, ids = list[int](), list[int](), list[Chunk](), list[Ids]()

        def encoded(chunk: Chunk) -> Iterator[tuple[list[int], list[int]]]:
            values = [x.texts.take(x.codes) for x in (chunk[chunk.name_of(n)] for n in self.names)]
            for place, (number, row) in enumerate(records(chunk, self.headings)):
                code = tuple(" ".join(column[place].as_py().split()) for column in values)
                try:
                    pieces = self._pieces(row, code)
                    yield self.template.row(pieces)
                except RowError as error:
                    file.problems.add(number, str(error))
                    continue
                keys.append(key_of([x for x in row.values() if x]))
                if self.template.cuts(pieces):
                    cut.append(number)

        def parts() -> Iterator[Array]:
            for chunk in map(with_nested_keys, file.chunks()):
                self._require_texts(file, chunk)
                if self.user and not (ids or chunk.name_of(self.user) in chunk.columns):
                    raise UsageError(
                        f"{file.path} has no column {self.user}, but "
                        f"{listing([*map(quote, chunk.columns)], 20)}. Correct dataset.user."
                    )
                if self.user:
                    ids[:] = ids or [Ids(chunk.name_of(self.user), file.problems)]
                    ids[0].add(chunk)
                read = {*map(chunk.name_of, self.headings.values())}
                rest = {name: x for name, x in chunk.columns.items() if name not in read}
                others.append(replace(chunk, columns=rest))
                yield self.template.stored(encoded(chunk))

        stored = store(parts(), (2, self.template.length), np.int32)
        if cut:
            report(
                f"{file.path}: rows that are longer than text.length={self.template.length} tokens "
                f"are cut there: {len(cut):,}, such as row {cut[0]}"
            )
        users, hashes = ids[0].keys() if ids else None, np.array(keys, np.uint64)
        if not (self.unit or self.objection):
            self.objection = _objection(others, users)
        return Rows(file.path, stored, torch.zeros(len(stored)), hashes, users=users)

    def _pieces(self, row: Mapping[str, Any], code: tuple[str, ...]) -> list[Piece]:
        self.form = self.form or form_of(row)
        if form_of(row) != self.form:
            raise RowError(
                f"it has {_WORDS[form_of(row)]}, and the first row {_WORDS[self.form]}. Give all "
                "rows one form"
            )
        if not self.is_whole:
            return self.template.pieces(row)
        pieces = whole_pieces(self.template, row, code_line(self.names, code))
        if self.names and self.codes.setdefault((*pieces[0].ids,), code) != code:
            raise RowError("the tokenizer cannot tell its codes from another row's. Respell them")
        return pieces

    def _require_texts(self, file: TableFile, chunk: Chunk) -> None:
        # A completion alone would be learnt without the prompt that has another heading.
        firsts = (column_name(x) for key, x in self.headings.items() if key != "completion")
        if not chunk.columns.keys() & firsts:
            raise UsageError(
                f"{file.path} has no column messages, prompt or text, but "
                f"{listing([*map(quote, chunk.columns)], 20)}. Name its own, as in "
                "dataset.text=NAME, or dataset.prompt=NAME dataset.completion=NAME."
            )
