"""Well-known text data sets: from their publishers' files if present, otherwise from the hub."""

import csv
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeAlias

from dpkfc.data.benchmarks.download import damaged, reading
from dpkfc.data.examples import Examples, TestShare, assemble
from dpkfc.data.hub import Repository, TestSplit, TrainSplit, texts
from dpkfc.data.spelling import bucket
from dpkfc.data.types import Data, DataRequest
from dpkfc.registry import datasets, option

Rows: TypeAlias = Iterator[tuple[Sequence[Any], Any]]  # (segments, label)


@dataclass(frozen=True)
class Corpus:
    """Describes a labelled text data set, and how to read it from files or from the hub."""

    repository: Repository
    columns: tuple[str, ...]
    classes: int
    files: Callable[[str], list[str]]  # a split -> the names that the publisher's file may have
    parse: Callable[[Path, str], Rows]  # (that file, the split) -> rows

    def load(self, request: DataRequest, train: str, test: str | None, share: float) -> Data:
        """Read and encode the named splits. Without `test`, `share` of the rows is held out."""

        def read(split: str) -> Examples:
            rows = self._rows(request.folder, split)
            return texts(rows, request, f"the {split} split of {request.folder.name}")

        request = replace(request, by_position=True)
        data = assemble(read(train), read(test) if test else None, share, request)
        if data.class_names != tuple(map(str, range(self.classes))):
            raise damaged(request.folder, f"its labels are not the {self.classes} published ones")
        return replace(data, class_names=None, labels_unprotected=False).encoded_by(request.text)

    def _rows(self, folder: Path, split: str) -> Rows:
        for path in (folder / name for name in self.files(split)):
            if path.exists():
                with reading(path):
                    yield from self.parse(path, split)
                return
        for record in self.repository.records(folder, split, [*self.columns, "label"]):
            yield [record[column] for column in self.columns], record["label"]


def _table(path: Path, **dialect: Any) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from (row for row in csv.reader(file, strict=True, **dialect) if any(row))


def _glue(name: str, columns: tuple[str, ...], labels: tuple[str, ...]) -> Corpus:
    def files(split: str) -> list[str]:
        return ["dev.tsv" if split == "validation" else f"{split}.tsv"]

    def parse(path: Path, split: str) -> Rows:
        lines = _table(path, delimiter="\t", quoting=csv.QUOTE_NONE)
        header = next(lines, [])
        if not {*columns, "label"} <= {*header}:
            raise ValueError(f"its header lacks one of {', '.join(columns)}, label")
        for number, line in enumerate(lines, 1):
            cells = dict(zip(header, line, strict=False))
            if len(line) != len(header) or cells["label"] not in labels:
                raise ValueError(f"row {number} is not in GLUE's form")
            yield [cells[column] for column in columns], labels.index(cells["label"])

    return Corpus(Repository("nyu-mll/glue", name), columns, 2, files, parse)


def _ag_news(path: Path, split: str) -> Rows:
    for number, line in enumerate(_table(path), 1):
        if len(line) != 3 or line[0] not in ("1", "2", "3", "4"):
            raise ValueError(f"row {number} is not a class, a title and a description")
        yield [f"{line[1]} {line[2]}"], int(line[0]) - 1


def _imdb(path: Path, split: str) -> Rows:
    def files() -> Iterator[tuple[tuple[str, ...], bytes]]:
        if path.is_dir():
            yield from ((file.parts, file.read_bytes()) for file in path.glob(f"{split}/*/*.txt"))
            return
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name.endswith(".txt") and (file := archive.extractfile(member)):
                    yield PurePosixPath(member.name).parts, file.read()

    reviews = sorted(
        (parts[-2:], content.decode())
        for parts, content in files()
        if parts[-3:-1] in ((split, "neg"), (split, "pos")) and parts[-1][0] != "."
    )
    yield from (([review], int(label == "pos")) for (label, _), review in reviews)


def _register(name: str, corpus: Corpus, labelled_test: str = "test") -> None:
    @datasets.register(name)
    def build(
        request: DataRequest,
        *,
        train_split: TrainSplit = "train",
        test_split: TestSplit = labelled_test,
        test_share: TestShare = 0.2,
    ) -> Data:
        return corpus.load(request, train_split, test_split, test_share)


_IMDB, _AG_NEWS = Repository("stanfordnlp/imdb", "plain_text"), Repository("fancyzhx/ag_news")
_register("imdb", Corpus(_IMDB, ("text",), 2, lambda _: ["aclImdb", "aclImdb_v1.tar.gz"], _imdb))
_register("ag_news", Corpus(_AG_NEWS, ("text",), 4, lambda split: [f"{split}.csv"], _ag_news))
for _name, _columns, _labels in [
    ("sst2", ("sentence",), ("0", "1")),
    ("qnli", ("question", "sentence"), ("entailment", "not_entailment")),
]:
    _register(_name, _glue(_name, _columns, _labels), "validation")  # GLUE's test labels are hidden

STACKOVERFLOW = Repository(
    "mteb/stackoverflowdupquestions-reranking", revision="e185fbe320c72810689fc5848eb6114e1ef5ec69"
)


@datasets.register("stackoverflow")
def stackoverflow(
    request: DataRequest,
    *,
    rows: Annotated[int | None, option("queries to train on; null is all", gt=1)] = None,
) -> Data:
    """Load StackOverflow's duplicate questions, as pairs that are duplicates or are not.

    There is one row a query, so that a query is the unit of privacy. Its hash picks the label.
    """

    def pairs(split: str, most: int | None) -> Rows:
        records = STACKOVERFLOW.records(request.folder, split, ["query", "positive", "negative"])
        for index, record in enumerate(records):
            if index == most:
                return
            label = bucket(str(record["query"]), 2)
            if candidates := record["positive" if label else "negative"]:
                first = candidates if isinstance(candidates, str) else candidates[0]
                yield [record["query"], first], label

    train, test = (
        texts(pairs(split, most), request, f"the {split} split of stackoverflow")
        for split, most in (("train", rows), ("test", None))
    )
    data = assemble(train, test, 0, request)
    return replace(data, class_names=None, labels_unprotected=False).encoded_by(request.text)
