"""What the tables say, as plain text that each format then escapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpkfc.report.cells import BASELINE, Panel, mean_and_deviation
from dpkfc.report.comparison import Comparison
from dpkfc.report.differences import Pairing, interval, pairings
from dpkfc.report.published import published
from dpkfc.report.settings import ACCOUNTING, differing, labelled, only, shown

MINUS = "\N{MINUS SIGN}"


_TEXT_SCORES = {"test_perplexity": "perplexity", "test_bleu": "BLEU", "test_rouge_l": "ROUGE-L"}


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    alignment: str  # l or r for each column
    rows: list[list[str]]

    def starts_group(self, index: int) -> bool:
        return index > 0 and self.rows[index][0] != self.rows[index - 1][0]


def panel_tables(panel: Panel, comparison: Comparison) -> list[Table]:
    paired = list(pairings(panel, (run.settings for run in comparison.runs)))
    return [summary_table(panel), *([_difference_table(panel, paired)] if paired else [])]


def summary_table(panel: Panel) -> Table:
    metrics = panel.metrics
    rows = [
        [cell.budget, cell.label, str(len(cell.runs))]
        + [_spread(list(cell.percent(metric).values())) for metric in metrics]
        for cell in panel.cells
    ]
    caption = f"Accuracy as mean ± sample deviation over n seeds{_accounting(panel)}."
    header = ["epsilon", "method", "n", *(f"{metric.replace('_', ' ')} (%)" for metric in metrics)]
    if kinds := {
        f"privacy={shown(cell.settings, 'privacy')}"
        for cell in panel.cells
        if any(run.result.get("adjacency") == "zero-out" for run in cell.runs.values())
    }:
        caption += f" Epsilon is for zero-out neighbours under {', '.join(sorted(kinds))}."
    for key, name in _TEXT_SCORES.items():
        if any(scores := [cell.values(key) for cell in panel.cells]):
            header.append(name)
            rows = [[*row, _spread([*x.values()])] for row, x in zip(rows, scores, strict=True)]
    if any(figures := [published(cell) for cell in panel.cells]):
        header.append("published (%)")
        rows = [[*row, f"{x:.1f}" if x else ""] for row, x in zip(rows, figures, strict=True)]
        caption += " Published figures are the DP-KFC paper's, under its own settings and data."
    return Table(panel.title, caption, header, "ll" + "r" * (len(header) - 2), rows)


def audit_tables(comparison: Comparison) -> list[Table]:
    """One, or none."""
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


def flag_table(comparison: Comparison) -> Table:
    return Table(
        "Missing and flagged",
        "Only finished runs are in the tables and figures.",
        ["flag", "run or cell", "reason"],
        "lll",
        sorted([flag.kind, flag.subject, flag.reason] for flag in comparison.flags),
    )


def _difference_table(panel: Panel, paired: list[Pairing]) -> Table:
    metrics = panel.metrics
    header = ["epsilon", "method", "pairs", *(f"{m.partition('_')[0]} gain" for m in metrics)]
    rows = [
        [pair.cell.budget, pair.cell.label, str(len(pair.gains(metrics[0])))]
        + [_gain(pair.gains(metric)) for metric in metrics]
        for pair in paired
    ]
    alignment = "llr" + "r" * len(metrics)
    if any(notes := [_note(pair) for pair in paired]):
        header, alignment = [*header, "note"], alignment + "l"
        rows = [[*row, note] for row, note in zip(rows, notes, strict=True)]
    caption = (
        f"Accuracy minus that of {BASELINE} in percentage points, paired by seed, with 95% t "
        "intervals that are not adjusted for the number of comparisons."
    )
    return Table(panel.title, caption, header, alignment, rows)


def _note(pair: Pairing) -> str:
    if pair.baseline is None:
        return pair.why_not
    notes = []
    if keys := pair.also_differs:
        notes.append(labelled(f"against {BASELINE}", pair.baseline.settings, keys))
    if (count := len(pair.gains("test_accuracy"))) < 2:
        notes.append("one pair, so no interval" if count else f"no seed shared with {BASELINE}")
    return "; ".join(notes)


def _accounting(panel: Panel) -> str:
    """Whatever all cells share. The rest is in their labels."""
    private = [only(cell.settings, ACCOUNTING) for cell in panel.cells if cell.epsilon < math.inf]
    return "".join(
        f"; {key.rpartition('.')[2]} {shown(private[0], key)}"
        for key in ("delta", "privacy.accountant")
        if private and key in private[0] and key not in differing(private)
    )


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    mean, deviation = mean_and_deviation(values)
    return f"{mean:.2f} ± {deviation:.2f}" if len(values) > 1 else f"{mean:.2f}"


def _gain(gains: Sequence[float]) -> str:
    if not gains:
        return ""
    text = f"{mean_and_deviation(gains)[0]:+z.2f}"
    if len(gains) > 1:
        text += " [{:+.2f}, {:+.2f}]".format(*interval(gains))
    return text.replace("-", MINUS)
