"""What every generator of rows offers, and the files that it writes."""

import csv
import io
from typing import Protocol

import torch
from torch import Tensor

from dpkfc.privacy.streams import Streams
from dpkfc.releases.synthesis.cells import Coding


class RowGenerator(Protocol):
    """A fitted model of a table. `units` is the number of rows or users that it was fitted to."""

    coding: Coding
    units: Tensor

    def sample(self, rows: int, parameters: torch.Generator, generator: torch.Generator) -> Tensor:
        """Draw the model's parameters from the first generator, and codes from the second."""


def synthetic_set(
    model: RowGenerator, rows: int | None, seed: int, draw: int | None = None
) -> dict[str, list[str]]:
    """Write the cells of one set, by heading. Sets with the same `draw` share their parameters."""
    parameters, generator = (
        torch.Generator().manual_seed(Streams.create(number).seed(purpose))
        for number, purpose in ((seed if draw is None else draw, "parameters"), (seed, "rows"))
    )
    codes = model.sample(rows or int(model.units), parameters, generator)
    return model.coding.cells(codes, generator)


def as_csv(cells: dict[str, list[str]], separator: str) -> str:
    """Write a set as a file."""
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerow(cells)
    writer.writerows(zip(*cells.values(), strict=True))
    return text.getvalue()
