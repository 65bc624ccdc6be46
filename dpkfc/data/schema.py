"""All that is public about a data set's form, apart from its rows, saved as versioned JSON."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from dpkfc.data.source import Source
from dpkfc.data.tables.columns import Columns, ColumnsAndText
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.data.texts.words import BagOfWords
from dpkfc.data.types import Data, Pixels, Split, Tokens
from dpkfc.engine.batches import Batch, tensors_of
from dpkfc.files import read_versioned, write_json

VERSION = 2
FILE = "schema.json"
KnownEncoder = Columns | ColumnsAndText | BagOfWords | Tokenized


@dataclass(frozen=True)
class Schema:
    """What a model reads and predicts.

    Attributes:
        stored_shape: of one example, before `pixels` or `encoder` turns it into the model's input.
        encoder: how a table's rows or texts are encoded.
        is_complete: false if a user's own code decodes the rows, which no file can describe.
    """

    objective: str
    classes: int
    class_names: tuple[str, ...] | None
    target_range: tuple[float, float] | None
    stored_shape: tuple[int, ...]
    pixels: Pixels | None
    tokens: Tokens | None
    encoder: KnownEncoder | None
    source: Source = field(default_factory=Source)
    is_complete: bool = True

    @classmethod
    def of(cls, data: Data) -> "Schema":
        """Take the public part of a data set."""
        targets = data.objective, data.classes, data.class_names, data.target_range
        shape = tuple(tensors_of(data.train.inputs)[0].shape[1:])
        encoder = data.encoder if isinstance(data.encoder, KnownEncoder) else None
        is_complete = bool(encoder) or not (data.decode or data.tokens)
        return cls(*targets, shape, data.pixels, data.tokens, encoder, data.source, is_complete)

    @classmethod
    def load(cls, folder: Path) -> "Schema":
        """Read a folder's `schema.json`."""
        return TypeAdapter(cls).validate_python(read_versioned(folder / FILE, VERSION, cls))

    def digest(self) -> str:
        """Hash what decides a prediction, whatever a later version adds with a default."""
        content = TypeAdapter(Schema).dump_json(self, exclude_defaults=True)
        return hashlib.sha256(content).hexdigest()

    def save(self, folder: Path, key: str = "output_root") -> None:
        """Write `schema.json` into a folder, which the config's `key` has named."""
        content = TypeAdapter(Schema).dump_python(self, mode="json")
        write_json(folder / FILE, {"format_version": VERSION} | content, key)

    def data(self, stored: Batch | None = None) -> Data:
        """Make a data set of these stored rows, or of none, from which a model can be built."""
        if stored is None:
            kind = self.encoder.dtype if self.encoder else np.uint8 if self.pixels else np.float32
            stored = torch.from_numpy(np.zeros((0, *self.stored_shape), kind))
        count = len(tensors_of(stored)[0])
        rows = Split(stored, torch.zeros(count, dtype=torch.int64))
        named = {"class_names": self.class_names, "target_range": self.target_range}
        data = Data(rows, rows, self.classes, self.pixels, objective=self.objective, **named)  # type: ignore[arg-type]
        return replace(
            data.encoded_by(self.encoder) if self.encoder else data,
            tokens=self.tokens,
            source=self.source,
        )
