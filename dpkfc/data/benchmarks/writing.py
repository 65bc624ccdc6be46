"""E2E and DART, from their authors' files: facts go in, and a sentence comes out."""

import csv
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import torch

from dpkfc.data.benchmarks.download import download, reading
from dpkfc.data.texts.chats import Piece, Template
from dpkfc.data.texts.text import writing_data, writing_encoder
from dpkfc.data.types import Data, DataRequest, Prompts, Split
from dpkfc.extras import require
from dpkfc.privacy.streams import Streams
from dpkfc.registry import datasets, option

Pair: TypeAlias = tuple[str, str]  # a source, and one reference
TestSplit = Annotated[Literal["test", "dev"], option("the file to score on; tune on dev")]
Rows = Annotated[int | None, option("a random part of the training pairs; null is all", gt=0)]
TestSources = Annotated[int | None, option("a random part of the test's sources", gt=0)]


@dataclass(frozen=True)
class Publisher:
    """Describes where a data-to-text set's files are, and how to parse them."""

    address: str
    files: Mapping[str, tuple[str, str | None]]  # by split: a name, and its SHA-256 if we know it
    parse: Callable[[str], Iterator[Pair]]

    def pairs(self, folder: Path, split: str) -> list[Pair]:
        """Read a split's (source, reference) pairs, and download its file if it is missing."""
        name, checksum = self.files[split]

        def is_intact(content: bytes) -> bool:
            if checksum:
                return hashlib.sha256(content).hexdigest() == checksum
            return bool(self._read(content))

        if not (path := folder / name).exists():
            download(path, [self.address + name], is_intact)
        with reading(path):
            return self._read(path.read_bytes())

    def _read(self, content: bytes) -> list[Pair]:
        found = list(self.parse(content.decode("utf-8-sig")))
        if not found:
            raise ValueError("it has no texts")
        return found


def _e2e(text: str) -> Iterator[Pair]:
    rows = (row for row in csv.reader(text.splitlines(keepends=True), strict=True) if any(row))
    if [name.strip().lower() for name in next(rows, [])] != ["mr", "ref"]:
        raise ValueError("its header is not mr, ref")
    for number, row in enumerate(rows, 1):
        if len(row) != 2 or not (facts := re.findall(r"\s*([^,\[]+)\[(.*?)\]", row[0])):
            raise ValueError(f"row {number} is not a list of name[value] and a reference")
        yield ", ".join(f"{name}: {value}" for name, value in facts), " ".join(row[1].split())


def _dart(text: str) -> Iterator[Pair]:
    if not isinstance(records := json.loads(text), list):
        raise ValueError("it is no list of records")
    for number, record in enumerate(records, 1):
        try:
            facts = ", ".join(": ".join(triple) for triple in record["tripleset"])
            yield from ((facts, " ".join(x["text"].split())) for x in record["annotations"])
        except (KeyError, TypeError, AttributeError):
            raise ValueError(f"record {number} lacks a tripleset or annotations") from None


E2E = Publisher(
    "https://raw.githubusercontent.com/tuetschek/e2e-dataset/master/",
    {
        "train": (
            "trainset.csv",
            "f27d48df45815288ab15619d47a79028c300fbb7f42e373668aba0b98c1d57c6",
        ),
        "dev": ("devset.csv", "fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9"),
        "test": (
            "testset_w_refs.csv",
            "edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd",
        ),
    },
    _e2e,
)
DART = Publisher(  # the files have changed under one version number, so this names a commit
    "https://raw.githubusercontent.com/Yale-LILY/dart/34b3c872da4811523e334f1631e54ca8105dffab/data/v1.1.1/",
    {
        "train": ("dart-v1.1.1-full-train.json", None),
        "dev": (
            "dart-v1.1.1-full-dev.json",
            "56606eac12baa7f0ddb81c61890f9f1a95bace4df8f8989852786358fe5d2b88",
        ),
        "test": ("dart-v1.1.1-full-test.json", None),
    },
    _dart,
)


def _register(name: str, publisher: Publisher) -> None:
    @datasets.register(name)
    def build(
        request: DataRequest,
        *,
        rows: Rows = None,
        test_split: TestSplit = "test",
        test_sources: TestSources = None,
    ) -> Data:
        encoder = writing_encoder(request, name)
        template = Template(encoder.tokenizer, encoder.length)
        for module in ("sacrebleu", "rouge_score"):  # now, and not after training
            require(module, "nlp")
        train, references = publisher.pairs(request.folder, "train"), dict[str, list[str]]()
        for source, reference in publisher.pairs(request.folder, test_split):
            references.setdefault(source, []).append(reference)
        train = [train[n] for n in _some(len(train), rows, request.split_seed)]
        sources = list(references)
        sources = [sources[n] for n in _some(len(sources), test_sources, request.split_seed)]
        test = [(source, text) for source in sources for text in references[source]]
        ids, wanted = [_prompt(template, x) for x in sources], [references[x] for x in sources]
        data = writing_data(encoder, _encoded(template, train), _encoded(template, test))
        return replace(
            data, prompts=Prompts(sources, ids, wanted, encoder.tokenizer, encoder.length)
        )


_register("e2e", E2E)
_register("dart", DART)


def _some(count: int, kept: int | None, seed: int) -> list[int]:
    generator = torch.Generator().manual_seed(Streams.create(seed).seed("part"))
    return sorted(torch.randperm(count, generator=generator)[:kept].tolist())


def _prompt(template: Template, source: str) -> list[int]:
    """At most three quarters of a row, and then the end token."""
    return [*template.start(source)[: 3 * template.length // 4 - 1], template.end]


def _encoded(template: Template, pairs: Sequence[Pair]) -> Split:
    """Only the reference and its end token have a loss."""
    rows = (
        [Piece(_prompt(template, source)), Piece([*template.plain(text), template.end], True)]
        for source, text in pairs
    )
    return Split(
        torch.from_numpy(template.stored(map(template.row, rows))), torch.zeros(len(pairs))
    )
