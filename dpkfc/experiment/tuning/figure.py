"""A study's figure: its trials in turn, each key's importance, and the clip x lr surface."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dpkfc.escape import plain


def draw(metric: str, tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot a study's scores by trial, each key's importance and, if both vary, clip against lr."""
    trials, importance = tables["trials"].dropna(subset="score"), tables["importance"]
    has_surface, label = {"lr", "clip"} <= set(trials), metric.replace("_", " ")
    figure = Figure((7 + 4 * has_surface, 3.6), layout="constrained")
    history, shares, *surface = figure.subplots(1, 2 + has_surface)
    history.plot(trials.trial, trials.score, "o", color="0.35")
    history.set(xlabel="trial", ylabel=label)
    history.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(importance):
        shares.barh(list(map(plain, importance.key[::-1])), importance.share[::-1], color="0.35")
    shares.set(xlabel="importance (fANOVA)", xlim=(0, 1))
    if surface:
        _surface(figure, surface[0], trials, label)
    return figure


def _surface(figure: Figure, axes: Axes, trials: pd.DataFrame, label: str) -> None:
    """Linear between the trials, whose other keys vary too."""
    from scipy.interpolate import griddata
    from scipy.spatial import QhullError

    points, scores = np.log(trials[["lr", "clip"]].to_numpy(float)), trials.score.to_numpy()
    limits = {"vmin": scores.min(), "vmax": scores.max()}
    x, y = np.meshgrid(*np.linspace(points.min(0), points.max(0), 120).T)
    with contextlib.suppress(QhullError):  # too few trials, or all on one line
        between = griddata(points, scores, (x, y))
        axes.pcolormesh(np.exp(x), np.exp(y), between, shading="gouraud", rasterized=True, **limits)
    dots = axes.scatter(trials.lr, trials["clip"], c=scores, edgecolors="white", **limits)
    axes.set(xscale="log", yscale="log", xlabel="lr", ylabel="clip")
    figure.colorbar(dots, label=label)
