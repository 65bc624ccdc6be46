"""Group runs. A panel is one data set and model, and a cell's runs differ in their seed alone."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from more_itertools import map_reduce
from natsort import natsort_keygen, ns

from dpkfc.experiment.report.runs import Run
from dpkfc.experiment.report.settings import (
    ACCOUNTING,
    BUDGET,
    PROBLEM,
    Settings,
    differing,
    frozen,
    labelled,
    only,
    without,
)
from dpkfc.experiment.report.view import View
from dpkfc.experiment.runs.leading import Scores, beats_constant, leading_metric, scores_of
from dpkfc.experiment.runs.metric_names import LOWER_IS_BETTER, TEXT_METRIC_NAMES, name_of
from dpkfc.privacy.rounding import format_epsilon

_natural = natsort_keygen(alg=ns.FLOAT)  # so that lr=2 comes before lr=10


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """Compute the mean and the sample deviation, which is NaN for one value."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan


@dataclass(frozen=True)
class Cell:
    """The runs that differ in their seed alone."""

    label: str  # the method, and whatever sets this variant of it apart
    settings: Settings
    runs: dict[int, Run]  # by seed
    key: str  # its label before any display name
    place: int  # in the order of the methods

    @cached_property
    def epsilon(self) -> float:
        """The target, or what was spent if there is none. Infinite without a guarantee."""
        spent = [run.result["epsilon"] for run in self.runs.values()]
        return math.inf if None in spent else float(max(self.settings.get("epsilon") or 0, *spent))

    @property
    def budget(self) -> str:
        """Its epsilon as a table shows it."""
        text = format_epsilon(self.epsilon) if math.isfinite(self.epsilon) else "no guarantee"
        noise = self.settings.get("noise_multiplier")
        return text if noise is None else f"{text} (noise {noise})"

    def by_seed(self, metric: str) -> dict[int, float]:
        """List a metric as it is shown, an accuracy in percent, for the seeds that have it."""
        values = {seed: run.result.get(metric) for seed, run in self.runs.items()}
        return {seed: scale_of(metric) * x for seed, x in values.items() if x is not None}

    def scores(self, metric: str) -> list[float]:
        """List those values without their seeds."""
        return list(self.by_seed(metric).values())


@dataclass(frozen=True)
class Panel:
    """The cells of one data set and model."""

    title: str
    heading: str  # of its figure and its table for a paper
    cells: list[Cell]  # by epsilon, and then in the order of the methods
    view: View

    @cached_property
    def metric(self) -> str:
        """The metric that its runs are compared by: the wanted one, else the leading one."""
        metric = leading_metric([scores_of(run.result) for run in self.runs], self.view.metric)
        assert metric  # a run without any is damaged
        return metric

    @property
    def runs(self) -> list[Run]:
        """The runs of all its cells."""
        return [run for cell in self.cells for run in cell.runs.values()]

    def beats_constant(self, runs: Iterable[Run], metric: str | None = None) -> bool | None:
        """Judge the mean of some runs by a metric's key, or by the panel's own on the test set."""
        split, _, name = (metric or f"test_{self.metric}").partition("_")
        return beats_constant({**self._constants[split], **_means(runs, split)}, name)

    def is_marked(self, cell: Cell, metric: str | None = None) -> bool:
        """Whether a cell is known to be no better than a constant."""
        return self.beats_constant(cell.runs.values(), metric) is False

    @cached_property
    def _constants(self) -> dict[str, Scores]:
        """By split. All its runs share their rows, so these serve earlier ones that lack them."""
        means = {split: _means(self.runs, split) for split in ("test", "validation")}
        return {
            split: {name: x for name, x in scores.items() if name.startswith("constant_")}
            for split, scores in means.items()
        }

    @property
    def sign(self) -> int:
        """1 if a higher metric is better, and -1 if a lower one is."""
        stated = self.view.lower_is_better if self.metric == self.view.metric else None
        return -1 if (self.metric in LOWER_IS_BETTER if stated is None else stated) else 1

    def trivial(self, metric: str) -> float | None:
        """The score of the best constant prediction, as it is shown, if the runs have one."""
        split, _, name = metric.partition("_")
        score = self._constants[split].get(f"constant_{name}")
        return None if score is None else scale_of(metric) * score

    @property
    def metrics(self) -> list[str]:
        """That metric's key for each split that has it, the test set first."""
        keys = f"test_{self.metric}", f"validation_{self.metric}"
        return [key for key in keys if any(cell.scores(key) for cell in self.cells)]


def _means(runs: Iterable[Run], split: str) -> Scores:
    pairs = (pair for run in runs for pair in scores_of(run.result, split).items())
    found = map_reduce(pairs, lambda pair: pair[0], lambda pair: pair[1])
    finite = {name: [x for x in values if x is not None] for name, values in found.items()}
    return {name: statistics.fmean(values) if values else None for name, values in finite.items()}


def scale_of(metric: str) -> int:
    """Say what a metric is multiplied by when it is shown."""
    return 100 if metric.endswith("accuracy") else 1


def digits_of(metric: str) -> int:
    """Say how many decimals a metric is shown with."""
    return 2 if scale_of(metric) > 1 or metric.partition("_")[2] in TEXT_METRIC_NAMES else 3


def words_of(metric: str, with_unit: bool = False) -> str:
    """Spell out a metric's key, such as test_pr_auc."""
    split, _, name = metric.partition("_")
    unit = " (%)" * (with_unit and scale_of(metric) > 1)
    return f"{split} {name_of(name)}{unit}"


def repeats(runs: Iterable[Run]) -> list[list[Run]]:
    """Group the runs that are one experiment under several ids, the newest first."""
    same = map_reduce(runs, lambda run: (frozen(run.settings), run.result["data_fingerprint"]))
    return [
        sorted(group, key=lambda run: (run.written_at, run.run_id), reverse=True)
        for group in same.values()
    ]


def panels(runs: Iterable[Run], view: View) -> list[Panel]:
    """Group finished runs, which must hold no repeats."""
    found = []
    by_name = map_reduce(runs, lambda run: (run.settings["dataset"], run.settings["model"]))
    for (dataset, model), namesakes in by_name.items():
        keys = differing([only(run.settings, PROBLEM) for run in namesakes])
        for alike in map_reduce(namesakes, lambda x: frozen(only(x.settings, PROBLEM))).values():
            problem = only(alike[0].settings, PROBLEM)
            by_data = map_reduce(alike, lambda run: run.result["data_fingerprint"])
            named = sorted({*keys, "fast"}) if problem.get("fast") else keys
            for data, members in by_data.items():
                title = labelled(
                    f"{dataset}, {model}",
                    problem | {"data": data[:8]},
                    [*named, "data"] if len(by_data) > 1 else named,
                )
                found.append(Panel(title, title, _cells(members, view), view))
    if view.title is not None:
        found = [replace(x, heading=view.title + f" ({x.title})" * (len(found) > 1)) for x in found]
    return sorted(found, key=lambda panel: _natural(panel.title))


def _cells(runs: list[Run], view: View) -> list[Cell]:
    groups = list(map_reduce(runs, lambda run: frozen(without(run.settings, ["seed"]))).values())
    # Epsilons that are accounted differently must say so, even across methods.
    accounting = differing([own for g in groups if (own := only(g[0].settings, ACCOUNTING))])
    cells = []
    for method, variants in map_reduce(groups, lambda g: str(g[0].settings["method"])).items():
        keys = differing([without(g[0].settings, ["seed", *BUDGET]) for g in variants])
        publics = {
            (g[0].settings.get("public"), g[0].settings.get("public_data")) for g in variants
        }
        if len(publics) == len(dict(publics)):
            keys = [key for key in keys if key != "public_data"]  # the name tells them apart
        for group in variants:
            settings = without(group[0].settings, ["seed"])
            label = labelled(method, settings, sorted({*keys, *(settings.keys() & accounting)}))
            name, place = view.name_of(method, label), view.place_of(method, label)
            cells.append(Cell(name, settings, {run.seed: run for run in group}, label, place))
    return sorted(cells, key=lambda cell: (cell.epsilon, cell.budget, method_order(cell)))


def method_order(cell: Cell) -> tuple[int, Any]:
    """Sort cells by their method's place, and then by name."""
    return cell.place, _natural(cell.key)
