"""The fine bins of each column, and how their noisy counts are cleaned and grouped."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from dpkfc.data.storage import Array
from dpkfc.data.tables.columns import Categories, Range

MOST_GROUPS = 40
_INNER_BINS, _TAIL_BINS, _MOST_EXACT = 256, 48, 20
# Deviations by which a count must stand out: where rows are likely, and where they would surprise.
_LIKELY, _UNLIKELY = 2.0, 4.2
_BREAK = 12  # variances, by which a break between bins must lower the squared error


@dataclass(frozen=True)
class Grid:
    """Gives each cell a code. Those of the ordered bins come first, and that for missing is last.

    Attributes:
        edges: bin n holds the whole numbers of steps from edge n up to before edge n + 1.
        steps: how many of those make one unit of the column.
        levels: by how many deviations each code's count must stand out.
        breaks: the edges that no stretch of equal counts may span.
    """

    edges: Array
    steps: int
    levels: Array
    breaks: tuple[int, ...] = ()

    @classmethod
    def of_categories(cls, role: Categories) -> "Grid":
        """Give each slot its code."""
        levels = [*[_LIKELY] * len(role.listed), *[_UNLIKELY] * (1 + role.other)]
        return cls(np.zeros(1), 1, np.array(levels))

    @classmethod
    def of_range(cls, role: Range, steps: int) -> "Grid":
        """Cut a range evenly. One that was discovered gets tails, whose bins grow wider."""
        low = math.ceil(role.low * steps - 1e-6)
        end = max(low, math.floor(role.high * steps + 1e-6)) + 1
        width = math.ceil((end - low) / _INNER_BINS)
        inner = np.arange(low, end, float(width))
        tail = (width * 1.11 ** np.arange(_TAIL_BINS * role.other)).cumsum().round()
        # The low end and zero often hold many rows, and so get bins of their own.
        edges = np.unique([*low - tail, *inner, low + 1, end, *end + tail])
        edges = np.union1d(edges, [0, 1]) if edges[0] <= 0 < edges[-1] else edges
        edges = edges[edges >= 0] if low >= 0 and role.kind == "range" else edges
        is_inside = (low <= edges) & (edges < end)
        levels = np.where(is_inside, _LIKELY if role.other else _UNLIKELY - 1, _UNLIKELY)
        return cls(edges, steps, levels, (*edges.searchsorted([low, end]).tolist(),))

    @classmethod
    def of_gaps(cls) -> "Grid":
        """Cut the days between two dates. The code before the last is for a date on its own."""
        after = np.unique([*range(32), *(32 * 1.08 ** np.arange(94)).round()])
        edges = np.union1d(-after, after)
        levels = np.full(len(edges) + 1, _UNLIKELY)
        return cls(edges, 1, levels, (len(after) - 1,))

    @property
    def bins(self) -> int:
        """The number of ordered bins."""
        return len(self.edges) - 1

    def __len__(self) -> int:
        return len(self.levels)

    def codes(self, values: Array) -> Array:
        """Give values their codes."""
        if self.bins:
            places = self.edges.searchsorted(np.rint(values * self.steps), "right") - 1
            values = np.where(np.isnan(values), np.nan, places.clip(0, self.bins - 1))
        return np.nan_to_num(values, nan=len(self) - 1).astype(np.int16)

    def values(self, codes: Array, draw: np.random.Generator) -> Array:
        """Draw a value for each code."""
        if not self.bins:
            return np.where(codes == len(self) - 1, np.nan, codes)
        low, end = (self.edges[np.minimum(codes, self.bins - 1) + x] for x in (0, 1))
        drawn = np.floor(low + draw.random(len(codes)) * (end - low)) / self.steps
        return np.where(codes < self.bins, drawn, np.nan)

    def cleaned(self, noisy: Array, noise: float, rows: int) -> Array:
        """Level the stretches of bins that differ by noise alone. Empty those that are noise."""
        cuts = {*range(self.bins, len(self) + 1)}
        for start, end in itertools.pairwise(sorted({0, *self.breaks, self.bins})):
            cuts |= {start + x for x in _stretches(noisy[start:end], noise)}
        means, clarity = np.zeros((2, len(self)))
        for start, end in itertools.pairwise(sorted(cuts)):
            means[start:end] = mean = noisy[start:end].mean()
            clarity[start:end] = mean * math.sqrt(end - start) / noise
        counts = means * (clarity > self.levels)
        # Rows that are spread too thinly to stand out go where they most likely are.
        lacking, kept = rows - counts.sum(), np.count_nonzero(counts)
        is_open = (counts == 0) & (self.levels == self.levels.min())
        if is_open.any() and (not kept or lacking > _LIKELY * noise * math.sqrt(kept) + rows / 50):
            weights = is_open * (means * clarity**3 * (means > 0) + 1e-9)
            counts += max(lacking, 1) * weights / weights.sum()
        return counts if counts.any() else counts + 1

    def groups(self, counts: Array, noise: float) -> Array:
        """Join codes into groups that stand out of the `noise` of a pair's counts."""
        groups, ordered = np.full(len(self), -1), counts[: self.bins]
        if ordered.any():
            groups[: self.bins] = _cut(ordered, noise)
        for code in self.bins + np.argsort(-counts[self.bins :], kind="stable"):
            is_first = groups.max() < 0
            is_large = counts[code] > 3 * noise and groups.max() < MOST_GROUPS - 3
            if is_first or is_large or (code == len(self) - 1 and counts[code]):
                groups[code] = groups.max() + 1
        groups[(groups < 0) & (counts > 0)] = groups.max() + 1
        return np.where(groups < 0, groups[counts.argmax()], groups)


def _stretches(noisy: Array, noise: float) -> list[int]:
    """Find where the best fit of level stretches begins each, by dynamic programming."""
    sums, size = np.append(0, noisy.cumsum()), len(noisy)
    best, starts = np.zeros(size + 1), np.zeros(size + 1, int)
    for end in range(1, size + 1):
        gains = best[:end] + (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
        starts[end], best[end] = gains.argmax(), gains.max() - _BREAK * noise**2
    found = [size]
    while found[-1]:
        found.append(int(starts[found[-1]]))
    return found


def _cut(counts: Array, noise: float) -> Array:
    """Group neighbouring bins by about equal counts. A spike gets a group of its own."""
    wanted = np.clip(math.sqrt(counts.sum() / (8 * noise + 1e-9)), 3, 16)
    least = max(counts.clip(max=counts.sum() / wanted).sum() / wanted, 8 * noise)
    if np.count_nonzero(counts) <= min(_MOST_EXACT, 2 * wanted):
        least = 3 * noise + 1e-9
    groups, group, held = np.zeros(len(counts), int), 0, 0.0
    for place, count in enumerate(counts):
        is_spike = count > counts.sum() / 12 and count > least / 2
        if held >= least or ((is_spike or count >= least) and held >= least / 4):
            group, held = group + 1, 0.0
        groups[place], held = group, held + (least if is_spike else count)
    return groups.clip(max=min(group - (group and held < least / 4), MOST_GROUPS - 4))
