"""Read the texts, prompts and chats of a file in any of a table's formats."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from dpkfc.data.tables.cells import NESTED
from dpkfc.data.tables.rows import Chunk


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


def _value(text: str) -> Any:
    if text.startswith(NESTED):
        return json.loads(text[1:])
    if text.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(text)
            if found and all(isinstance(x, dict) and x.keys() & {"role", "from"} for x in found):
                return found
    return text
