"""task=posterior."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from dpkfc.data.spelling import listing
from dpkfc.experiment.config.schema import Config
from dpkfc.extras import how_to_install
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import tasks
from dpkfc.releases.posterior.glm import Glm
from dpkfc.releases.posterior.posterior import DRAWS, Posterior, save_draws
from dpkfc.releases.posterior.regression import Regression
from dpkfc.shipping.model import finished_result, load
from dpkfc.tasks.train import trained
from dpkfc.terminal import print_table, warn

_Rows = list[dict[str, Any]]


@tasks.register("posterior")
def posterior(config: Config) -> None:
    """Fit a regression, and give its coefficients with intervals, draws and a forest plot."""
    run = trained(config, "glm", "posterior").folder.path
    model, epsilon, folder = load(run).module, finished_result(run)["epsilon"], run / "posterior"
    promise = "no guarantee" if epsilon is None else f"epsilon {format_epsilon(epsilon)}"
    title = [f"{model.family} regression, {promise}", str(model.meaning)]
    if isinstance(model, Glm):
        _report_glm(model, folder, title)
    else:
        assert isinstance(model, Regression)
        _report_dpvim(model, Posterior(model, model.in_own_units, epsilon), folder, title)


def _report_glm(model: Glm, folder: Path, title: list[str]) -> None:
    coefficients, rows = [*model.coefficients()], model.summary()
    shown = [row for row in rows if row["mean"] is not None]
    spans = {x.name: x.span for x in coefficients}
    _show(folder, {"coefficients": rows}, shown, spans, title)
    print(f"fitted to about {int(model.rows):,} rows{model.left_out}")
    _save(model.draws(DRAWS), folder)
    if vague := [x.name for x in coefficients if not x.is_determined]:
        warn(
            f"the noise leaves {listing(vague, 20)} undetermined, and blank. Such a column is "
            "rare, nearly follows from others, fills little of its range or gives the label away. "
            "Fewer columns, tighter ranges or a higher epsilon would help, at a new cost."
        )


def _report_dpvim(model: Regression, fitted: Posterior, folder: Path, title: list[str]) -> None:
    rows = fitted.summary().rename_axis("coefficient").reset_index().to_dict("records")
    traces = [
        {"coefficient": name, "record": number, "mean": value}
        for name, values in fitted.trace().items()
        for number, value in enumerate(values.tolist(), 1)
    ]
    uninformed = model.uninformed()
    shown = [row for row in rows if row["coefficient"] not in uninformed]
    _show(folder, {"coefficients": rows, "traces": traces}, shown, model.spans(), title)
    if hidden := len(rows) - len(shown):
        print(
            f"{hidden} for missing or unlisted cells, which the data says little of, are left out"
        )
    _save(fitted.draws(), folder)
    fitted.warn_unless_converged()


def _show(
    folder: Path,
    tables: Mapping[str, _Rows],
    shown: _Rows,
    spans: dict[str, float],
    title: list[str],
) -> None:
    from dpkfc.experiment.report.artifacts import write_artifacts
    from dpkfc.experiment.report.inference import forest

    write_artifacts(
        folder, tables, partial(forest, [x["coefficient"] for x in shown], spans), title
    )
    print(f"\n{title[1]}, for one unit of a number or against a column's first category\n")
    heading = ("coefficient", "mean", "sd", "2.5%", "97.5%", "against")
    cells = ([x if isinstance(x, str) else f"{x:.4g}" for x in row.values()] for row in shown)
    print_table(heading[: len(tables["coefficients"][0])], cells)
    print(f"\nsaved to {folder}: {', '.join(f'{x}.csv' for x in tables)} and figure.pdf")


def _save(draws: Mapping[str, Tensor], folder: Path) -> None:
    if find_spec("h5netcdf"):
        save_draws(draws, folder / "draws.nc")
        print("draws.nc, for ArviZ, is there too")
    else:
        print(
            f"draws.nc, for ArviZ, needs an extra. {how_to_install('netcdf')}. The same command "
            "then writes it, and spends nothing."
        )
