"""A Bayesian network whose conditionals are fitted to the noisy counts of pairs of columns.

A column's chances given its parents are a product of one factor for each parent. So it can have
many parents, and needs no table of more than two columns.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dpkfc.data.storage import Array

Pair: TypeAlias = tuple[int, int]
_SWEEPS, _DAMPING, _TINY = 20, 0.8, 1e-9


class Conditional(NamedTuple):
    """A column's log chances [groups], and what each parent adds, [its groups, groups]."""

    column: int
    base: Array
    factors: dict[int, Array]

    def draw(self, rows: Array, draw: np.random.Generator) -> Array:
        """Draw its group in each of the `rows`, [columns, rows], whose parents are drawn."""
        logs = self.base + sum(x[rows[parent]] for parent, x in self.factors.items())
        limits = _chances(np.atleast_2d(logs)).cumsum(1)
        return (limits[:, :-1] < draw.random((rows.shape[1], 1))).sum(1)


def pair_counts(first: Array, second: Array, shape: tuple[int, int]) -> Array:
    """Count the rows by their groups in two columns."""
    cells = first.astype(np.int16) * shape[1] + second
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)


def fitted(
    order: Sequence[int],
    margins: Sequence[Array],
    pairs: Mapping[Pair, Array],
    count: int,
    draw: np.random.Generator,
) -> tuple[list[Conditional], Array]:
    """Fit each column to `count` drawn rows of those before it. Those rows are returned too."""
    rows, network = np.zeros((len(order), count), np.int8), []
    tables = {**pairs, **{(b, a): x.T for (a, b), x in pairs.items()}}
    for place, column in enumerate(order):
        own = {x: tables[x, column] for x in order[:place] if (x, column) in tables}
        network.append(conditional := _fitted(column, margins[column], own, rows))
        rows[column] = conditional.draw(rows, draw)
    return network, rows


def _fitted(column: int, margin: Array, tables: dict[int, Array], rows: Array) -> Conditional:
    """Iterative proportional fitting, over the distinct combinations of the parents."""
    base, key = np.log(margin + _TINY).astype(np.float32), np.zeros(rows.shape[1], np.uint64)
    for parent in tables:
        key = key * np.uint64(41) + rows[parent].astype(np.uint64)
    _, firsts, counts = np.unique(key, return_index=True, return_counts=True)
    groups, weights = {x: rows[x, firsts] for x in tables}, (counts / counts.sum()).astype("f4")
    members = {x: (groups[x] == np.arange(len(t))[:, None]) * weights for x, t in tables.items()}
    targets = {x: _raked(t, members[x].sum(1), margin) for x, t in tables.items()}
    factors = {x: np.zeros(t.shape, np.float32) for x, t in tables.items()}
    logs, is_alone = np.tile(base, (len(firsts), 1)), len(tables) == 1
    for _ in range(1 if is_alone else _SWEEPS):
        for parent, target in targets.items():
            change = np.log((target + _TINY) / (members[parent] @ _chances(logs) + _TINY))
            change = change.astype(np.float32) * (1 if is_alone else _DAMPING)
            factors[parent] += change
            logs += change[groups[parent]]
    return Conditional(column, base, factors)


def _raked(table: Array, rows: Array, columns: Array) -> Array:
    """Scale a table to these margins."""
    table = table / (table.sum() + _TINY) + _TINY * 1e-3
    for _ in range(40):
        table = table * (columns / table.sum(0))
        table = table * ((rows + 1e-30) / table.sum(1))[:, None]
    return table


def _chances(logs: Array) -> Array:
    chances = np.exp(logs - logs.max(1, keepdims=True))
    return chances / chances.sum(1, keepdims=True)
