"""What every generator of rows offers, and the files that it writes."""

import csv
import io
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.spelling import listing, quote
from dpkfc.data.storage import Array
from dpkfc.data.tables.columns import Categories
from dpkfc.data.tables.rules import Rule
from dpkfc.errors import UsageError
from dpkfc.privacy.streams import Streams
from dpkfc.releases.synthesis.writing import Writer

_LEAST_OBEYING, _BATCH = 0.002, 20_000


class RowGenerator(Protocol):
    """A fitted model of a table. `units` is the number of rows or users that it was fitted to."""

    writer: Writer
    units: Tensor

    def values(self, rows: int, parameters: torch.Generator, generator: torch.Generator) -> Array:
        """Draw the model's parameters from the first generator, and values from the second."""


def synthetic_set(
    model: RowGenerator,
    rows: int | None,
    seed: int,
    draw: int | None = None,
    rules: Sequence[str] = (),
) -> dict[str, list[str]]:
    """Write the cells of one set, by heading. Sets with the same `draw` share their parameters.

    A row that breaks one of the model's rules, or of these further ones, is drawn again.
    """
    generator = torch.Generator().manual_seed(Streams.create(seed).seed("rows"))
    shared = Streams.create(seed if draw is None else draw).seed("parameters")
    writer, rows = model.writer, rows or int(model.units)
    stated, parts, drawn = [*map(Rule, (*writer.source.rules, *rules))], list[Array](), 0
    while (kept := sum(map(len, parts))) < rows:
        if kept < _LEAST_OBEYING * drawn and drawn > _BATCH:
            raise UsageError(
                f"hardly any synthetic row obeys {listing([quote(x.text) for x in stated])}. Check "
                "that the rules agree with each other, and that their values were discovered."
            )
        drawn += (count := max(rows - kept, _BATCH * bool(drawn)))
        values = model.values(count, torch.Generator().manual_seed(shared), generator)
        parts.append(_obeying(values, stated, writer) if stated else values)
    cells = writer.cells(np.concatenate(parts)[:rows])
    return {x.heading: cells[x.name] for x in writer.source.written}


def _obeying(values: Array, rules: Sequence[Rule], writer: Writer) -> Array:
    columns = writer.table.columns
    for name, rule in ((x.defined, x) for x in rules if x.defined and x.defined in columns):
        own, role = values[:, [*columns].index(name)], columns[name]
        defined = rule.definition(writer.chunk(writer.cells(values)))
        if isinstance(role, Categories):  # a few numbers, which are kept as categories
            cells = writer.chunk({name: [f"{x:.12g}" for x in defined]})[name]
            slots = role.encode(cells)[0][cells.codes]
            is_listed = (slots >= 0) & (slots < len(role.listed))
            defined = np.where(np.isnan(defined), np.nan, slots * is_listed)  # or the rule drops it
        np.copyto(own, defined, where=~np.isnan(defined + own))
    rows = writer.chunk(writer.cells(values))
    return values[np.min([rule.truths(rows) for rule in rules], 0) > 0]


def as_csv(cells: dict[str, list[str]], separator: str) -> str:
    """Write a set as a file."""
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerow(cells)
    writer.writerows(zip(*cells.values(), strict=True))
    return text.getvalue()
