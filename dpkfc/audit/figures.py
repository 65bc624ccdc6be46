"""One figure for each kind of audit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from dpkfc.escape import plain
from dpkfc.experiment.runs.audit_record import Record

_CLAIM: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
_MOST_CLASSES = 30


def draw(record: Record, tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw the figure that suits an audit's tables."""
    if "canaries" in tables:
        return _mechanism(tables)
    return _membership(record, tables) if "roc" in tables else _scores(tables["scores"])


def _mechanism(tables: Mapping[str, pd.DataFrame]) -> Figure:
    figure = Figure((11, 3.8), layout="constrained")
    shifts, noise, sizes = figure.subplots(1, 3)
    canaries, seen, batches = tables["canaries"], tables["noise"], tables["batches"]
    finite = canaries[np.isfinite(canaries["shift"])]
    sns.barplot(finite, x="shift", y="canary", hue="company", errorbar=("pi", 100), ax=shifts)
    if np.isfinite(clip := canaries["clip"].iloc[0]):
        shifts.axvline(clip, label="clip", **_CLAIM)
    shifts.set(xlabel="how far it moves the sum", ylabel="")
    shifts.legend(loc="lower left")
    noise.fill_between(seen.noise, seen.density, step="mid", alpha=0.6, label="measured")
    if deviation := seen.claimed_deviation.iloc[0]:
        noise.plot(
            seen.noise, stats.norm.pdf(seen.noise, scale=deviation), label="accounted", **_CLAIM
        )
    noise.set(xlabel="noise in a coordinate", ylabel="density")
    noise.legend()
    sizes.plot(batches["size"], ".", label="drawn")
    sizes.axhline(batches.expected.iloc[0], label="expected", **_CLAIM)
    sizes.set(xlabel="step", ylabel="batch size")
    sizes.legend()
    return figure


def _scores(scores: pd.DataFrame) -> Figure:
    attacks = scores[np.isfinite(scores.score)].groupby("attack", sort=False)
    count = max(1, len(attacks))
    figure = Figure((3 + 3.5 * count, 3.8), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, attacks, strict=False):
        edges = np.histogram_bin_edges(rows.score, 30)
        for member, label in ((True, "trained on"), (False, "left out")):
            axes.hist(rows.score[rows.member == member], edges, alpha=0.6, label=label)
        axes.set(title=name, xlabel="the canary's score", ylabel="count")
        axes.legend()
    return figure


def _membership(record: Record, tables: Mapping[str, pd.DataFrame]) -> Figure:
    classes = tables["classes"]
    figure = Figure((11 if len(classes) else 6, 4.2), layout="constrained")
    roc, *others = figure.subplots(1, 3 if len(classes) else 1, squeeze=False)[0]
    _roc(roc, tables["roc"], record)
    if others:
        by_class, by_size = others
        lira, rate = classes[classes.attack == "LiRA"], "tpr_at_1%"
        worst = lira.groupby("class", sort=False)[rate].max().nlargest(_MOST_CLASSES).index
        shown = lira[lira["class"].isin(worst)].assign(
            name=lambda x: x["class"].map(plain).str[:24]
        )
        sns.barplot(shown, x=rate, y="name", hue="per_class", errorbar=None, ax=by_class)
        by_class.set(xlabel="LiRA: true positives at 1% false", ylabel="class")
        by_class.legend(title="a class")
        by_size.plot(lira.examples, lira[rate], "o", color="0.35", alpha=0.6)
        by_size.axhline(0.01, color="0.5", linewidth=1)
        by_size.set(xlabel="examples in the class", ylabel="LiRA: true positives at 1% false")
        by_size.set_ylim(bottom=0)
    return figure


def _roc(axes: Axes, points: pd.DataFrame, record: Record) -> None:
    points = points[(points.fpr > 0) & (points.tpr > 0)]
    for colour, (size, rows) in enumerate(points.groupby("per_class", sort=False)):
        for attack, curve in rows.groupby("attack"):
            style = "-" if attack == "LiRA" else ":"
            axes.plot(curve.fpr, curve.tpr, style, color=f"C{colour}", label=f"{attack}, {size}")
    false = np.logspace(-4, 0, 200)
    axes.plot(false, false, color="0.5", linewidth=1, label="chance")
    if record.epsilon_claimed is not None:
        growth, delta = np.exp(min(record.epsilon_claimed, 50)), record.delta
        allowed = np.minimum(growth * false + delta, 1 - (1 - delta - false) / growth)
        axes.plot(false, allowed, label="the most that is allowed", **_CLAIM)
    axes.set(xscale="log", yscale="log", xlim=(1e-4, 1), ylim=(1e-4, 1.1))
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    axes.legend(loc="lower right", fontsize=7)
