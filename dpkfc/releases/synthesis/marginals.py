"""`model=marginals`: a generator that is fitted to noisy counts of columns and of their pairs."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpkfc.data import Data
from dpkfc.data.storage import Array
from dpkfc.data.tables.columns import Categories, Range
from dpkfc.data.tables.formats import steps_in_one
from dpkfc.errors import UsageError
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.shares import Shares
from dpkfc.registry import models
from dpkfc.releases.single import FilledOnce
from dpkfc.releases.synthesis.grids import MOST_GROUPS, Grid
from dpkfc.releases.synthesis.measuring import ROUNDS, Mean, Measuring, released
from dpkfc.releases.synthesis.network import Conditional
from dpkfc.releases.synthesis.writing import Writer

_GAPS, _COLUMNS = 0.04, 0.22  # shares of the budget
_MOST_COLUMNS, _BLOCK = 300, 2**16
_GAP_EDGES = np.union1d(-(3 ** np.arange(11)), [0, *3 ** np.arange(11)])  # in days


class Marginals(FilledOnce):
    """Holds a network over groups of each column's codes, and the codes' shares of their groups.

    Attributes:
        anchors: for a date that is drawn as a gap, the column that it is counted from. Else -1.
        follows: [later, earlier], the pairs of dates that are hardly ever in the other order.
        edges: [factors, 2], the parent and the child of each factor, or -1 if it is unused.
    """

    anchors: Tensor
    follows: Tensor
    counts: Tensor
    groups: Tensor
    order: Tensor
    bases: Tensor
    edges: Tensor
    factors: Tensor
    units: Tensor
    predicts = False

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer, self._roles = writer, [*writer.table.columns.values()]
        if (size := len(self._roles)) > _MOST_COLUMNS:
            raise UsageError(
                f"the table has {size} columns, and model=marginals takes {_MOST_COLUMNS}. List "
                "some in dataset.ignore."
            )
        self._own_grids = [
            Grid.of_categories(role)
            if isinstance(role, Categories)
            else Grid.of_range(role, steps_in_one(writer.format(name)))  # type: ignore[arg-type]
            for name, role in writer.table.columns.items()
        ]
        codes, most = max(map(len, [Grid.of_gaps(), *self._own_grids])), len(ROUNDS) * size
        whole = {"anchors": (size,), "groups": (size, codes), "order": (size,), "edges": (most, 2)}
        for name, shape in whole.items():
            self.register_buffer(name, torch.full(shape, -1, dtype=torch.int16))
        self.register_buffer("follows", torch.zeros(size, size, dtype=torch.bool))
        real = {"counts": (size, codes), "bases": (size, MOST_GROUPS), "units": ()}
        for name, shape in (real | {"factors": (most, MOST_GROUPS, MOST_GROUPS)}).items():
            self.register_buffer(name, torch.zeros(shape))

    @property
    def _grids(self) -> list[Grid]:
        pairs = zip(self._own_grids, self.anchors.tolist(), strict=True)
        return [own if anchor < 0 else Grid.of_gaps() for own, anchor in pairs]

    def fill(self, inputs: Tensor, targets: Tensor, plan: PrivacyPlan, noisy: NoisySum) -> None:
        shares, values, names = Shares(noisy), self._values(inputs), [*self.writer.table.columns]
        self.units.fill_(units := plan.schedule.dataset_size)
        self.anchors.copy_(torch.tensor(self._anchors(values, shares)))
        codes, grids = [], self._grids
        for own, grid, anchor in zip(values, grids, self.anchors.tolist(), strict=True):
            codes.append(grid.codes(own if anchor < 0 else own - values[anchor]))
            codes[-1][~np.isnan(own) & (codes[-1] == len(grid) - 1)] = grid.bins
        exact = [np.bincount(x, minlength=len(y)) * 1.0 for x, y in zip(codes, grids, strict=True)]
        counts, noise = released(shares, exact, _COLUMNS if codes[1:] else shares.left)
        paired = shares.deviation(math.sqrt(len(codes)), ROUNDS[0] * (1 - _COLUMNS))
        margins = []
        for column, (grid, own) in enumerate(zip(grids, counts, strict=True)):
            groups = grid.groups(own := grid.cleaned(own, noise, units), paired)
            self.counts[column, : len(grid)] = torch.from_numpy(own)
            self.groups[column, : len(grid)] = torch.from_numpy(groups)
            margins.append(Mean(np.bincount(groups, own), np.bincount(groups, own > 0) * noise**2))
            codes[column] = groups.astype(np.int8)[codes[column]]
        outcome = names.index(name) if (name := self.writer.source.outcome) in names else None
        self._store(Measuring(np.stack(codes), margins, outcome, shares).network(units))

    def _values(self, features: Tensor) -> list[Array]:
        """Give each column's values, as a `Writer` takes them."""
        values = []
        for role, start in zip(self._roles, self.writer.table.starts, strict=False):
            own = features[:, start : start + role.slots + 1].cpu()
            is_range = isinstance(role, Range)
            found = own[:, 0].double().numpy() if is_range else own.argmax(1).numpy()
            found = role.unscaled(found) if isinstance(role, Range) else found
            values.append(np.where(own[:, -1].numpy() > 0, np.nan, found))
        return values

    def _anchors(self, values: list[Array], shares: Shares) -> list[int]:
        """Count a date from a fuller or an earlier one, if their gap varies less than it does."""
        dates = {
            n: x for n, x in enumerate(self._roles) if isinstance(x, Range) and x.kind == "dates"
        }
        anchors, pairs = [-1] * len(values), [*itertools.combinations(dates, 2)]
        if not pairs:
            return anchors
        filled = [np.isfinite(values[x]).sum() * 1.0 for x in dates]
        gaps = [np.histogram(np.rint(values[b] - values[a]), _GAP_EDGES)[0] * 1.0 for a, b in pairs]
        noisy, noise = released(shares, [*gaps, *filled], _GAPS)
        entropies, is_later = {}, {}
        for (a, b), counts in zip(pairs, noisy, strict=False):
            if (clear := counts * (counts > 3 * noise)).any():
                chances = clear / clear.sum()
                entropy = -chances @ np.log((chances + 1e-12) / np.diff(_GAP_EDGES))
                entropies[a, b] = entropies[b, a] = entropy
                is_later[a, b] = chances @ (_GAP_EDGES[:-1] >= 0) - 0.5
                is_later[b, a] = -is_later[a, b]
                sides = {(b, a): _GAP_EDGES[:-1] < 0, (a, b): _GAP_EDGES[:-1] > 0}
                for pair, side in sides.items():
                    is_faint = counts[side].sum() < 2 * noise * math.sqrt(side.sum())
                    is_clear = clear[~side].sum() > 20 * noise and not clear[side].any()
                    self.follows[pair] = bool(is_faint and is_clear)
        fullness = dict(zip(dates, noisy[len(pairs) :], strict=True))
        rank = {
            b: sum(is_later.get((a, b), 0) for a in dates) / 10 - fullness[b] / float(self.units)
            for b in dates
        }
        for place, b in enumerate(order := sorted(dates, key=rank.__getitem__)):
            choices = [(entropies.get((a, b), math.inf), a) for a in order[:place]]
            anchors[b] = min([(math.log(dates[b].high - dates[b].low) - 0.3, -1), *choices])[1]
        return anchors

    def _store(self, network: list[Conditional]) -> None:
        self.order.copy_(torch.tensor([x.column for x in network]))
        factors = [(p, x.column, f) for x in network for p, f in x.factors.items()]
        for own in network:
            self.bases[own.column, : len(own.base)] = torch.from_numpy(own.base)
        for place, (parent, child, factor) in enumerate(factors):
            self.edges[place] = torch.tensor([parent, child])
            self.factors[place, : len(factor), : factor.shape[1]] = torch.from_numpy(factor)

    def _network(self) -> list[Conditional]:
        bases, factors, network = self.bases.cpu().numpy(), self.factors.cpu().numpy(), []
        for column in self.order.tolist():
            size, edges = int(self.groups[column].max()) + 1, enumerate(self.edges.tolist())
            own = {parent: factors[n, :, :size] for n, (parent, x) in edges if x == column}
            network.append(Conditional(column, bases[column, :size], own))
        return network

    def values(self, rows: int, parameters: torch.Generator, generator: torch.Generator) -> Array:
        """Draw each row's groups, then a code of each group, and then a value of each code."""
        draw = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        groups, network = np.zeros((len(self._roles), rows), np.int8), self._network()
        for start, own in itertools.product(range(0, rows, _BLOCK), network):
            block = groups[:, start : start + _BLOCK]
            block[own.column] = own.draw(block, draw)
        grids, codes = self._grids, [self._codes(n, x, draw) for n, x in enumerate(groups)]
        values: list[Any] = [grid.values(x, draw) for grid, x in zip(grids, codes, strict=True)]
        anchors = self.anchors.tolist()
        while ready := [n for n, x in enumerate(anchors) if x >= 0 and anchors[x] < 0]:
            for column in ready:
                is_filled = codes[column] < len(grids[column]) - 1
                dated = self._dated(column, values[column], values[anchors[column]], draw)
                values[column], anchors[column] = np.where(is_filled, dated, np.nan), -1
        follows = self.follows.cpu()
        for later in follows.sum(1).argsort().tolist():
            for earlier in follows[later].nonzero()[:, 0].tolist():
                values[later] = np.where(
                    values[later] < values[earlier], values[earlier], values[later]
                )
        return np.stack(values, 1)

    def _codes(self, column: int, groups: Array, draw: np.random.Generator) -> Array:
        of_codes, counts = self.groups[column].cpu().numpy(), self.counts[column].cpu().double()
        codes = np.zeros(len(groups), int)
        for group in np.unique(groups):
            chances, members = counts.numpy() * (of_codes == group), groups == group
            codes[members] = draw.choice(len(chances), members.sum(), p=chances / chances.sum())
        return codes

    def _dated(self, column: int, gaps: Array, anchors: Array, draw: np.random.Generator) -> Array:
        """Add gaps to their anchors. A date without one lies anywhere in its range."""
        role: Any = self._roles[column]
        alone = draw.integers(role.low, role.high + 1, len(gaps))
        dates = np.where(np.isnan(anchors), alone, anchors + np.nan_to_num(gaps))
        return dates if role.other else dates.clip(role.low, role.high)


@models.register("marginals")
def marginals(data: Data) -> Marginals:
    """Build the generator. With `dataset.label`, that column's relations get more of the budget."""
    return Marginals(Writer.of(data, "marginals"))
