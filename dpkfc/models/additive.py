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

_WAVES, _PAIRED_WAVES = 24, 4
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
        fixed = {
            "places": torch.tensor([*numbers], dtype=torch.int64),
            "knots": torch.from_numpy(np.array([*numbers.values()], "f4").reshape(-1, PARTS + 1)),
            "orders": torch.arange(1.0, _WAVES + 1),
            "pairs": torch.triu_indices(paired, paired, 1),
        }
        for name, value in fixed.items():
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("trust", torch.tensor(1.0))
        # All pairs together stay about as long as all curves.
        self.pair_weight = min(0.5, math.sqrt(2 / max(paired, 1)))
        self.pair_features = self.pairs.shape[1] * _PAIRED_WAVES**2
        self.width = table.width + len(numbers) * _WAVES + self.pair_features

    def follow_noise(self, mean_noise: float) -> None:
        """Weigh the waves by what a run can learn, from its noise in the mean gradient."""
        self.trust.fill_(round(1 / (1 + _HALF_TRUST * mean_noise), 2))

    def forward(self, rows: Tensor) -> Tensor:
        values, missing = rows[:, self.places, None], rows[:, self.places + 1, None]
        ranks = ((values - self.knots[:, :-1]) / self.knots.diff()).clamp(0, 1).mean(2, True)
        waves = (math.pi * self.orders * ranks).cos() * (self._heights * (1 - missing))
        first, second = (waves[:, side, :_PAIRED_WAVES] for side in self.pairs)
        products = (self.pair_weight * first)[..., None] * second[..., None, :]
        return torch.cat([rows, waves.flatten(1), products.flatten(1)], 1)

    def pair_strengths(self, weights: Tensor) -> Tensor:
        """Measure each pair's surface under one output's weights, as a root mean square."""
        heights = self._heights[:_PAIRED_WAVES]
        blocks = weights[self.width - self.pair_features :].view(-1, _PAIRED_WAVES, _PAIRED_WAVES)
        return (blocks * heights.outer(heights)).norm(dim=(1, 2)) * self.pair_weight / 2

    @property
    def _heights(self) -> Tensor:
        return self.trust / self.orders**0.75


@models.register("additive")
def additive(data: Data) -> nn.Sequential:
    """Build curves and pairs for a table's numbers, and a line for its categories."""
    if not isinstance(data.encoder, Columns):
        raise UsageError("model=additive needs a table without a text column. Choose model=logreg.")
    curves = Curves(data.encoder)
    return nn.Sequential(curves, nn.Linear(curves.width, data.classes))
