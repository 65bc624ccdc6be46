"""Choose the pairs of columns that a network fits worst, measure them, and fit it again.

It is the loop of AIM (McKenna et al., arXiv 2201.12677), with many pairs in each of a few rounds.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dpkfc.data.storage import Array
from dpkfc.privacy.shares import Shares
from dpkfc.releases.synthesis.network import Conditional, Pair, fitted, pair_counts

ROUNDS = 0.42, 0.32, 0.26  # their parts of what is left of the budget
_SCORES = 0.14  # the part of a round that goes to choosing its pairs
_DRAWN = 20_000, 60_000  # rows, which stand for the network
_MOST_NEW = 3  # pairs of one column in a later round, since they say much the same
_OUTCOME = 2.5  # the weight of the outcome's pairs


def released(shares: Shares, counts: Sequence[Array], share: float) -> tuple[list[Array], float]:
    """Add noise to arrays that a row moves by at most 1 each, and give its deviation."""
    flat, sensitivity = np.concatenate([np.ravel(x) for x in counts]), math.sqrt(len(counts))
    noisy = shares.release(torch.from_numpy(flat), sensitivity, share).numpy()
    parts = np.split(noisy, np.cumsum([np.size(x) for x in counts])[:-1])
    shaped = [part.reshape(np.shape(x)) for part, x in zip(parts, counts, strict=True)]
    return shaped, shares.deviation(sensitivity, share) + 1e-6


@dataclass
class Mean:
    """Noisy counts, averaged over their measurements by their precisions."""

    counts: Array
    variance: Array | float

    def add(self, counts: Array, variance: float) -> None:
        """Take in a further measurement."""
        kept = variance / (variance + self.variance)
        self.counts, self.variance = kept * self.counts + (1 - kept) * counts, kept * self.variance


@dataclass
class Measuring:
    """Fits a network to the groups of the `real` rows, [columns, rows].

    Attributes:
        margins: each column's noisy counts.
        outcome: the column whose relations matter most.
    """

    real: Array
    margins: list[Mean]
    outcome: int | None
    shares: Shares
    _pairs: dict[Pair, Mean] = field(default_factory=dict)
    _expected: dict[Pair, Array] = field(default_factory=dict)  # before a pair was first measured

    def network(self, units: int) -> list[Conditional]:
        """Spend what is left of the budget."""
        order, draw, whole = [*range(len(self.real))], np.random.default_rng(0), self.shares.left
        count, pairs = int(np.clip(3 * units, *_DRAWN)), [*itertools.combinations(order, 2)]
        network, rows = fitted(order, self._chances(), {}, count, draw)
        for number, part in enumerate(ROUNDS if pairs else ()):
            scores = self._scores(pairs, rows, units, _SCORES * part * whole)
            chosen = self._chosen(scores, share := (1 - _SCORES) * part * whole, not number)
            order = order if number else self._order(scores)
            for pair in chosen:
                self._expected.setdefault(pair, self._counts(rows, pair) * units / count)
            self._measure(chosen, share)
            tables = {x: _cleaned(own, self._expected[x]) for x, own in self._pairs.items()}
            network, rows = fitted(order, self._chances(), tables, count, draw)
        return network

    def _shape(self, pair: Pair) -> tuple[int, int]:
        return len(self.margins[pair[0]].counts), len(self.margins[pair[1]].counts)

    def _counts(self, rows: Array, pair: Pair) -> Array:
        return pair_counts(rows[pair[0]], rows[pair[1]], self._shape(pair))

    def _chances(self) -> list[Array]:
        counts = (x.counts.clip(1e-3) for x in self.margins)
        return [x / x.sum() for x in counts]

    def _scores(
        self, pairs: list[Pair], rows: Array, units: int, share: float
    ) -> dict[Pair, float]:
        """Release how many rows the network misplaces in each pair, less what chance explains."""
        distances, chance, scale = [], [], units / rows.shape[1]
        for pair in pairs:
            expected = self._counts(rows, pair) * scale
            distances.append(abs(self._counts(self.real, pair) - expected).sum())
            chance.append(0.6 * np.sqrt(expected * (1 + scale)).sum())
        noisy = np.array(released(self.shares, distances, share)[0]) - chance
        return {
            x: y * (_OUTCOME if self.outcome in x else 1) for x, y in zip(pairs, noisy, strict=True)
        }

    def _chosen(self, scores: dict[Pair, float], share: float, is_first: bool) -> list[Pair]:
        """Take the best pairs, as long as each gains more than the noise that it adds to all."""
        size = len(self.real)
        noise = self.shares.deviation(1, share)
        cells = {x: 0.4 * noise * math.prod(self._shape(x)) for x in scores}
        ranked = sorted(scores, key=lambda x: cells[x] * math.sqrt(size) - scores[x])
        chosen, trees, taken = list[Pair](), [*range(size)], Counter[int]()
        for a, b in ranked:
            is_free = all(taken[x] < _MOST_NEW or x == self.outcome for x in (a, b))
            if trees[a] != trees[b] if is_first else is_free:
                chosen.append((a, b))
                taken.update((a, b))
                trees = [trees[a] if x == trees[b] else x for x in trees]
        gains, costs = (np.cumsum([of[x] for x in chosen[:size]]) for of in (scores, cells))
        return chosen[: 1 + np.argmax(gains - costs * np.sqrt(1 + np.arange(len(gains))))]

    def _order(self, scores: dict[Pair, float]) -> list[int]:
        """Follow the strongest relations, so that each column follows one that it is tied to."""
        ties = np.zeros((len(self.real),) * 2)
        for (a, b), score in scores.items():
            ties[a, b] = ties[b, a] = score
        order = [int(ties.sum(0).argmax()) if self.outcome is None else self.outcome]
        while rest := [x for x in range(len(ties)) if x not in order]:
            order.append(rest[ties[order].max(0)[rest].argmax()])
        return order

    def _measure(self, pairs: list[Pair], share: float) -> None:
        tables, noise = released(self.shares, [self._counts(self.real, x) for x in pairs], share)
        for pair, table in zip(pairs, tables, strict=True):
            if pair in self._pairs:
                self._pairs[pair].add(table, noise**2)
            self._pairs.setdefault(pair, Mean(table, noise**2))
            for column, axis in zip(pair, (1, 0), strict=True):
                self.margins[column].add(table.sum(axis), noise**2 * table.shape[axis])


def _cleaned(noisy: Mean, expected: Array) -> Array:
    """Shrink counts towards what was expected, and empty those that seem not to occur."""
    errors, variance = noisy.counts - expected, noisy.variance
    spread = max((errors**2 - variance).sum() / expected.sum(), 0) * expected
    spread = np.maximum(spread, errors**2 - 6 * variance)
    counts = (expected + errors * spread / (spread + variance)).clip(0)
    noise = np.sqrt(variance)
    return counts * ~((noisy.counts < 2 * noise) & (errors < -3 * noise))
