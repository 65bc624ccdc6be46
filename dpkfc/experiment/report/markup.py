"""The tables in Markdown and LaTeX."""

from collections.abc import Iterable, Sequence

from dpkfc.escape import latex, markdown
from dpkfc.experiment.report.comparison import CAVEAT, Comparison
from dpkfc.experiment.report.tables import (
    Table,
    audit_tables,
    coefficient_tables,
    flag_table,
    origin_tables,
)


def markdown_report(name: str, comparison: Comparison, tables: Sequence[Sequence[Table]]) -> str:
    """Write `report.md`."""
    blocks = [f"# {markdown(name)}", f"{comparison.tally}.", CAVEAT]
    coefficients = ([table] for table in coefficient_tables(comparison))
    flags = [flag_table(comparison)] if comparison.flags else []
    for group in filter(
        None, [*tables, *coefficients, audit_tables(comparison), origin_tables(comparison), flags]
    ):
        blocks.append(f"## {markdown(group[0].title)}")
        for table in group:
            blocks += [markdown(table.caption), _markdown_table(table)]
    return "\n\n".join(blocks) + "\n"


def latex_tables(comparison: Comparison, tables: Iterable[Table]) -> str:
    """Write tables for a LaTeX document."""
    flagged = f" Flags in report.md: {len(comparison.flags)}." if comparison.flags else ""
    head = f"% Needs \\usepackage{{booktabs,graphicx}}. {comparison.tally}.{flagged}"
    return "\n\n".join([head, *map(_latex_table, tables)]) + "\n"


def _markdown_table(table: Table) -> str:
    rule = [{"l": ":--", "r": "--:"}[side] for side in table.alignment]
    header, *rows = ([*map(markdown, row)] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _latex_table(table: Table) -> str:
    # Notes wrap, so that they do not push the table off the page.
    last = r"p{0.3\linewidth}" if table.header[-1] == "note" else table.alignment[-1]
    header = [r"$\varepsilon$", *map(latex, table.header[1:])]
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{latex(f'{table.title}. {table.caption}')}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% only if too wide",
        rf"\begin{{tabular}}{{{table.alignment[:-1]}{last}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
    ]
    for index, row in enumerate(table.rows):
        if table.starts_group(index):
            lines.append(r"\addlinespace")
        lines.append(" & ".join(map(latex, row)) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}"])
