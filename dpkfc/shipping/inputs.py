"""Read new rows by a model's schema, with the code that read its training rows."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.examples import Labels, report, scaled_targets
from dpkfc.data.images import arrays
from dpkfc.data.images import folders as images
from dpkfc.data.schema import Schema
from dpkfc.data.spelling import listing, word
from dpkfc.data.storage import Array, locate, store
from dpkfc.data.tables.encoding import (
    InputEncoding,
    label_cells,
    label_rows,
    label_values,
    table_of,
)
from dpkfc.data.tables.frames import batches_of
from dpkfc.data.tables.rows import Chunk, TableFile
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError


@dataclass
class NewRows:
    """Stored inputs, their targets if those were asked for, and cells to copy into the output.

    `unseen` has the columns whose value the model has not seen, by a row's place.
    """

    stored: Array
    targets: Tensor | None = None
    kept: dict[str, list[str]] = field(default_factory=dict)
    unseen: dict[int, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Reader:
    """Reads a file, a folder, a data frame, texts or an array.

    Attributes:
        keep: columns to copy into the output.
    """

    schema: Schema
    with_targets: bool = False
    keep: Sequence[str] = ()
    encoding: str = "utf-8"
    quotes: bool | None = None
    sheet: str | None = None

    def read(self, given: Any) -> NewRows:
        """Encode each row, in order."""
        if not self.schema.is_complete or self.schema.objective == "next_token":
            raise UsageError(
                "this model writes texts, or its rows were decoded by a plugin's own code, so "
                "dpkfc cannot predict with it. Load model.safetensors into the model yourself."
            )
        is_path = isinstance(given, str | os.PathLike)
        path = locate(os.fspath(given), folder=None) if is_path else None
        if self.schema.encoder:
            return self._table(path, given)
        if path and path.suffix.lower() != ".npz" and self.schema.pixels:
            return self._images(path)
        return self._arrays(path, given)

    def _table(self, path: Path | None, given: Any) -> NewRows:
        source, table = self.schema.source, table_of(self.schema.encoder)
        texts = source.texts if self.schema.encoder is not table else ()
        needed = [*source.labels * self.with_targets, *(table.columns if table else ()), *texts]
        file = TableFile(
            path or Path("the input"), source, [*needed, *self.keep], self.encoding, self.quotes
        )
        file.sheet = self.sheet
        if path and source.header and _has_header(file):
            file = replace(file, source=replace(source, header=None))
        chunks = file.chunks() if path else file.of_batches(batches_of(given, source, texts))
        encode, labels = InputEncoding(self.schema.encoder, file.problems, False), Labels(file.path)
        values: list[Array] = []
        kept: dict[str, list[str]] = {name: [] for name in self.keep}

        def encoded(chunks: Iterable[Chunk]) -> Iterator[Array]:
            for chunk in chunks:
                for heading, cells in ((x, chunk[chunk.name_of(x)]) for x in kept):
                    kept[heading] += cells.texts.take(cells.codes).to_pylist()
                if self.with_targets and self.schema.objective == "classification":
                    names = label_cells(chunk, file.problems, True)
                    labels.extend(names, np.zeros(len(chunk.rows), np.uint64))
                elif self.with_targets and self.schema.target_range:
                    values.append(label_values(chunk, file.problems))
                elif self.with_targets:
                    values.append(label_rows(chunk, file.problems, self.schema.class_names or ()))
                yield encode(chunk)

        assert self.schema.encoder
        stored = store(encoded(chunks), self.schema.stored_shape, self.schema.encoder.dtype)
        file.problems.check()
        for name, sign in source.signs:
            heading = file.headings.get(name, "")
            if name in needed and heading.endswith((*"+-",)) and not heading.endswith(sign):
                raise UsageError(
                    f"{file.path} has the column {heading}, and the model has learnt the one that "
                    f"ends in {sign}. Supply that one."
                )
        encode.warn()
        if not values:
            return NewRows(stored, self._classes(labels), kept, encode.unseen)
        ends, whole = self.schema.target_range, np.concatenate(values)
        targets = scaled_targets(whole, ends) if ends else torch.from_numpy(whole)
        return NewRows(stored, targets, kept, encode.unseen)

    def _images(self, path: Path) -> NewRows:
        strays, labels, schema = list[Path](), Labels(path), self.schema
        if self.with_targets:
            names, files = zip(*images.labelled_files(path, strays), strict=True)
            for name in names:
                labels.append(name, None)
        else:
            files = tuple(images.images_under(path, strays)) if path.is_dir() else (path,)
        if not files:
            raise UsageError(f"{path} holds no images.")
        if strays:
            report(f"not read, since they are no images: {listing(strays)}")
        pixels = (images.pixels_of(x, schema.stored_shape, schema.source.white, []) for x in files)
        stored = store(pixels, schema.stored_shape, np.uint8)
        if schema.pixels and schema.pixels.top != 255:
            stored = stored * np.float32(schema.pixels.top / 255)
        home = path if path.is_dir() else path.parent
        kept = {"file": [str(x.relative_to(home)) for x in files]}
        return NewRows(stored, self._classes(labels), kept)

    def _arrays(self, path: Path | None, given: Any) -> NewRows:
        schema, layout, where = self.schema, self.schema.source.layout, path or "the input"
        if path is None:
            if self.with_targets:
                raise UsageError(
                    "to evaluate on arrays, save them with their labels in a .npz file."
                )
            rows = NewRows(arrays.stored_inputs(np.asarray(given), layout, "the input"))
        elif not self.with_targets:
            rows = NewRows(arrays.Archive(path).inputs(layout))
        else:
            names = (file := arrays.Archive(path)).pair(arrays.TEST + arrays.PLAIN)
            if schema.objective == "classification":
                examples = file.examples(names, layout)
                rows = NewRows(examples.inputs, self._classes(examples.labels))
            else:
                read = file.rows(names, layout, schema.target_range)
                rows = NewRows(read.inputs, read.targets)
        are_images = rows.stored.dtype == np.uint8
        if rows.stored.shape[1:] != schema.stored_shape or are_images != bool(schema.pixels):
            kind = "uint8 images" if schema.pixels else "numbers"
            raise UsageError(
                f"{where} has examples of shape {rows.stored.shape[1:]} and type "
                f"{rows.stored.dtype}, but the model reads {kind} of shape {schema.stored_shape}."
            )
        return rows

    def _classes(self, labels: Labels) -> Tensor | None:
        if not self.with_targets:
            return None
        schema = self.schema
        names = [*map(word, schema.class_names or range(schema.classes))]
        others = schema.classes - 1 if schema.source.other_class else IGNORED
        targets = labels.targets(names, others)
        if (unknown := int((targets == IGNORED).sum())) == len(targets):
            raise UsageError(f"{labels.source} has none of the model's classes: {listing(names)}.")
        if unknown:
            report(
                f"{labels.source}: left out {unknown:,} rows whose label is none of the "
                "model's classes"
            )
        return targets


def _has_header(file: TableFile) -> bool:
    """A model that was trained on a file without a header may well meet one that has it."""
    with contextlib.suppress(UsageError), warnings.catch_warnings(action="ignore"):
        return bool(next(replace(file, source=replace(file.source, header=None)).chunks()))
    return False
