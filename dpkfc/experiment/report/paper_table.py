"""The table for a paper: methods by epsilon, with the best in bold."""

import math
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dpkfc.escape import latex
from dpkfc.experiment.report.cells import Cell, Panel, digits_of, method_order, scale_of
from dpkfc.experiment.report.comparison import Comparison
from dpkfc.experiment.report.tables import MINUS, metric_title, shared_accounting, spread
from dpkfc.terminal import warn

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
        tables.append("\n".join(_table(panel, comparison, label)))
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


def _table(panel: Panel, comparison: Comparison, label: str) -> Iterator[str]:
    metric, view = panel.metrics[0], panel.view
    digits, cells = digits_of(metric), [cell for cell in panel.cells if cell.shown(metric)]
    private = [cell for cell in cells if cell.epsilon < math.inf]
    budgets = [*dict.fromkeys(cell.budget for cell in private)]
    width = max(1, len(budgets))
    scores = {(x.label, x.budget): [*x.shown(metric).values()] for x in _in_order(private)}
    references = {
        f"{cell.label}, no guarantee": spread([*cell.shown(metric).values()], digits)
        for cell in _in_order(cells)
        if cell.epsilon == math.inf
    }
    if (trivial := panel.trivial(metric)) is not None:
        references["a constant"] = spread([trivial], digits)
    blocks = [
        [*_rows(scores, budgets, digits, panel.sign)],
        [
            rf"{latex(x)} & \multicolumn{{{width}}}{{c}}{{{latex(y)}}} \\"
            for x, y in references.items()
        ],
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
        blocks.append([heading, *_rows(gains, budgets, digits, sign=0)])
    header = [rf"$\varepsilon$ = {latex(budget)}" for budget in budgets] or [""]
    yield from (r"\begin{table}", r"\centering", rf"\caption{{{latex(_caption(panel, cells))}}}")
    yield rf"\label{{{label}}}"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% only if too wide"
    yield from (rf"\begin{{tabular}}{{l{'c' * width}}}", r"\toprule")
    yield " & ".join(["Method", *header]) + r" \\"
    for block in filter(None, blocks):
        yield from (r"\midrule", *block)
    yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table}")


def _in_order(cells: list[Cell]) -> list[Cell]:
    return sorted(cells, key=method_order)


def _rows(
    scores: Mapping[tuple[str, str], Sequence[float]], budgets: list[str], digits: int, sign: int
) -> Iterator[str]:
    """A row for each method. Scores have a `sign`, and differences have none and no best."""
    means = {key: round(statistics.fmean(values), digits) for key, values in scores.items()}
    for method in dict.fromkeys(method for method, _ in scores):
        row = [latex(method)]
        for budget in budgets:
            if (key := (method, budget)) not in scores:
                row.append("--")
                continue
            text = spread(scores[key], digits)
            if not sign:
                text = f"{means[key]:+z.{digits}f}{text.removeprefix(text.split()[0])}"
            rivals = [sign * mean for (_, other), mean in means.items() if other == budget]
            is_best = sign and len(rivals) > 1 and sign * means[key] == max(rivals)
            text = latex(text.replace("-", MINUS))
            row.append(rf"\textbf{{{text}}}" if is_best else text)
        yield " & ".join(row) + r" \\"


def _caption(panel: Panel, cells: list[Cell]) -> str:
    metric = panel.metrics[0]
    counts = sorted({len(cell.shown(metric)) for cell in cells})
    seeds = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    over = "of one seed" if counts == [1] else f"as mean ± sample deviation over {seeds} seeds"
    return (
        f"{panel.heading or panel.title}. "
        f"{metric_title(panel)}{' (%)' * (scale_of(metric) > 1)} on the "
        f"{metric.partition('_')[0]} set, {over}{shared_accounting(panel)}. The "
        f"{'highest' if panel.sign > 0 else 'lowest'} mean at each epsilon is in bold."
    )
