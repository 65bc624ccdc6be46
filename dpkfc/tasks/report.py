"""task=report."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from dpkfc.escape import plain
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.report.audits import load_audits
from dpkfc.experiment.report.comparison import Comparison, compare
from dpkfc.experiment.report.runs import load_runs
from dpkfc.experiment.report.tables import audit_tables, panel_tables, show, summary_table
from dpkfc.experiment.report.view import View
from dpkfc.files import private_files
from dpkfc.registry import option, tasks

_MOST_FLAGS = 10


Pair = Annotated[list[float], Field(min_length=2, max_length=2)]


@tasks.register("report")
def report(
    configs: Sequence[Config],
    *,
    metric: Annotated[str | None, option("such as auc; null suits the data")] = None,
    lower_is_better: Annotated[bool | None, option("for a metric of your own")] = None,
    baseline: Annotated[str | None, option("the method to compare with; null is dp_sgd")] = None,
    names: Annotated[dict[str, str], option("display names, as names.dp_sgd=DP-SGD")] = {},  # noqa: B006
    order: Annotated[list[str], option("the methods that come first")] = [],  # noqa: B006
    title: Annotated[str | None, option("of the figures and the paper's table")] = None,
    size: Annotated[
        list[Annotated[float, Field(ge=1.5, le=30)]] | None,
        option(
            "[WIDTH,HEIGHT] of the figures against epsilon, in inches", min_length=2, max_length=2
        ),
    ] = None,
    limits: Annotated[Pair | None, option("[LOW,HIGH] of the metric's axis")] = None,
    label: Annotated[
        str | None, option("of the table in LaTeX", pattern=r"^[A-Za-z0-9:._-]+$")
    ] = None,
    all_figures: Annotated[
        bool | None, option("null draws one a data set if there are over 12")
    ] = None,
    with_lost_steps: Annotated[bool, option("count release runs that lost steps too")] = False,
) -> None:
    """Compare the runs under one or more names, in tables and figures."""
    homes = [x.sweep_folder for x in configs]
    name = "+".join(dict.fromkeys(x.name for x in configs))
    metric = metric and metric.removeprefix("test_")
    view = View(
        metric, lower_is_better, baseline, names, order, title, size, limits, label, all_figures
    )
    audits = [audit for home in homes for audit in load_audits(home)]
    comparison = compare(load_runs(homes, bool(audits), with_lost_steps), audits, view)
    paths = []
    if not configs[0].dry_run:
        # Here, since pandas and seaborn are slow to import.
        from dpkfc.experiment.report.files import write_report

        with private_files(any(run.result.get("secure_noise") for run in comparison.runs)):
            paths = write_report(comparison, name, homes[0].with_name(name[:200]) / "report")
    _show(comparison)
    print("\n" + ("\n".join(map(str, paths)) or "dry_run=true, so nothing was written"))


def _show(comparison: Comparison) -> None:
    tables = []
    for panel in comparison.panels:
        if panel.view.stated_baseline:
            tables += panel_tables(panel, comparison)
        else:
            tables.append(summary_table(panel))
    for table in (*tables, *audit_tables(comparison)):
        show(table)
    print(comparison.tally)
    for flag in comparison.flags[:_MOST_FLAGS]:
        print(" ", plain(f"{flag.subject} ({flag.kind}): {flag.reason}"))
    if (more := len(comparison.flags) - _MOST_FLAGS) > 0:
        print(f"  and {more} more in the report")
