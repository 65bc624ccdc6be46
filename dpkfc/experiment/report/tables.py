"""What the tables say, as plain text that each format then escapes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from dpkfc.escape import plain
from dpkfc.experiment.report.cells import (
    Cell,
    Panel,
    digits_of,
    mean_and_deviation,
    scale_of,
    words_of,
)
from dpkfc.experiment.report.comparison import Comparison
from dpkfc.experiment.report.differences import Pairing, interval
from dpkfc.experiment.report.published import published
from dpkfc.experiment.report.settings import ACCOUNTING, differing, labelled, only, shown
from dpkfc.experiment.runs.leading import NO_BETTER
from dpkfc.experiment.runs.metric_names import TEXT_METRIC_NAMES
from dpkfc.terminal import print_table

MINUS = "\N{MINUS SIGN}"


_FURTHER = (*TEXT_METRIC_NAMES, "accuracy", "balanced_accuracy", "auc", "log_loss", "mae", "r2")
_COEFFICIENTS, _COMMANDS = 25, 20


@dataclass(frozen=True)
class Table:
    """A table of plain text."""

    title: str
    caption: str
    header: list[str]
    alignment: str  # l or r for each column
    rows: list[list[str]]

    def starts_group(self, index: int) -> bool:
        """Whether a row's first cell differs from the one above."""
        return index > 0 and self.rows[index][0] != self.rows[index - 1][0]


def panel_tables(panel: Panel, comparison: Comparison) -> list[Table]:
    """Make a panel's summary, and its differences from the baseline."""
    paired = comparison.pairings(panel)
    return [summary_table(panel), *([_difference_table(panel, paired)] if paired else [])]


def summary_table(panel: Panel) -> Table:
    """Give each cell's mean and deviation."""
    cells = panel.cells
    names = {metric: words_of(metric, True) for metric in panel.metrics}
    for key in (f"test_{name}" for name in _FURTHER):
        repeats = key == "test_balanced_accuracy" and panel.metric == "accuracy"
        if not repeats and any(cell.scores(key) for cell in cells):
            names.setdefault(key, words_of(key, True).removeprefix("test "))
    columns = {"n": [str(len(cell.runs)) for cell in cells]}
    for key, name in names.items():
        columns[name] = [spread(cell.scores(key), digits_of(key)) for cell in cells]
    caption = (
        f"{metric_title(panel)} as mean ± sample deviation over n seeds{shared_accounting(panel)}."
    )
    if kinds := {
        f"privacy={shown(cell.settings, 'privacy')}"
        for cell in cells
        if any(run.result.get("adjacency") == "zero-out" for run in cell.runs.values())
    }:
        caption += f" Epsilon is for zero-out neighbours under {', '.join(sorted(kinds))}."
    if any(figures := [published(cell) for cell in cells]):
        columns["published (%)"] = [f"{x:.1f}" if x else "" for x in figures]
        caption += " Published accuracies are the DP-KFC paper's, under its own settings and data."
    if any(notes := [_shortfall(panel, cell, names) for cell in cells]):
        columns["note"] = notes
    table = _cell_table(panel.title, caption, cells, columns)
    constants = {
        name: spread([score], digits_of(key))
        for key, name in names.items()
        if (score := panel.trivial(key)) is not None
    }
    last = ["", "a constant", *(constants.get(name, "") for name in columns)]
    return replace(table, rows=[*table.rows, last]) if constants else table


def _shortfall(panel: Panel, cell: Cell, metrics: Iterable[str]) -> str:
    """A model that ranks well may still predict a single class, so each metric is judged."""
    if panel.is_marked(cell):
        return NO_BETTER
    known = (x for x in metrics if x.startswith("test_") and panel.trivial(x) is not None)
    failed = [x for x in known if cell.scores(x) and panel.is_marked(cell, x)]
    names = ", ".join(words_of(x).removeprefix("test ") for x in failed)
    return names and f"a constant matches or beats its {names}"


def show(table: Table) -> None:
    """Print a table under its title, in ASCII, which every locale can print."""
    print(plain(table.title))
    rows = ([plain(x).replace("±", "+/-").replace(MINUS, "-") for x in row] for row in table.rows)
    print_table(table.header, rows)
    print()


def _cell_table(
    title: str, caption: str, cells: list[Cell], columns: dict[str, list[str]]
) -> Table:
    """A row for each cell: its budget, its label, and its entry in each of the columns."""
    alignment = "ll" + "".join("l" if name == "note" else "r" for name in columns)
    rows = [[x.budget, x.label, *row] for x, *row in zip(cells, *columns.values(), strict=True)]
    return Table(title, caption, ["epsilon", "method", *columns], alignment, rows)


def audit_tables(comparison: Comparison) -> list[Table]:
    """List the audits in one table, or in none if there are none."""
    rows = [
        [
            audit.name,
            "none" if record.epsilon_claimed is None else f"{record.epsilon_claimed:.3g}",
            f"{record.epsilon_lower_bound:.3g}",
            f"{100 * record.confidence:g}%",
            record.verdict.partition(":")[0],
        ]
        for audit in comparison.audits
        if (record := audit.record)
    ]
    header = ["audit", "epsilon claimed", "lower bound", "confidence", "verdict"]
    caption = "An audit can refute a claim, and never prove one."
    return [Table("Audits", caption, header, "lrrrl", rows)] if rows else []


def coefficient_tables(comparison: Comparison) -> list[Table]:
    """List the largest coefficients of one linear model in each panel that has one."""
    tables = []
    for panel in comparison.panels:
        if run := next((run for run in panel.runs if run.details.get("coefficients")), None):
            rows = [
                [
                    x["output"],
                    x["feature"],
                    f"{x['effect']:+.3g}",
                    f"{x['per_unit']:+.3g}" if x["per_unit"] else "",
                ]
                for x in run.details["coefficients"][:_COEFFICIENTS]
            ]
            caption = (
                f"The largest coefficients of {run.run_id}, in log odds or in the label's unit. A "
                "number's effect is over its whole range, and a category's is against the mean of "
                "its column. They carry noise, and have no intervals."
            )
            header = ["output", "feature", "effect", "for one unit"]
            tables.append(Table(f"Coefficients: {panel.title}", caption, header, "llrr", rows))
    return tables


def origin_tables(comparison: Comparison) -> list[Table]:
    """List the commands that made the counted runs, and the settings that each method's share."""
    runs = [run for run in comparison.runs if run.run_id in comparison.counted]
    commands = Counter(run.command for run in runs if run.command)
    by_method = map_reduce(runs, lambda run: str(run.settings["method"]), lambda run: run.settings)
    users = defaultdict(list)
    for method, group in sorted(by_method.items()):
        for key in group[0].keys() - {*differing(group), "method", "results_version"}:
            users[key, shown(group[0], key)].append(method)
    shared = [
        [*setting, "all" if len(methods) == len(by_method) else ", ".join(methods)]
        for setting, methods in sorted(users.items())
    ]
    tables = [
        Table(
            "Commands and settings",
            "The commands that made these runs, without the folders in their paths.",
            ["command", "runs"],
            "lr",
            [[command, str(count)] for command, count in commands.most_common(_COMMANDS)],
        ),
        Table(
            "Commands and settings",
            "The settings that all runs of a method share. Each run's config.yaml has the others.",
            ["key", "value", "methods"],
            "lll",
            shared,
        ),
    ]
    return [table for table in tables if table.rows]


def flag_table(comparison: Comparison) -> Table:
    """List the runs that are missing or flagged."""
    return Table(
        "Missing and flagged",
        "Only finished runs are in the tables and figures.",
        ["flag", "run or cell", "reason"],
        "lll",
        sorted([flag.kind, flag.subject, flag.reason] for flag in comparison.flags),
    )


def _difference_table(panel: Panel, paired: list[Pairing]) -> Table:
    metrics = panel.metrics
    baseline, word = panel.view.name_of(panel.view.baseline), "gain" if panel.sign > 0 else "change"
    columns = {"pairs": [str(len(pair.gains(metrics[0]))) for pair in paired]}
    for metric in metrics:
        gains = [_gain(pair.gains(metric), digits_of(metric)) for pair in paired]
        columns[f"{metric.partition('_')[0]} {word}"] = gains
    if any(notes := [_note(panel, pair, baseline) for pair in paired]):
        columns["note"] = notes
    unit = " in percentage points" * (scale_of(panel.metric) > 1)
    caption = (
        f"{metric_title(panel)} minus that of {baseline}{unit}, paired by seed, with 95% t "
        "intervals that are not adjusted for the number of comparisons."
    ) + " Lower is better." * (panel.sign < 0)
    return _cell_table(panel.title, caption, [pair.cell for pair in paired], columns)


def _note(panel: Panel, pair: Pairing, baseline: str) -> str:
    if pair.baseline is None:
        return pair.why_not
    notes, metric = [], panel.metrics[0]
    if keys := pair.also_differs:
        notes.append(labelled(f"against {baseline}", pair.baseline.settings, keys))
    marked = [x.label for x in (pair.cell, pair.baseline) if panel.is_marked(x)]
    if not (count := len(pair.gains(metric))):
        notes.append(f"no seed shared with {baseline}")
    elif marked:
        notes.append(f"{'both are' if marked[1:] else f'{marked[0]} is'} {NO_BETTER}")
    elif count == 1:
        notes.append("one pair, so no interval")
    elif interval(pair.gains(metric)) is None:
        notes.append(f"all {count} differences are equal, so no interval; add seeds")
    return "; ".join(notes)


def shared_accounting(panel: Panel) -> str:
    """Word the delta and the accountant, if all cells share them. Else they are in the labels."""
    private = [only(cell.settings, ACCOUNTING) for cell in panel.cells if cell.epsilon < math.inf]
    return "".join(
        f"; {key.rpartition('.')[2]} {shown(private[0], key)}"
        for key in ("delta", "privacy.accountant")
        if private and key in private[0] and key not in differing(private)
    )


def metric_title(panel: Panel) -> str:
    """Name a panel's metric at the start of a sentence."""
    name = words_of(panel.metrics[0]).partition(" ")[2]
    return name[0].upper() + name[1:]


def spread(values: Sequence[float], digits: int, signed: bool = False) -> str:
    """Write the mean and, for several values, the sample deviation."""
    if not values:
        return ""
    mean, deviation = mean_and_deviation(values)
    text = f"{mean:+z.{digits}f}" if signed else f"{mean:.{digits}f}"
    return f"{text} ± {deviation:.{digits}f}" if len(values) > 1 else text


def _gain(gains: Sequence[float], digits: int) -> str:
    if not gains:
        return ""
    text = f"{mean_and_deviation(gains)[0]:+z.{digits}f}"
    if ends := interval(gains):
        text += " [{0:+.{2}f}, {1:+.{2}f}]".format(*ends, digits)
    return text.replace("-", MINUS)
