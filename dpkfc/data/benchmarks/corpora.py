"""Well-known text data sets: from their publishers' files if present, otherwise from the hub."""

import csv
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeAlias

from dpkfc.data.benchmarks.download import damaged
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
    original: Callable[[Path, str], Rows | None]  # (folder, split) -> rows, if its files are there

    def load(self, request: DataRequest, train: str, test: str | None, share: float) -> Data:
        """Read and encode the named splits. Without `test`, `share` of the rows is held out."""

        def read(split: str) -> Examples:
            rows = self.original(request.folder, split) or self._from_hub(request.folder, split)
            return texts(rows, request, f"the {split} split of {request.folder.name}")

        request = replace(request, by_position=True)
        data = assemble(read(train), read(test) if test else None, share, request)
        if data.class_names != tuple(map(str, range(self.classes))):
            raise damaged(request.folder, f"its labels are not the {self.classes} published ones")
        return replace(data, class_names=None, labels_unprotected=False).encoded_by(request.text)

    def _from_hub(self, folder: Path, split: str) -> Rows:
        for record in self.repository.records(folder, split, [*self.columns, "label"]):
            yield [record[column] for column in self.columns], record["label"]


def _table(path: Path, **dialect: Any) -> Iterator[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from (row for row in csv.reader(file, strict=True, **dialect) if any(row))
    except (OSError, UnicodeError, csv.Error) as error:
        raise damaged(path, str(error)) from None


def _glue(
    columns: tuple[str, ...], labels: tuple[str, ...], folder: Path, split: str
) -> Rows | None:
    def rows(path: Path) -> Rows:
        lines = _table(path, delimiter="\t", quoting=csv.QUOTE_NONE)
        header = next(lines, [])
        if not {*columns, "label"} <= {*header}:
            raise damaged(path, f"its header lacks one of {', '.join(columns)}, label")
        for number, line in enumerate(lines, 1):
            cells = dict(zip(header, line, strict=False))
            if len(line) != len(header) or cells["label"] not in labels:
                raise damaged(path, f"row {number} is not in GLUE's form")
            yield [cells[column] for column in columns], labels.index(cells["label"])

    path = folder / f"{'dev' if split == 'validation' else split}.tsv"
    return rows(path) if path.is_file() else None


def _ag_news(folder: Path, split: str) -> Rows | None:
    def rows(path: Path) -> Rows:
        for number, line in enumerate(_table(path), 1):
            if len(line) != 3 or line[0] not in ("1", "2", "3", "4"):
                raise damaged(path, f"row {number} is not a class, a title and a description")
            yield [f"{line[1]} {line[2]}"], int(line[0]) - 1

    return rows(path) if (path := folder / f"{split}.csv").is_file() else None


def _imdb(folder: Path, split: str) -> Rows | None:
    def files(path: Path) -> Iterator[tuple[tuple[str, ...], bytes]]:
        if path.is_dir():
            yield from ((file.parts, file.read_bytes()) for file in path.glob(f"{split}/*/*.txt"))
            return
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name.endswith(".txt") and (file := archive.extractfile(member)):
                    yield PurePosixPath(member.name).parts, file.read()

    def rows(path: Path) -> Rows:
        try:
            reviews = sorted(
                (parts[-2:], content.decode())
                for parts, content in files(path)
                if parts[-3:-1] in ((split, "neg"), (split, "pos")) and parts[-1][0] != "."
            )
        except (OSError, EOFError, UnicodeError, zlib.error, tarfile.TarError) as error:
            raise damaged(path, str(error)) from None
        yield from (([review], int(label == "pos")) for (label, _), review in reviews)

    places = (folder / "aclImdb", folder / "aclImdb_v1.tar.gz")
    return next((rows(path) for path in places if path.exists()), None)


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


_register("imdb", Corpus(Repository("stanfordnlp/imdb", "plain_text"), ("text",), 2, _imdb))
_register("ag_news", Corpus(Repository("fancyzhx/ag_news"), ("text",), 4, _ag_news))
for _name, _columns, _labels in [
    ("sst2", ("sentence",), ("0", "1")),
    ("qnli", ("question", "sentence"), ("entailment", "not_entailment")),
]:
    _corpus = Corpus(
        Repository("nyu-mll/glue", _name), _columns, 2, partial(_glue, _columns, _labels)
    )
    _register(_name, _corpus, "validation")  # GLUE's test labels are hidden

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
