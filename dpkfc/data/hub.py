"""Labelled texts or images from a data set on the Hugging Face hub."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np

from dpkfc.data.benchmarks.download import damaged
from dpkfc.data.examples import Classes, Examples, Labels, TestShare, assemble
from dpkfc.data.source import Source
from dpkfc.data.spelling import column_name, listing, quote, word
from dpkfc.data.storage import Array, store
from dpkfc.data.types import Data, DataRequest, Pixels
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.pretrained import fetched_once
from dpkfc.registry import datasets, option

Record: TypeAlias = dict[str, Any]
TrainSplit = Annotated[str, option("the split to train on")]
TestSplit = Annotated[str | None, option("the split to test on; null holds rows out")]
_CHUNK = 1024  # records


@dataclass(frozen=True)
class Repository:
    """A data set on the hub."""

    name: str
    config: str | None = None
    revision: str | None = None

    def records(self, folder: Path, split: str, columns: Sequence[str]) -> Iterator[Record]:
        """Read a split from the hub's Parquet files in `folder`, or else through `datasets`."""
        homes = [folder / (self.config or "default"), folder / "data", folder]
        files = next(filter(None, (_shards(home, split) for home in homes)), [])
        for path in files:
            yield from _parquet(path, columns)
        if not files:
            yield from self._downloaded(folder, split, columns)

    def _downloaded(self, folder: Path, split: str, columns: Sequence[str]) -> Iterator[Record]:
        """`datasets` checks what it fetches, and locks its cache against other jobs."""
        library = require("datasets", "nlp")
        library.disable_progress_bars()
        options = {"split": split, "revision": self.revision, "cache_dir": str(folder / "cache")}
        load = partial(library.load_dataset, self.name, self.config, **options)
        rows = fetched_once(self.name, (self.config, options), load)
        _require_columns(self.name, columns, rows.column_names)
        for table in rows.select_columns(list(columns)).with_format("arrow").iter(_CHUNK):
            yield from table.to_pylist()


@datasets.register("hf")
def hub(
    request: DataRequest,
    *,
    source: Annotated[str, option("the data set's id, such as stanfordnlp/imdb")],
    config: Annotated[str | None, option("its configuration")] = None,
    revision: Annotated[str | None, option("a branch or a commit")] = None,
    label: Annotated[str, option("the column to predict")] = "label",
    text: Annotated[str | None, option("a column of text")] = None,
    second_text: Annotated[str | None, option("another, for pairs")] = None,
    image: Annotated[str | None, option("a column of images")] = None,
    side: Annotated[int, option("images are stretched to this height and width", gt=0)] = 32,
    train_split: TrainSplit = "train",
    test_split: TestSplit = "test",
    test_share: TestShare = 0.2,
    classes: Classes = None,
) -> Data:
    """Read labelled texts or images from the hub."""
    if (text is None) == (image is None) or (second_text and text is None):
        raise UsageError("dataset=hf reads one kind of input. Set dataset.text or dataset.image.")
    repository = Repository(source, config, revision)
    folder = request.folder / source.replace("/", "--").strip(".")
    inputs = [column for column in (text, second_text, image) if column is not None]

    def read(split: str) -> Examples:
        records = repository.records(folder, split, [*inputs, label])
        rows = (([record[column] for column in inputs], record[label]) for record in records)
        where = f"the {split} split of {source}"
        return _images(rows, side, where) if image else texts(rows, request, where)

    data = assemble(
        read(train_split), read(test_split) if test_split else None, test_share, request, classes
    )
    data = replace(
        data, source=Source(labels=(column_name(label),), texts=tuple(map(column_name, inputs)))
    )
    return replace(data, pixels=Pixels()) if image else data.encoded_by(request.text)


def texts(rows: Iterable[tuple[Sequence[Any], Any]], request: DataRequest, where: str) -> Examples:
    """Encode (segments, label) pairs."""
    labels, encoder = Labels(where), request.text

    def encoded() -> Iterator[Array]:
        remaining = _labelled(rows, labels)
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            if odd := [x for segments in chunk for x in segments if not isinstance(x, str | None)]:
                raise UsageError(f"{where} has {quote(odd[0])} for a text. Name another column.")
            yield encoder.encode([[segment or "" for segment in segments] for segments in chunk])

    return Examples(store(encoded(), encoder.shape, encoder.dtype), labels)


def _images(rows: Iterable[tuple[Sequence[Any], Any]], side: int, where: str) -> Examples:
    from PIL import Image, ImageOps

    def decoded(cell: Any) -> Array:
        try:
            with Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]) as file:
                if file.mode.startswith(("I", "F")):
                    raise ValueError("it has more than 8 bits, which dataset=image_folder reads")
                upright = ImageOps.exif_transpose(file).convert("RGB")
        except (OSError, TypeError, KeyError, ValueError, Image.DecompressionBombError) as error:
            raise UsageError(f"{where} has an image that cannot be read: {error}.") from None
        return np.moveaxis(np.asarray(upright.resize((side, side))), 2, 0)

    labels = Labels(where)
    images = (decoded(cell) for (cell,) in _labelled(rows, labels))
    return Examples(store(images, (3, side, side), np.uint8), labels)


def _labelled(rows: Iterable[tuple[Sequence[Any], Any]], labels: Labels) -> Iterator[Sequence[Any]]:
    for inputs, label in rows:
        if (name := word(label)) in ("", "-1"):  # the hub's mark for a hidden label
            raise UsageError(
                f"{labels.source} has rows without a label. Choose another split, as in "
                "dataset.test_split=validation."
            )
        labels.append(name, inputs)
        yield inputs


def _shards(folder: Path, split: str) -> list[Path]:
    paths = [p for p in sorted(folder.glob("*.parquet")) if p.stem.partition("-")[0] == split]
    stated = {int(count) for path in paths for count in re.findall(r"-of-(\d+)", path.stem)}
    if stated - {len(paths)}:
        raise damaged(folder, f"it has {len(paths)} {split} files, whose names say {max(stated)}")
    return paths


def _parquet(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            _require_columns(path, columns, file.schema_arrow.names)
            for batch in file.iter_batches(_CHUNK, columns=list(columns)):
                yield from batch.to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, str(error).rstrip(".")) from None


def _require_columns(where: object, needed: Sequence[str], present: Sequence[str]) -> None:
    if missing := [json.dumps(name) for name in needed if name not in present]:
        raise UsageError(f"{where} has no column {missing[0]}. It has {listing(present, 20)}.")
