"""Read new rows by a model's schema, with the code that read its training rows."""

import contextlib
import functools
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
from dpkfc.data.images.folders import FolderReader
from dpkfc.data.images.formats import DECODERS, Decoder
from dpkfc.data.images.masks import MaskClasses
from dpkfc.data.images.walking import Walk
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
        are_pictures = self.schema.pixels and len(self.schema.stored_shape) == 3
        reads_files = are_pictures or self.schema.source.format != "picture"
        if path and path.suffix.lower() != ".npz" and reads_files:
            rows = self._files(path)
        else:
            rows = self._arrays(path, given)
        if self._masks:
            self._masks.warn()
        return rows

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

    @functools.cached_property
    def _masks(self) -> MaskClasses | None:
        has_masks = self.schema.objective == "segmentation"
        return MaskClasses(self.schema.class_names or ()) if has_masks else None

    def _files(self, path: Path) -> NewRows:
        schema, form = self.schema, self.schema.source.format
        reader = FolderReader(Walk(), decoder_of(schema))
        if self.with_targets and self._masks:
            masked = reader.masked(path, self._masks)
            rows = NewRows(masked.inputs, masked.targets)
        elif self.with_targets:
            labelled = reader.labelled(path)
            rows = NewRows(labelled.inputs, self._classes(labelled.labels))
        else:
            files = [*reader.walk.files(path, form)] if path.is_dir() else [path]
            if not files:
                suffixes = ", ".join(reader.decoder.suffixes)
                raise UsageError(f"{path} holds no files that the model reads: {suffixes}.")
            examples, home = reader.decoder.examples(files), path if path.is_dir() else path.parent
            kept = {"file": [str(files[0].relative_to(home)) for files in examples]}
            rows = NewRows(reader.stored(examples, path), kept=kept)
        reader.warn()
        if schema.pixels and schema.pixels.top != 255:
            rows.stored = rows.stored * np.float32(schema.pixels.top / 255)
        return rows

    def _arrays(self, path: Path | None, given: Any) -> NewRows:
        schema, source, where = self.schema, self.schema.source, path or "the input"
        layout = source.layout if source.any_axes or len(schema.stored_shape) == 3 else None
        size = schema.stored_shape[1:] if self._masks else ()
        if path is None:
            if self.with_targets:
                raise UsageError(
                    "to evaluate on arrays, save them with their labels in a .npz file."
                )
            rows = NewRows(arrays.stored_inputs(np.asarray(given), layout, "the input", size))
        elif not self.with_targets:
            rows = NewRows(arrays.Archive(path).inputs(layout, size))
        else:
            names = (file := arrays.Archive(path, self._masks)).pair(arrays.TEST + arrays.PLAIN)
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
                f"{where} has {'uint8 images' if are_images else 'numbers'} of shape "
                f"{rows.stored.shape[1:]}, but the model reads {kind} of shape "
                f"{schema.stored_shape}. Give examples along a first axis, in the shape and the "
                "type that it was trained on."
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


def decoder_of(schema: Schema) -> Decoder:
    """Make what reads files as a model's training files were read."""
    return DECODERS[schema.source.format](schema.source, schema.stored_shape)


def _has_header(file: TableFile) -> bool:
    """A model that was trained on a file without a header may well meet one that has it."""
    with contextlib.suppress(UsageError), warnings.catch_warnings(action="ignore"):
        return bool(next(replace(file, source=replace(file.source, header=None)).chunks()))
    return False
