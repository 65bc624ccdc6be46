"""The report in HTML, Markdown and LaTeX."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from functools import partial

import jinja2

from dpkfc.escape import latex, markdown, plain
from dpkfc.experiment.report.comparison import CAVEAT, Comparison, advice
from dpkfc.experiment.report.figures import Picture
from dpkfc.experiment.report.tables import (
    Table,
    audit_tables,
    coefficient_tables,
    flag_table,
    origin_tables,
)

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dpkfc.experiment.report"),
    autoescape=True,
    # Escaping alone would keep control characters. What a macro returns is already HTML.
    finalize=lambda value: value if hasattr(value, "__html__") else plain(str(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.globals.update(b64encode=b64encode, zip=partial(zip, strict=True))


def page(
    name: str,
    comparison: Comparison,
    tables: Sequence[Sequence[Table]],
    pictures: Sequence[Sequence[Picture]],
) -> str:
    """Write `report.html`, which needs no other file, no script and no network.

    `tables` and `pictures` have one entry for each panel.
    """
    return TEMPLATES.get_template("report.html").render(
        title=name,
        comparison=comparison,
        caveat=CAVEAT,
        advice=advice,
        panels=zip(comparison.panels, pictures, tables, strict=True),
        coefficients=coefficient_tables(comparison),
        audits=audit_tables(comparison),
        origins=origin_tables(comparison),
        flags=flag_table(comparison),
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
    return "\n\n".join([head, *map(_small_table, tables)]) + "\n"


def latex_row(cells: Iterable[str]) -> str:
    """Join cells that are escaped already."""
    return " & ".join(cells) + r" \\"


def latex_float(head: Sequence[str], columns: str, blocks: Iterable[Sequence[str]]) -> str:
    """Set blocks of rows between rules. `head` has the lines above them, such as the caption."""
    lines = [
        r"\begin{table}",
        *head,
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% only if too wide",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        "\n\\midrule\n".join("\n".join(block) for block in blocks if block),
    ]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}"])


def _markdown_table(table: Table) -> str:
    rule = [{"l": ":--", "r": "--:"}[side] for side in table.alignment]
    header, *rows = ([*map(markdown, row)] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _small_table(table: Table) -> str:
    # Notes wrap, so that they do not push the table off the page.
    last = r"p{0.3\linewidth}" if table.header[-1] == "note" else table.alignment[-1]
    head = [r"\centering\small", rf"\caption{{{latex(f'{table.title}. {table.caption}')}}}"]
    header, body = latex_row([r"$\varepsilon$", *map(latex, table.header[1:])]), []
    for index, row in enumerate(table.rows):
        if table.starts_group(index):
            body.append(r"\addlinespace")
        body.append(latex_row(map(latex, row)))
    return latex_float(head, table.alignment[:-1] + last, [[header], body])
