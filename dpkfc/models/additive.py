"""A curve for each number of a table, and a surface for each pair of them, under a linear layer.

A number's rank r gives the waves cos(pi k r) / k^0.75, so noise falls mostly on the smooth ones.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from dpkfc.data import Data
from dpkfc.data.tables.columns import PARTS, Columns, Range
from dpkfc.errors import UsageError
from dpkfc.registry import models

_MOST_WAVES, _PAIRED_WAVES = 24, 4
_ALL_WAVES = 600  # of a wide table, whose finer ones the noise would drown
_MOST_PAIRED = 16  # numbers, past which their pairs cost more than they give
_HALF_TRUST = 1500  # N mu, at which the waves get half their weight


class Curves(nn.Module):
    """Adds waves, and the products of two columns' first waves, to a table's features.

    Attributes:
        trust: the weight of the waves. At 0 the model is a line.
    """

    trust: Tensor
    places: Tensor
    knots: Tensor
    orders: Tensor
    pairs: Tensor

    def __init__(self, table: Columns) -> None:
        super().__init__()
        columns = zip(table.starts, table.columns.values(), strict=False)
        numbers = {start: x.knots() for start, x in columns if isinstance(x, Range)}
        paired = len(numbers) * (len(numbers) <= _MOST_PAIRED)
        waves = min(_MOST_WAVES, max(_PAIRED_WAVES, _ALL_WAVES // max(len(numbers), 1)))
        fixed = {
            "places": torch.tensor([*numbers], dtype=torch.int64),
            "knots": torch.from_numpy(np.array([*numbers.values()], "f4").reshape(-1, PARTS + 1)),
            "orders": torch.arange(1.0, waves + 1),
            "pairs": torch.triu_indices(paired, paired, 1),
        }
        for name, value in fixed.items():
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("trust", torch.tensor(1.0))
        # All pairs together stay about as long as all curves.
        self.pair_weight = min(0.5, math.sqrt(2 / max(paired, 1)))
        self.widths = [table.width, len(numbers) * waves, self.pairs.shape[1] * _PAIRED_WAVES**2]

    def follow_noise(self, mean_noise: float) -> None:
        """Weigh the waves by what a run can learn, from its noise in the mean gradient."""
        self.trust.fill_(round(1 / (1 + _HALF_TRUST * mean_noise), 2))

    def forward(self, rows: Tensor) -> Tensor:
        waves = self.waves(rows[:, self.places]) * (1 - rows[:, self.places + 1, None])
        first, second = (waves[:, side, :_PAIRED_WAVES] for side in self.pairs)
        products = (self.pair_weight * first)[..., None] * second[..., None, :]
        return torch.cat([rows, waves.flatten(1), products.flatten(1)], 1)

    def waves(self, values: Tensor) -> Tensor:
        """Turn scaled values [rows, numbers] into their waves [rows, numbers, orders]."""
        parts = (values[..., None] - self.knots[:, :-1]) / self.knots.diff()
        ranks = parts.clamp(0, 1).mean(2, keepdim=True)
        return (math.pi * self.orders * ranks).cos() * (self.trust / self.orders**0.75)

    def curves(self, values: Tensor, weights: Tensor) -> Tensor:
        """Evaluate each number's curve at `values`, as [numbers, outputs, rows]."""
        line, waved, _ = weights.split(self.widths, 1)
        waved = waved.view(len(weights), len(self.places), len(self.orders))
        straight = torch.einsum("rn,on->nor", values, line[:, self.places])
        return straight + torch.einsum("rnk,onk->nor", self.waves(values), waved)

    def surfaces(self, values: Tensor, weights: Tensor) -> Tensor:
        """Evaluate each pair's surface on the grid of `values`, as [pairs, outputs, rows, rows]."""
        first, second = (self.waves(values)[:, side, :_PAIRED_WAVES] for side in self.pairs)
        shape = len(weights), self.pairs.shape[1], _PAIRED_WAVES, _PAIRED_WAVES
        blocks = weights.split(self.widths, 1)[2].reshape(shape)
        return self.pair_weight * torch.einsum("rpk,opkl,spl->pors", first, blocks, second)


@models.register("additive")
def additive(data: Data) -> nn.Sequential:
    """Build curves and pairs for a table's numbers, and a line for its categories."""
    if not isinstance(data.encoder, Columns):
        raise UsageError("model=additive needs a table without a text column. Choose model=logreg.")
    curves = Curves(data.encoder)
    return nn.Sequential(curves, nn.Linear(sum(curves.widths), data.classes))
