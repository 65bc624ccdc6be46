"""Read the texts, prompts and chats of a file in any of a table's formats."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa

from dpkfc.data.spelling import column_name
from dpkfc.data.tables.cells import NESTED, Cells, as_text
from dpkfc.data.tables.rows import Chunk

_MOST_KEYS = 100


def cells_of(chunk: Chunk, heading: str) -> list[Any]:
    """List a column's cells as the file has them. A chat may also be JSON inside a text."""
    cells = chunk[chunk.name_of(heading)]
    distinct = [*map(_value, cells.texts.to_pylist())]
    return [distinct[code] for code in cells.codes]


def records(chunk: Chunk, headings: Mapping[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number, and its cells under these keys."""
    columns = [cells_of(chunk, heading) for heading in headings.values()]
    for number, *cells in zip(chunk.rows.tolist(), *columns, strict=True):
        yield number, dict(zip(headings, cells, strict=True))


def with_nested_keys(chunk: Chunk) -> Chunk:
    """Give each key of a column of objects a column of its own, such as meta_user_id."""
    columns = dict(chunk.columns)
    for name, cells in chunk.columns.items():
        if not cells.match(r"^\x00\{").any():
            continue
        objects = [x if isinstance(x, dict) else {} for x in cells_of(chunk, name)]
        for key in islice(dict.fromkeys(key for x in objects for key in x), _MOST_KEYS):
            texts = pa.array(
                [as_text(x.get(key), chunk.source) for x in objects], pa.large_string()
            )
            columns.setdefault(column_name(f"{name}.{key}"), Cells(texts, chunk.source))
    return replace(chunk, columns=columns)


def _value(text: str) -> Any:
    if text.startswith(NESTED):
        return json.loads(text[1:])
    if text.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(text)
            if found and all(isinstance(x, dict) and x.keys() & {"role", "from"} for x in found):
                return found
    return text
