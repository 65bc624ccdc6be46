"""Weigh users by their rows, as far as the noise allows, since predictions are made for rows.

A user with n rows weighs min(n, K) / K. A larger K is truer to the rows, and leaves less signal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpkfc.data.types import Data, Discovery, Split, Weighing
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.histograms import NoisyCounts, noisy_counts
from dpkfc.privacy.plan import Demand

KEY = "weighing"  # among what a run has found
_EDGES = np.unique([1, *(x << n for n in range(10) for x in (2, 3))])  # of a user's rows
_SIZES = np.sqrt(_EDGES[:-1] * (_EDGES[1:] - 1))  # that stand for the bins
_SHARE = 0.05  # of what discovery costs
_CLOSE = 0.06  # a share of rows that may be misweighed
_PRICE = 5  # of the noise in a share of the users, against a share of rows that is misweighed


@dataclass(frozen=True, eq=False)
class WeighingDiscovery(Discovery):
    """Adds a noisy histogram of the users' numbers of rows to what `others` finds, if anything."""

    data: Data
    others: Discovery | None

    @property
    def columns(self) -> Sequence[str]:
        return self.others.columns if self.others else ()

    @property
    def demand(self) -> Demand:
        columns, rounds = self.others.demand if self.others else (_SHARE, ())
        return Demand(columns, (*rounds, _SHARE))

    def run(
        self, rows: Split, units: int, stages: Sequence[NoisySum], failure: float
    ) -> dict[str, Any]:
        owners = rows.origin[0].owners if rows.origin else None  # of all rows, and not one each
        assert owners is not None
        sizes = owners.bincount().numpy().clip(max=_EDGES[-1] - 1)
        counts = np.histogram(sizes, _EDGES)[0].astype(float)
        (noisy,) = noisy_counts([counts], [1.0], stages[-1], failure)
        found = self.others.run(rows, units, stages[:-1], failure) if self.others else {}
        return found | {KEY: [*_best(noisy)]}

    def shortfall(self, found: dict[str, Any], rows: Split | None = None) -> str | None:
        return self.others.shortfall(without_weighing(found), rows) if self.others else None

    def resolve(self, found: dict[str, Any]) -> Data:
        data = self.others.resolve(without_weighing(found)) if self.others else self.data
        return replace(data, weighing=Weighing(*found.get(KEY, ())))


def without_weighing(found: dict[str, Any] | None) -> dict[str, Any]:
    """Keep the roles and labels of what a run has found."""
    return {key: value for key, value in (found or {}).items() if key != KEY}


def _best(noisy: NoisyCounts) -> Weighing:
    # A far bin stands for many rows, so one that noise alone has lifted would mislead most.
    is_high = noisy.counts > noisy.level(3)
    is_real = (is_high & np.r_[True, is_high[:-1]]) | (noisy.counts > noisy.level(5))
    if not (users := noisy.counts * is_real).any():
        return Weighing()
    limits = _EDGES[:-1, None]
    weights = users * np.minimum(_SIZES / limits, 1)  # [limits, bins]
    kept, rows = weights.sum(1), users * _SIZES
    misweighed = abs(weights / kept[:, None] - rows / rows.sum()).sum(1) / 2
    best = (misweighed.clip(_CLOSE) + _PRICE * noisy.deviation / kept).argmin()
    return Weighing(int(limits[best, 0]), float(f"{kept[best] / users.sum():.2g}"))
