"""Features from a column of text: which hashed words occur, scaled to norm 1.

A text is stored as one bit a bucket, so none is too long.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data.own.rows import Row
from dpkfc.data.own.spelling import bucket, fold
from dpkfc.data.own.storage import Array
from dpkfc.errors import UsageError
from dpkfc.precondition.probes import Probes, draw_rows

# Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")
_LONGEST_PROBE = 256  # words


@dataclass(frozen=True)
class BagOfWords:
    """Encodes rows, decodes batches, and is a source of probes."""

    column: str
    width: int
    dtype: ClassVar[type] = np.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.width + 7) // 8,)

    def encode(self, row: Row) -> Array:
        try:
            words = set(_WORD.findall(fold(row.cells.get(self.column))))
        except UsageError as error:
            raise UsageError(f"in column {self.column}, {error}") from None
        present = np.zeros(self.width, bool)
        present[[bucket(word, self.width) for word in words]] = True
        return np.packbits(present, bitorder="little")

    def decode(self, stored: Tensor) -> Tensor:
        shifts = torch.arange(8, dtype=torch.uint8, device=stored.device)
        present = (stored[:, :, None] >> shifts & 1).flatten(1)[:, : self.width]
        return functional.normalize(present.float())

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Uniformly random words, in texts of log-uniform length."""
        for rows in draw_rows(count, count, generator):
            words = torch.randint(self.width, (len(rows), _LONGEST_PROBE), generator=generator)
            lengths = _LONGEST_PROBE ** torch.rand(len(rows), 1, generator=generator)
            words = words.where(torch.arange(_LONGEST_PROBE) < lengths, words[:, :1])
            yield (
                functional.normalize(torch.zeros(len(rows), self.width).scatter_(1, words, 1)),
                None,
            )
