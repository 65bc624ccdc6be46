"""A figure for each analysis, by a function that has the name of its `task.kind`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure, SubFigure

from dpkfc.escape import plain
from dpkfc.experiment.analysis.studies import REFERENCE
from dpkfc.experiment.report.colours import colour_of

_MOST_LAYERS, _MOST_CLASSES = 6, 30
_FACTORS = {"A": "A", "G": "G", "product": "A ⊗ G"}


def spectrum(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot the eigenvalues of the Kronecker factors, and the spectral density of the Hessian."""
    factors = tables["factors"].query("when == 'after training'")
    largest = factors.groupby(["source", "layer", "factor"]).eigenvalue.transform("max")
    factors = factors[factors.eigenvalue > 1e-7 * largest]  # the rest is float32's rounding
    layers = _some_layers(factors)
    figure = Figure((max(7, 2.3 * len(layers)), 8.4), layout="constrained")
    upper, lower = figure.subfigures(2, 1, squeeze=False, height_ratios=[3.2, 1]).flat
    rows = [(factor, "eigenvalue", f"{name} after training") for factor, name in _FACTORS.items()]
    _grid(upper, factors, layers, rows, "rank", xscale="log", yscale="log")
    hessians = tables["hessian"].groupby("when", sort=False)
    for axes, (when, nodes) in zip(lower.subplots(1, 2, sharey=True), hessians, strict=True):
        axes.hist(nodes.eigenvalue, 60, weights=nodes.weight, log=True, color="0.35")
        axes.set(title=f"Hessian {when}", xlabel="eigenvalue", ylabel="share of the spectrum")
        axes.label_outer()
    return figure


def tracking(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot how close each source's factors are to the private data's, over the epochs."""
    layers = _some_layers(table := tables["tracking"])
    figure = Figure((max(7, 2.3 * len(layers)), 10), layout="constrained")
    rows = [(factor, "cosine", f"cosine of {name}") for factor, name in _FACTORS.items()]
    rows += [(factor, "relative_error", f"error of {name}") for factor, name in _FACTORS.items()]
    grid = _grid(figure, table, layers, rows, "epoch")
    for axes in grid[:3].flat:
        axes.set_ylim(0, 1.03)
    for axes in grid[3:].flat:
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(bottom=0)
    return figure


def snr(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot each layer's signal-to-noise ratio under each method."""
    table = tables["snr"]
    layers = list(dict.fromkeys(table.layer))
    figure = Figure((max(7, 0.3 * len(layers)), 3.6), layout="constrained")
    axes = figure.subplots()
    palette = {method: colour_of(method) for method in table.method}
    sns.barplot(
        table, x="layer", y="snr", hue="method", errorbar=("pi", 100), palette=palette, ax=axes
    )
    axes.set(ylabel="signal / noise, mean and range")
    axes.tick_params("x", labelrotation=90 * (max(map(len, layers)) > 6))
    sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), title=None, frameon=False)
    return figure


def curvature(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot the Hessian's trace, the decelerator and the best batch size."""
    figure, table = Figure((9, 3.4), layout="constrained"), tables["curvature"]
    names = {
        "trace": "Hessian trace",
        "decelerator": "decelerator",
        "best_batch_size": "best batch size",
    }
    for axes, (column, name) in zip(figure.subplots(1, 3), names.items(), strict=True):
        axes.bar_label(axes.bar(table.when, table[column].fillna(0), 0.6), fmt="%.3g")
        axes.set(title=name)
        axes.margins(y=0.12)
    return figure


def variance(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot the gradient's variance from sampling and from noise against the batch size."""
    figure, table = Figure((6, 4), layout="constrained"), tables["variance"]
    axes = figure.subplots()
    for part in ("sampling", "noise"):
        rows = table[table[part] > 0]
        axes.plot(rows.batch_size, rows[part], "o-", label=part)
    axes.set(
        xscale="log", yscale="log", xlabel="batch size", ylabel="variance of a step's gradient"
    )
    axes.legend()
    return figure


def individual(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot the examples' own epsilons, for the classes where their mean is highest."""
    table = tables["individual"]
    worst = table.groupby("class").epsilon.mean().nlargest(_MOST_CLASSES).index
    figure = Figure((7, 1.8 + 0.25 * len(worst)), layout="constrained")
    axes = figure.subplots()
    each = [table.epsilon[table["class"] == name] for name in worst[::-1]]
    axes.boxplot(each, whis=(0, 100), orientation="horizontal")
    axes.set_yticks(range(1, len(worst) + 1), [plain(name)[:24] for name in worst[::-1]])
    axes.set(xlabel="an example's own epsilon: quartiles and range", ylabel="class", xlim=(0, None))
    return figure


def _some_layers(table: pd.DataFrame) -> list[str]:
    """Pick a few layers to plot, evenly spread through the network. The tables keep them all."""
    layers = list(dict.fromkeys(table.layer))
    places = np.linspace(0, len(layers) - 1, min(len(layers), _MOST_LAYERS))
    return [layers[round(place)] for place in places]


def _grid(
    figure: Figure | SubFigure,
    table: pd.DataFrame,
    layers: Sequence[str],
    rows: Sequence[tuple[str, str, str]],
    x: str,
    **scales: Any,
) -> Any:
    """A column a layer, a line a source, and a row for each (factor, quantity, label)."""
    others = [source for source in dict.fromkeys(table.source) if source != REFERENCE]
    colours = dict(zip(others, sns.color_palette("colorblind", len(others)), strict=True))
    grid = figure.subplots(len(rows), len(layers), squeeze=False, sharey="row")
    for (row, column), axes in np.ndenumerate(grid):
        factor, y, label = rows[row]
        own = table[(table.layer == layers[column]) & (table.factor == factor)]
        for source, line in own.groupby("source", sort=False):
            axes.plot(line[x], line[y], label=plain(source), color=colours.get(source, "black"))
        axes.set(
            title="" if row else f"layer {plain(layers[column])}",
            xlabel=x if row == len(rows) - 1 else "",
            ylabel="" if column else label,
            **scales,
        )
    handles, names = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=5, frameon=False)
    return grid
