"""task=posterior."""

from functools import partial
from importlib.util import find_spec

from dpkfc.experiment.config.schema import Config
from dpkfc.extras import how_to_install
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import tasks
from dpkfc.releases.posterior.posterior import Posterior
from dpkfc.releases.posterior.regression import Regression
from dpkfc.shipping.model import finished_result, load
from dpkfc.tasks.train import trained
from dpkfc.terminal import print_table


@tasks.register("posterior")
def posterior(config: Config) -> None:
    """Fit a Bayesian regression, and give its coefficients, draws, forest plot and traces."""
    from dpkfc.experiment.report.artifacts import write_artifacts
    from dpkfc.experiment.report.inference import forest

    run = trained(config, "posterior").folder.path
    model, epsilon = load(run).module, finished_result(run)["epsilon"]
    assert isinstance(model, Regression)
    fitted, folder = Posterior(model, model.in_own_units, epsilon), run / "posterior"
    rows = fitted.summary().rename_axis("coefficient").reset_index().to_dict("records")
    traces = [
        {"coefficient": name, "record": number, "mean": value}
        for name, values in fitted.trace().items()
        for number, value in enumerate(values.tolist(), 1)
    ]
    promise = "no guarantee" if epsilon is None else f"epsilon {format_epsilon(epsilon)}"
    title = [f"{model.family} regression, {promise}", model.meaning()]
    uninformed = model.uninformed()
    shown = [row for row in rows if row["coefficient"] not in uninformed]
    draw = partial(forest, [row["coefficient"] for row in shown], model.spans())
    write_artifacts(folder, {"coefficients": rows, "traces": traces}, draw, title)
    print(f"\n{model.meaning()}, for one unit of a number or against a column's first category\n")
    cells = ([x if isinstance(x, str) else f"{x:.3g}" for x in row.values()] for row in shown)
    print_table(("coefficient", "mean", "sd", "2.5%", "97.5%"), cells)
    if hidden := len(rows) - len(shown):
        print(
            f"({hidden} for missing or unlisted cells, of which the data says little, are left out)"
        )
    print(f"\nsaved to {folder}: coefficients.csv, traces.csv and figure.pdf")
    if find_spec("h5netcdf"):
        fitted.save(folder / "draws.nc")
        print("and draws.nc, for ArviZ")
    else:
        print(
            f"draws.nc, for ArviZ, needs an extra. {how_to_install('netcdf')}. The same command "
            "then writes it, and spends nothing."
        )
    fitted.warn_unless_converged()
