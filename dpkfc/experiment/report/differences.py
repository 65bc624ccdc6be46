"""Differences from the baseline, paired by seed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from more_itertools import map_reduce

from dpkfc.experiment.report.cells import Cell, Panel, mean_and_deviation
from dpkfc.experiment.report.settings import (
    ACCOUNTING,
    BUDGET,
    PROBLEM,
    Settings,
    differing,
    frozen,
    only,
    shown,
    without,
)


@dataclass(frozen=True)
class Pairing:
    """A cell and its baseline, or the reason why it has none."""

    cell: Cell
    baseline: Cell | None
    why_not: str = ""

    def gains(self, metric: str) -> list[float]:
        """Subtract the baseline's metric, for each seed that both sides have."""
        ours = self.cell.by_seed(metric)
        theirs = self.baseline.by_seed(metric) if self.baseline else {}
        return [ours[seed] - theirs[seed] for seed in sorted(ours.keys() & theirs.keys())]

    @property
    def also_differs(self) -> list[str]:
        """The baseline's settings that the method does not share: a gain may be theirs."""
        if self.baseline is None:
            return []
        sides = [
            without(c.settings, ["method", "kfac", "public", *BUDGET])
            for c in (self.cell, self.baseline)
        ]
        is_private = only(self.baseline.settings, BUDGET)
        return [x for x in differing(sides) if is_private or all(x in side for side in sides)]


def interval(gains: Sequence[float]) -> tuple[float, float] | None:
    """Compute Student's two-sided 95% interval for the mean, unless the values have no spread."""
    from scipy.special import stdtrit

    mean, deviation = mean_and_deviation(gains)
    if not deviation > 1e-9:  # accuracies move in steps, so a few can be equal by chance
        return None
    half = float(stdtrit(len(gains) - 1, 0.975)) * deviation / math.sqrt(len(gains))
    return mean - half, mean + half


def pairings(panel: Panel, planned: Iterable[Settings]) -> Iterator[Pairing]:
    """Pair each private cell with the baseline's at the same budget, or with a non-private one.

    `planned` has unfinished runs too, or another variant would stand in for one that failed.
    """
    method, name = panel.view.baseline, panel.view.name_of(panel.view.baseline)
    own = [settings for settings in planned if settings.get("method") == method]
    has_budget = not own or any(only(settings, BUDGET) for settings in own)

    def target(settings: Settings) -> str:
        return frozen(only(settings, [*PROBLEM, *(BUDGET + ACCOUNTING) * has_budget]))

    deciding = {
        key: differing([without(s, ["seed", "results_version"]) for s in group])
        for key, group in map_reduce(own, target).items()
    }

    def match(cell: Cell) -> tuple[str, ...]:
        keys = [*deciding.get(target(cell.settings), []), "results_version"]
        # One noise_multiplier spends different epsilons on different schedules.
        return (
            target(cell.settings),
            cell.budget * has_budget,
            *(shown(cell.settings, key) for key in keys),
        )

    baselines = {match(cell): cell for cell in panel.cells if cell.settings["method"] == method}
    targets = {key[:2] for key in baselines}
    for cell in panel.cells:
        if cell.settings["method"] == method or not only(cell.settings, BUDGET):
            continue
        if (key := match(cell)) in baselines:
            yield Pairing(cell, baselines[key])
        elif key[:2] in targets:
            keys = ", ".join(deciding[key[0]] or ["results_version"])
            yield Pairing(cell, None, f"no finished {name} with the same {keys}")
        else:
            yield Pairing(cell, None, f"no finished {name} with this privacy target")
