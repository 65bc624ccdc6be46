"""The figures of a posterior and of a curve."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from dpkfc.escape import plain

_MOST_ROWS, _MOST_TRACES = 60, 10
_FIGURES = ["mean", "sd", "low", "high"]


def forest(
    names: Sequence[str], spans: Mapping[str, float], tables: Mapping[str, pd.DataFrame]
) -> Figure:
    """Draw the coefficients' intervals, beside any traces of the clearest ones.

    A number's coefficient is drawn over its whole range, so that all share one axis.
    """
    kept = [x for x in names if x in spans and not x.endswith("intercept")] or [*names]
    rows = tables["coefficients"].set_index("coefficient").loc[kept, _FIGURES].astype(float)
    clearest = (rows["mean"] / rows["sd"]).abs().nlargest(_MOST_ROWS).index
    widths = pd.Series({name: spans.get(name, 1.0) for name in rows.index}, dtype=float)
    rows = rows.mul(widths, axis=0)[rows.index.isin(clearest)]
    size = 4 + 3.5 * len(tables), max(3.5, 1.4 + 0.17 * len(rows))
    figure = Figure(size, layout="constrained")
    left = figure.add_subplot(1, len(tables), 1)
    labels = [plain(x)[:40] + f" (+{widths[x]:.3g})" * bool(widths[x] != 1) for x in rows.index]
    left.hlines(range(len(rows)), rows["low"], rows["high"])
    left.plot(rows["mean"], range(len(rows)), "o", markersize=3.5)
    left.axvline(0, color="0.4", linewidth=0.8)
    left.set_yticks(range(len(rows)), labels)
    left.set(xlabel="mean and 95% interval", ylim=(len(rows), -1))
    if "traces" not in tables:
        return figure
    right, traces = figure.add_subplot(1, 2, 2), tables["traces"].groupby("coefficient")
    for name in clearest[:_MOST_TRACES]:
        trace = traces.get_group(name)
        right.plot(
            trace["record"] / len(trace), trace["mean"] * widths[name], label=f" {plain(name)[:30]}"
        )
    right.axvspan(0.5, 1, color="0.93", zorder=0)
    right.set(xlabel="share of the fit; the shaded half is averaged", ylabel="mean", xlim=(0, 1))
    figure.legend(loc="outside right center", fontsize=7)
    return figure


def curve(label: str, tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw a mean with its band or, over two inputs, a map of the mean and one of the deviation."""
    points = tables["curve"]
    *inputs, mean, deviation, low, high = (points.iloc[:, n] for n in range(points.shape[1]))
    inputs = [pd.to_datetime(x) if pd.api.types.is_string_dtype(x) else x for x in inputs]
    figure = Figure((5 * len(inputs) + 1, 4), layout="constrained")
    if len(inputs) == 1:
        axes = figure.subplots()
        axes.fill_between(inputs[0], low, high, alpha=0.25, linewidth=0, label="95% of rows")
        axes.plot(inputs[0], mean, label="mean")
        axes.set(xlabel=plain(inputs[0].name), ylabel=plain(label))
        axes.legend()
        return figure
    side = round(len(points) ** 0.5)
    for axes, values in zip(figure.subplots(1, 2), (mean, deviation), strict=True):
        grids = (x.to_numpy().reshape(side, side) for x in (*inputs, values))
        figure.colorbar(
            axes.pcolormesh(*grids, rasterized=True), label=f"{values.name} of {plain(label)}"
        )
        axes.set(xlabel=plain(inputs[0].name), ylabel=plain(inputs[1].name))
    return figure
