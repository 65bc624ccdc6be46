"""The table for a paper: methods by epsilon, with the best in bold."""

import math
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from dpkfc.escape import latex
from dpkfc.experiment.report.cells import Cell, Panel, digits_of, method_order, scale_of
from dpkfc.experiment.report.comparison import Comparison, verdict
from dpkfc.experiment.report.markup import latex_float, latex_row
from dpkfc.experiment.report.tables import MINUS, metric_title, shared_accounting, spread
from dpkfc.terminal import warn

_MARK = r"$^\dagger$"
_DOCUMENT = r"""\documentclass{article}
\usepackage{booktabs,graphicx}
\pagestyle{empty}
\begin{document}
\extrafloats{1000}
\input{table}
\end{document}
"""


def paper_tables(name: str, comparison: Comparison) -> str:
    """Write `table.tex`, with a table for each panel."""
    tables = []
    for number, panel in enumerate(comparison.panels, 1):
        label = panel.view.label or "tab:" + "-".join(re.findall(r"[A-Za-z0-9]+", name))
        label += f"-{number}" * (len(comparison.panels) > 1)
        tables.append(_table(panel, comparison, label))
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *tables]) + "\n"


def compiled(tables: str) -> bytes | None:
    """Typeset the tables on their own, or return None if this machine has no pdflatex."""
    if not (shutil.which("pdflatex") and r"\begin{table}" in tables):
        return None
    with tempfile.TemporaryDirectory() as home:
        Path(home, "table.tex").write_text(tables, "utf-8")
        Path(home, "page.tex").write_text(_DOCUMENT)
        command = [
            "pdflatex",
            "-no-shell-escape",
            "-interaction=nonstopmode",
            "-halt-on-error",
            "page",
        ]
        done = subprocess.run(command, cwd=home, capture_output=True, errors="replace", check=False)
        if done.returncode == 0:
            return Path(home, "page.pdf").read_bytes()
    reason = next(iter(re.findall(r"^! (.*)", done.stdout, re.M)), "it gave no reason")
    warn(f"there is no table.pdf, since pdflatex failed ({reason.strip()}). table.tex is written.")
    return None


def _table(panel: Panel, comparison: Comparison, label: str) -> str:
    metric, view = panel.metrics[0], panel.view
    digits, cells = digits_of(metric), [cell for cell in panel.cells if cell.scores(metric)]
    budgets = [*dict.fromkeys(cell.budget for cell in cells if cell.epsilon < math.inf)]
    width = max(1, len(budgets))
    scores, references = {}, {}
    marked = {(cell.label, cell.budget) for cell in cells if panel.is_marked(cell)}
    for cell in sorted(cells, key=method_order):
        if cell.epsilon < math.inf:
            scores[cell.label, cell.budget] = cell.scores(metric)
        else:
            text = latex(spread(cell.scores(metric), digits))
            references[f"{cell.label}, no guarantee"] = text + _MARK * panel.is_marked(cell)
    if (trivial := panel.trivial(metric)) is not None:
        references["a constant"] = latex(spread([trivial], digits))
    header = [rf"$\varepsilon$ = {latex(budget)}" for budget in budgets] or [""]
    across = rf"\multicolumn{{{width}}}{{c}}"
    blocks = [
        [latex_row(["Method", *header])],
        [*_rows(scores, budgets, digits, panel.sign, marked)],
        [latex_row([latex(x), f"{across}{{{y}}}"]) for x, y in references.items()],
    ]
    pairs = comparison.pairings(panel) if view.stated_baseline else []
    pairs.sort(key=lambda pair: method_order(pair.cell))
    if gains := {
        (x.cell.label, x.cell.budget): x.gains(metric)
        for x in pairs
        if x.cell.epsilon < math.inf and x.gains(metric)
    }:
        heading = latex(f"Difference from {view.name_of(view.baseline)}, paired by seed")
        heading = rf"\multicolumn{{{width + 1}}}{{l}}{{\emph{{{heading}}}}} \\"
        blocks.append([heading, *_rows(gains, budgets, digits, 0, marked)])
    caption = latex(_caption(panel, cells))
    if marked:
        caption += f" {_MARK} marks a mean that is {verdict(panel)}. It is never bold."
    head = [r"\centering", rf"\caption{{{caption}}}", rf"\label{{{label}}}"]
    return latex_float(head, "l" + "c" * width, blocks)


def _rows(
    scores: Mapping[tuple[str, str], Sequence[float]],
    budgets: list[str],
    digits: int,
    sign: int,
    marked: Collection[tuple[str, str]],
) -> Iterator[str]:
    """A row for each method. Scores have a `sign`, and differences have none and no best."""
    means = {key: round(statistics.fmean(values), digits) for key, values in scores.items()}
    for method in dict.fromkeys(method for method, _ in scores):
        row = [latex(method)]
        for budget in budgets:
            if (key := (method, budget)) not in scores:
                row.append("--")
                continue
            rivals = [sign * mean for (_, other), mean in means.items() if other == budget]
            is_best = sign and len(rivals) > 1 and sign * means[key] == max(rivals)
            text = latex(spread(scores[key], digits, signed=not sign).replace("-", MINUS))
            if key in marked:
                row.append(text + _MARK)
            else:
                row.append(rf"\textbf{{{text}}}" if is_best else text)
        yield latex_row(row)


def _caption(panel: Panel, cells: list[Cell]) -> str:
    metric = panel.metrics[0]
    counts = sorted({len(cell.scores(metric)) for cell in cells})
    seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    over = "of one seed" if counts == [1] else f"as mean ± sample deviation over {seeds} seeds"
    return (
        f"{panel.heading or panel.title}. "
        f"{metric_title(panel)}{' (%)' * (scale_of(metric) > 1)} on the "
        f"{metric.partition('_')[0]} set, {over}{shared_accounting(panel)}. The "
        f"{'highest' if panel.sign > 0 else 'lowest'} mean at each epsilon is in bold."
    )
