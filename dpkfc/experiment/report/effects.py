"""Draw an additive model's curves, and its strongest pairs."""

import math
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dpkfc.data.spelling import date_of
from dpkfc.escape import plain
from dpkfc.models.effects import Effect, Effects, Pair

MOST_COLUMNS = 20
_ACROSS, _MOST_CATEGORIES, _LETTERS = 4, 8, 14


def effects_figure(effects: Effects) -> Figure:
    """Draw the strongest columns on one scale, and the pairs below them."""
    columns = effects.columns[:MOST_COLUMNS]
    above = math.ceil(len(columns) / _ACROSS)
    rows = above + math.ceil(len(effects.pairs) / _ACROSS)
    figure = Figure((2.4 * _ACROSS, 0.6 + 2.1 * rows), layout="constrained")
    for index, effect in enumerate(columns):
        axes = figure.add_subplot(rows, _ACROSS, index + 1, sharey=next(iter(figure.axes), None))
        _draw_effect(axes, effect, effects.outputs)
        axes.tick_params(labelleft=index % _ACROSS == 0)
        axes.set_ylabel(f"Change in {effects.unit}" * (index % _ACROSS == 0))
    top = max((np.abs(pair.values).max() for pair in effects.pairs), default=0)
    for index, pair in enumerate(effects.pairs):
        _draw_pair(figure.add_subplot(rows, _ACROSS, above * _ACROSS + index + 1), pair, top)
        if len(effects.outputs) > 1:
            figure.axes[-2].set_title(plain(pair.output))
    return figure


def _draw_effect(axes: Axes, effect: Effect, outputs: list[str]) -> None:
    values, at, look = np.array(effect.values), np.array(effect.at), dict[str, Any]()
    if effect.kind == "categories":
        kept = abs(values).max(0).argsort()[-_MOST_CATEGORIES:]
        kept = kept[values[0, kept].argsort()]
        names = [plain(name[:_LETTERS]) for name in at[kept]]
        values, at, look = values[:, kept], np.arange(len(kept)), {"marker": "o", "lw": 0}
        axes.set_xticks(at, names, rotation=45, ha="right", rotation_mode="anchor")
        axes.margins(x=0.15)
    elif effect.kind == "dates":
        axes.set_xticks(at[[12, -12]], [date_of(x)[:7] for x in at[[12, -12]]])
    for own, output, colour in zip(values, outputs, sns.color_palette("colorblind"), strict=False):
        axes.plot(at, own, label=output, color=colour, markersize=4, **look)
    axes.set_title(plain(effect.column))


def _draw_pair(axes: Axes, pair: Pair, top: float) -> None:
    """Its axes go by rank, so that each square stands for as many values of either column."""
    values = np.array(pair.values).T
    image = axes.imshow(values, "RdBu_r", aspect="auto", origin="lower", vmin=-top, vmax=top)
    sides = zip((axes.xaxis, axes.yaxis), pair.columns, pair.kinds, pair.at, strict=True)
    for axis, name, kind, at in sides:
        ticks, places = [1, len(at) // 2, len(at) - 2], 1 - math.floor(math.log10(at[-1] - at[0]))
        shown = (at[x] for x in ticks)
        words = [date_of(x)[:7] if kind == "dates" else f"{round(x, places):g}" for x in shown]
        axis.set_ticks(ticks, words)
        axis.set_label_text(plain(name))
    axes.grid(False)
    axes.figure.colorbar(image, ax=axes)
