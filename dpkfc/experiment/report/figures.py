"""A metric against epsilon, and learning curves. Only a cell's own runs are ever averaged."""

import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from more_itertools import map_reduce

from dpkfc.escape import plain
from dpkfc.experiment.report.cells import (
    Cell,
    Panel,
    mean_and_deviation,
    method_order,
    scale_of,
    words_of,
)
from dpkfc.experiment.report.colours import colour_of
from dpkfc.experiment.report.comparison import Comparison, verdict
from dpkfc.experiment.report.differences import Pairing
from dpkfc.experiment.report.settings import PROBLEM, Settings, frozen, only, without
from dpkfc.experiment.report.style import STYLE, render
from dpkfc.experiment.runs.leading import NO_BETTER
from dpkfc.privacy.rounding import format_epsilon

MOST_LINES = 10
MOST_FACETS = 12
MOST_PANELS = 12  # that get all their figures
_REACH = 3  # how far the axis stretches to show a trivial score, in spans of the curves
_BARS = "Bars are one sample deviation over seeds."
_MARKERS = "osD^vPh<>p"
_STROKES = ("-", "-.", (0, (1, 1)), (0, (4, 1, 1, 1, 1, 1)))  # dashes are for no guarantee
_Point = tuple[float, float, float]  # x, mean, deviation
_Looks = dict[str, dict[str, Any]]  # by label


@dataclass(frozen=True)
class Picture:
    """A rendered figure."""

    kind: str
    caption: str
    pdf: bytes
    png: bytes


def pictures(panel: Panel, comparison: Comparison) -> list[Picture]:
    """Draw a panel's figures. Among many panels it gets only the first, unless all are wanted."""
    draws_all = panel.view.draws_all
    if draws_all is None:
        draws_all = len(comparison.panels) <= MOST_PANELS
    with mpl.rc_context(STYLE):
        return [*itertools.islice(_pictures(panel, comparison), None if draws_all else 1)]


def _pictures(panel: Panel, comparison: Comparison) -> Iterator[Picture]:
    shown, omitted = _legible(panel)
    # A variant keeps its marker from panel to panel, while there are markers enough.
    everywhere = [cell for other in comparison.panels for cell in other.cells]
    looks = _looks(everywhere if len(_labels(everywhere)) <= MOST_LINES else shown.cells)
    paired = comparison.pairings(panel) if panel.view.stated_baseline else []
    kinds: dict[str, Callable[..., tuple[Figure, str] | None]] = {
        panel.metric: metric_figure,
        f"{panel.metric}-difference": partial(difference_figure, paired),
        "curves": curves_figure,
    }
    for metric, (kind, draw) in itertools.product(panel.metrics, kinds.items()):
        if drawn := draw(shown, metric, looks):
            figure, caption = drawn
            keeps_size = panel.view.size is not None and kind != "curves"
            files = _finish(figure, panel.heading, _labels(shown.cells), keeps_size)
            yield Picture(f"{metric.partition('_')[0]}-{kind}", caption + omitted, *files)
    if picture := _reliability_picture(panel.heading, shown.cells):
        yield picture
    if picture := _effects_picture(panel.heading, shown.cells):
        yield picture
    if (family := _shots_family(panel, comparison.panels))[1:] and panel is family[-1]:
        yield _shots_picture(family)


def _reliability_picture(title: str, cells: list[Cell]) -> Picture | None:
    """Each cell's first run stands for it, since runs cut their forecasts at other places."""
    curves = {
        _with_budget(cell): (cell, bins)
        for cell in cells
        if (bins := cell.runs[min(cell.runs)].details.get("reliability"))
    }
    if not curves:
        return None
    figure = Figure((4.8, 3.6), layout="constrained")
    axes = figure.subplots()
    looks = _distinct(cell for cell, _ in curves.values())
    for (name, (_, bins)), look in zip(curves.items(), looks, strict=False):
        _line(axes, [(x["predicted"], x["observed"], math.nan) for x in bins], name, **look)
    top = max(*axes.get_xlim(), *axes.get_ylim())
    axes.plot([0, top], [0, top], color="0.4", linestyle="--", lw=1, label="calibrated")
    axes.set(xlabel="Predicted probability", ylabel="Observed frequency")
    caption = (
        "Reliability on the test set, in tenths of the rows, for each cell's first seed. With two "
        "classes it is of the rarer one, and with more of the likeliest."
    )
    return Picture("test-reliability", caption, *_finish(figure, title))


def _effects_picture(title: str, cells: list[Cell]) -> Picture | None:
    """The additive model with the largest budget has the least noise."""
    runs = (x.runs[min(x.runs)] for x in sorted(cells, key=lambda cell: -cell.epsilon))
    if not (run := next((x for x in runs if x.details.get("effects")), None)):
        return None
    # Here, since they import torch, which no other figure needs.
    from dpkfc.experiment.report.effects import MOST_COLUMNS, effects_figure
    from dpkfc.models.effects import Effects

    if not (effects := Effects(**run.details["effects"])).columns:
        return None
    caption = (
        f"What {run.run_id} has learnt: how each column moves {effects.unit}, strongest first and "
        f"at most {MOST_COLUMNS}, and what its strongest pairs add. Small wiggles are noise."
    )
    return Picture("effects", caption, *_finish(effects_figure(effects), title))


def _shots_family(panel: Panel, all_panels: Sequence[Panel]) -> list[Panel]:
    """The panels that differ from this one in their shots alone, if there is one for each."""

    def problem(other: Panel) -> Settings | None:
        settings = other.cells[0].settings
        return without(only(settings, PROBLEM), ["shots"]) if "shots" in settings else None

    family = [other for other in all_panels if problem(panel) and problem(other) == problem(panel)]
    by_shots = {other.cells[0].settings["shots"]: other for other in family}
    return [by_shots[shots] for shots in sorted(by_shots)] if len(by_shots) == len(family) else []


def _shots_picture(family: Sequence[Panel]) -> Picture:
    metric = family[-1].metrics[0]
    cells = [cell for panel in family for cell in panel.cells if cell.scores(metric)]
    lines = list(map_reduce(cells, lambda c: frozen(without(c.settings, ["shots"]))).values())
    figure = Figure((4.8, 3.2), layout="constrained")
    axes = figure.subplots()
    for line, look in zip(lines, _distinct(line[0] for line in lines), strict=False):
        points = [(c.settings["shots"], *mean_and_deviation(c.scores(metric))) for c in line]
        _line(axes, points, _with_budget(line[0]), **look)
    marked = [cell for panel in family for cell in panel.cells if panel.is_marked(cell, metric)]
    drawn = [cell for line in lines[:MOST_LINES] for cell in line]
    _cross_out(axes, [(x.settings["shots"], x.scores(metric)) for x in marked if x in drawn])
    shots = [panel.cells[0].settings["shots"] for panel in family]
    axes.set(xscale="log", xlabel="Examples of each class", ylabel=_words(metric, True))
    axes.minorticks_off()
    axes.set_xticks(shots, [str(count) for count in shots])
    title = "{dataset}, {model}".format_map(cells[0].settings)
    caption = f"{_words(metric)} against shots, whose choice is outside the guarantee."
    if len(lines) > MOST_LINES:
        caption += f" It shows {MOST_LINES} of the {len(lines)} variants."
    return Picture("test-shots", caption, *_finish(figure, title))


def metric_figure(panel: Panel, metric: str, looks: _Looks) -> tuple[Figure, str] | None:
    """Draw a metric against epsilon, and word its caption."""
    scores = [(cell, cell.scores(metric)) for cell in panel.cells]
    if not (axes := _against_epsilon(scores, looks, panel.view.size)):
        return None
    for cell, values in scores:
        if values and cell.epsilon == math.inf:
            axes.axhline(mean_and_deviation(values)[0], **_unprotected(cell, looks))
    marked = [pair for pair in scores if panel.is_marked(pair[0], metric)]
    _cross_out(axes, [(cell.epsilon, values) for cell, values in marked])
    if limits := panel.view.limits:
        axes.set_ylim(*limits)
    if (level := panel.trivial(metric)) is not None:
        low, high = axes.get_ylim()
        reach, label = 0 if limits else _REACH * (high - low), f"a constant ({level:.3g})"
        if not low - reach <= level <= high + reach:  # it would press the curves flat
            label = f"a constant ({level:.3g}, {'below' if level < low else 'above'} the axis)"
            axes.set_ylim(low, high)
        axes.axhline(level, label=label, color="0.45", linestyle=":", lw=1.1)
    axes.set_ylabel(_words(metric, True))
    crosses = f" A cross marks a mean that is {verdict(panel)}." * bool(marked)
    return cast(Figure, axes.figure), f"{_words(metric)} against epsilon. {_BARS}{crosses}"


def difference_figure(
    paired: Sequence[Pairing], panel: Panel, metric: str, looks: _Looks
) -> tuple[Figure, str] | None:
    """Draw the differences from the baseline against epsilon, and word the caption."""
    gains = [(pair.cell, pair.gains(metric)) for pair in paired if pair.cell.label in looks]
    if not (axes := _against_epsilon(gains, looks, panel.view.size)):
        return None
    baseline = panel.view.name_of(panel.view.baseline)
    marked = (pair for pair in gains if panel.is_marked(pair[0], metric))
    _cross_out(axes, [(cell.epsilon, values) for cell, values in marked])
    axes.axhline(0, label=baseline, color=colour_of(panel.view.baseline), lw=1.1)
    axes.set_ylabel(f"Difference in {words_of(metric)}" + " (points)" * (scale_of(metric) > 1))
    caption = f"{_words(metric)} minus that of {baseline}, paired by seed. {_BARS}"
    return cast(Figure, axes.figure), caption


def _against_epsilon(
    scores: Sequence[tuple[Cell, list[float]]], looks: _Looks, size: Sequence[float] | None
) -> Axes | None:
    private = [(cell, values) for cell, values in scores if values and cell.epsilon < math.inf]
    if not (epsilons := sorted({cell.epsilon for cell, _ in private})):
        return None
    width, height = size or (4.8, 3.2)
    axes = Figure((width, height), layout="constrained").subplots()
    for label, line in map_reduce(private, lambda pair: pair[0].label).items():
        x, mean, deviation = np.array([(c.epsilon, *mean_and_deviation(y)) for c, y in line]).T
        axes.plot(x, mean, label=label, markersize=5, markeredgewidth=0, **looks[label])
        axes.errorbar(
            x, mean, deviation, fmt="none", ecolor=looks[label]["color"], elinewidth=0.8, capsize=2
        )
    if epsilons[0] > 0 and epsilons[-1] >= 8 * epsilons[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    ticks = _apart(axes, epsilons)
    axes.set_xticks(ticks, [format_epsilon(tick) for tick in ticks])
    axes.set_xlabel("Privacy budget ε")
    return axes


def curves_figure(panel: Panel, metric: str, looks: _Looks) -> tuple[Figure, str] | None:
    """Draw a metric against the epoch, for each budget, and word its caption."""
    curves = [(cell, points) for cell in panel.cells if (points := list(_curve(cell, metric)))]
    if not curves:
        return None
    facets = map_reduce(
        curves, lambda curve: curve[0].budget if curve[0].epsilon < math.inf else ""
    )
    unprotected = facets.pop("", [])
    budgets = list(facets) or [""]
    caption = f"{_words(metric)} during training. Bands are one sample deviation over seeds."
    if len(budgets) > MOST_FACETS:
        caption += f" It shows {MOST_FACETS} of the {len(budgets)} budgets."
        budgets = [budgets[round(i)] for i in np.linspace(0, len(budgets) - 1, MOST_FACETS)]
    rows = math.ceil(len(budgets) / 4)
    columns = math.ceil(len(budgets) / rows)
    figure = Figure((max(4.8, 0.8 + 1.7 * columns), 1.2 + 1.7 * rows), layout="constrained")
    for index, budget in enumerate(budgets):
        first = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first, sharey=first)
        for cell, points in facets.get(budget, []):
            _line(
                axes, points, cell.label, markevery=math.ceil(len(points) / 6), **looks[cell.label]
            )
        for cell, points in unprotected:
            _line(axes, points, **_unprotected(cell, looks))
        lowest, leftmost = index + columns >= len(budgets), index % columns == 0
        axes.tick_params(labelbottom=lowest, labelleft=leftmost)
        axes.set(
            title=f"ε = {budget}" if budget else "",
            xlabel="Epoch" if lowest else "",
            ylabel=_words(metric, True) if leftmost else "",
        )
    return figure, caption


def _curve(cell: Cell, metric: str) -> Iterator[_Point]:
    """At the steps that all seeds have, as eval_epochs may differ between them."""
    curves = [run.curve for run in cell.runs.values() if run.curve]
    for step in sorted(curves[0] if curves else ()):
        values: list[Any] = [getattr(curve.get(step), metric, None) for curve in curves]
        if None not in values:
            mean, deviation = mean_and_deviation([scale_of(metric) * value for value in values])
            yield curves[0][step].epoch, mean, deviation


def _line(axes: Axes, points: list[_Point], label: str, **look: Any) -> None:
    x, mean, deviation = np.array(points).T
    if len(points) == 1:
        look.setdefault("marker", "o")
    axes.plot(x, mean, label=label, markersize=5, markeredgewidth=0, **look)
    axes.fill_between(x, mean - deviation, mean + deviation, color=look["color"], alpha=0.16, lw=0)


def _cross_out(axes: Axes, marked: Iterable[tuple[float, list[float]]]) -> None:
    """Put a cross on the mean of each set of values."""
    if points := [(x, np.mean(values)) for x, values in marked if values and x < math.inf]:
        look: dict[str, Any] = {"color": "black", "markersize": 8, "markeredgewidth": 0.9}
        axes.plot(*np.array(points).T, "x", label=NO_BETTER, zorder=3, **look)


def _with_budget(cell: Cell) -> str:
    return f"{cell.label}, {f'ε = {cell.budget}' if cell.epsilon < math.inf else 'no guarantee'}"


def _unprotected(cell: Cell, looks: _Looks) -> dict[str, Any]:
    """Variants of one method share its colour, so all but the first differ in their dashes."""
    colour = colour_of(cell.settings["method"])
    alike = [label for label, look in looks.items() if look["color"] == colour]
    dashes = 4 + 3 * alike.index(cell.label) if cell.label in alike else 4, 2
    return {"label": _with_budget(cell), "color": colour, "linestyle": (0, dashes), "lw": 1.1}


def _legible(panel: Panel) -> tuple[Panel, str]:
    """A search has more variants than a figure can show, so each method sends its best."""
    lines = map_reduce(panel.cells, lambda cell: cell.label)
    if len(lines) <= MOST_LINES:
        return panel, ""
    metric = panel.metrics[-1]

    def score(label: str) -> float:
        values = [value for cell in lines[label] for value in cell.scores(metric)]
        return sum(values) / max(1, len(values))

    best_first = sorted(lines, key=score, reverse=panel.sign > 0)
    methods = map_reduce(best_first, lambda label: str(lines[label][0].settings["method"]))
    rank = {label: index for labels in methods.values() for index, label in enumerate(labels)}
    kept = sorted(best_first, key=rank.__getitem__)[:MOST_LINES]
    note = (
        f" It shows {MOST_LINES} of the {len(lines)} variants: each method's best by mean "
        f"{words_of(metric)}. The tables have all."
    )
    return replace(panel, cells=[cell for cell in panel.cells if cell.label in kept]), note


def _labels(cells: list[Cell]) -> list[str]:
    ordered = sorted(cells, key=lambda cell: (cell.epsilon == math.inf, method_order(cell)))
    return list(dict.fromkeys(cell.label for cell in ordered))


def _looks(cells: list[Cell]) -> _Looks:
    labels, by_label = _labels(cells), {cell.label: cell for cell in cells}
    return dict(zip(labels, _distinct(by_label[label] for label in labels), strict=False))


def _distinct(lines: Iterable[Cell]) -> Iterator[dict[str, Any]]:
    """Give each line its method's colour, a marker of its own, and the method's next stroke."""
    seen = Counter[str]()
    for cell, marker in zip(lines, _MARKERS, strict=False):
        method = cell.settings["method"]
        stroke = _STROKES[seen[method] % len(_STROKES)]
        seen[method] += 1
        yield {"color": colour_of(method), "marker": marker, "linestyle": stroke}


def _apart(axes: Axes, epsilons: list[float]) -> list[float]:
    """Those whose labels do not collide."""
    places = axes.xaxis.get_transform().transform(np.array(epsilons))
    kept = [0]
    for index in range(1, len(epsilons)):
        letters = len(format_epsilon(epsilons[index]) + format_epsilon(epsilons[kept[-1]]))
        if places[index] - places[kept[-1]] > 0.012 * (letters + 2) * np.ptp(places):
            kept.append(index)
    return [epsilons[index] for index in kept]


def _finish(
    figure: Figure, title: str, labels: Sequence[str] = (), keeps_size: bool = False
) -> tuple[bytes, bytes]:
    """Add the title, and a legend below that starts with `labels`. Then render the figure."""
    width, height = figure.get_size_inches()
    letters = int(13 * width)
    lines = {
        str(line.get_label()): line
        for axes in figure.axes
        for line in axes.lines
        if line.get_label() != "_nolegend_"
    }
    order = {label: index for index, label in enumerate(labels)}
    names = sorted(lines, key=lambda name: order.get(name, len(order)))
    texts = [textwrap.fill(plain(name), letters - 7) for name in names]
    columns = max(1, min(letters // (max(map(len, texts)) + 2), len(texts)))
    columns = math.ceil(len(texts) / math.ceil(len(texts) / columns))
    handles = [lines[name] for name in names]
    legend = figure.legend(
        handles, ["."] * len(texts), loc="outside lower center", ncols=columns, frameon=False
    )
    # Set afterwards, as some versions drop a label that starts with an underscore.
    for entry, text in zip(legend.get_texts(), texts, strict=True):
        entry.set_text(text)
    if title:
        figure.suptitle(textwrap.fill(plain(title), letters - 7), fontsize=10)
    rows = math.ceil(sum(text.count("\n") + 1 for text in texts) / columns)
    figure.set_size_inches(width, height if keeps_size else height + 0.18 * rows)
    return render(figure)


def _words(metric: str, with_unit: bool = False) -> str:
    words = words_of(metric, with_unit)
    return words[0].upper() + words[1:]
