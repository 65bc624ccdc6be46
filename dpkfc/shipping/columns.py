"""A table as an ONNX model reads it: one number for each cell.

That is a number in its column's own unit, a date's days since 1970, or the place of a category or
a bucket. An empty cell is NaN, and a category that the model passes over is -1.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dpkfc.data.source import Source
from dpkfc.data.spelling import OPPOSITES, SYNONYMS, bucket, date_of
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells, as_text
from dpkfc.data.tables.columns import UNKNOWN, Buckets, Categories, Column, Columns, Range
from dpkfc.data.tables.rows import Chunk

_SPELLINGS = [
    *(x for alike in SYNONYMS.values() for x in alike),
    *(x for pair in OPPOSITES for side in pair for x in side),
]


class Features(nn.Module):
    """Scales, clamps and spreads one number a cell over a table's features."""

    is_range: Tensor
    ends: Tensor
    blanks: Tensor
    last: Tensor
    owners: Tensor
    slots: Tensor

    def __init__(self, table: Columns, source: Source) -> None:
        super().__init__()
        columns = [*table.columns.values()]
        ranges = [x if isinstance(x, Range) else Range(-1, 1) for x in columns]
        codes = [x for x in _cells(["", *source.missing], source).numbers if math.isfinite(x)]
        blanks = np.full(
            (len(columns), 1 + len(codes) + max(len(x.blanks) for x in ranges)), np.inf
        )
        for row, column in zip(blanks, columns, strict=True):
            if isinstance(column, Range) and column.kind == "range":
                row[: len(codes) + len(column.blanks)] = [*codes, *column.blanks]
        owners = np.repeat(np.arange(len(columns)), np.diff(table.starts))
        fixed = {
            "is_range": np.array([isinstance(x, Range) for x in columns]),
            "ends": np.array([(x.low, x.high, x.reach) for x in ranges], float).T.copy(),
            "blanks": blanks,
            "last": np.array([x.slots for x in columns], float),
            "owners": owners,
            "slots": np.arange(table.width, dtype=float) - np.array(table.starts)[owners],
        }
        for name, value in fixed.items():
            self.register_buffer(name, torch.from_numpy(value))

    def forward(self, cells: Tensor) -> Tensor:
        low, high, reach = self.ends
        is_empty = ~cells.isfinite() | (cells[..., None] == self.blanks).any(2)
        scaled = (2 * (cells - low) / (high - low) - 1).clamp(-reach, reach).float()
        slots = self.last.where(is_empty, cells.where(~self.is_range, 0))
        values = scaled.where(self.is_range & ~is_empty, 1)
        return values[:, self.owners].where(slots[:, self.owners] == self.slots, 0)


def described(name: str, column: Column, source: Source) -> dict[str, Any]:
    """Say how a column's cells become numbers, with `words` as dpkfc's own reader takes them."""
    words, about = ["", *source.missing], dict[str, Any](name=name, kind=column.kind)
    if isinstance(column, Range):
        return about | {"words": dict.fromkeys(words) | {"false": 0, "true": 1}}
    if isinstance(column, Buckets):
        return about | {"words": dict.fromkeys(words), "buckets": column.slots}
    other = len(column.listed) if column.other else UNKNOWN

    def places(keys: Sequence[Any]) -> dict[str, int | None]:
        cells = _cells([as_text(x, source) for x in keys], source)
        slots = zip(keys, column.encode(cells)[0][cells.codes].tolist(), strict=True)
        return {str(key): None if x == column.slots else x for key, x in slots if x != other}

    words = [*column.listed, *words, *_SPELLINGS]
    numbers = [x for x in _cells(words, Source(decimal="point")).numbers.tolist() if x == x]
    return about | {"words": places(words), "numbers": places(numbers), "other": other}


def made_up_rows(table: Columns, source: Source, count: int) -> tuple[Array, Array]:
    """Make up rows with empty, unknown and extreme cells, as numbers and as dpkfc stores them."""
    draw, numbers, texts = np.random.default_rng(0), [], {}
    for name, column in table.columns.items():
        choices = [(math.nan, ""), *_choices(column, source)]
        chosen = [choices[x] for x in draw.permutation(np.arange(count) % len(choices))]
        numbers.append([number for number, _ in chosen])
        texts[name] = _cells([text for _, text in chosen], source)
    stored = table.encode(Chunk(np.arange(count), texts, source), lambda *unknown: None)
    return np.array(numbers, float).T.copy(), stored


def _choices(column: Column, source: Source) -> list[tuple[float, str]]:
    if isinstance(column, Categories):
        other = len(column.listed) if column.other else UNKNOWN
        return [(other, "made up by dpkfc"), *enumerate(column.listed)]
    if isinstance(column, Buckets):
        return [(bucket(x, column.slots), x) for x in ("made", "up", "words")]
    values = column.unscaled(np.array([-1.3, -0.7, -0.2, 0.1, 0.6, 1.4])).tolist()
    if column.kind == "dates":
        return [(x // 1, date_of(x // 1)) for x in values]
    return [(x, as_text(float(x), source)) for x in (*column.blanks, *values)]


def _cells(texts: Sequence[str], source: Source) -> Cells:
    return Cells(pa.array(texts, pa.large_string()), source)
