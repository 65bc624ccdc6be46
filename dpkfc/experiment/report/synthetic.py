"""A page that sets a synthetic file beside the real one. It reads that without noise."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from dpkfc.data.storage import Array
from dpkfc.escape import plain
from dpkfc.evaluation.nearest import Nearness
from dpkfc.experiment.report.markup import TEMPLATES
from dpkfc.experiment.report.style import STYLE, render
from dpkfc.experiment.report.tables import Table
from dpkfc.releases.synthesis.fidelity import Both, Fidelity

_MOST_PANELS, _MOST_BARS, _MOST_ROWS, _MOST_FITTED = 24, 26, 12, 10_000


def comparison_page(fidelity: Fidelity, target: str, attack: Nearness | None) -> str:
    """Write the page. The real rows are in random order, and `target` is a column to predict."""
    columns, pairs, draw = fidelity.columns, fidelity.pairs, np.random.default_rng(0)
    faults = [
        [x.text, f"{x.share:.1%}", "no" if x.rows is None else "yes"]
        for x in fidelity.faults[:_MOST_ROWS]
    ]
    shuffled = {
        name: Both(x.real, draw.permutation(x.real), x.labels) for name, x in columns.items()
    }
    worst = [
        [a, b, f"{pairs[a, b]:.3f}", f"{shuffled[a].beside(shuffled[b]).distance:.3f}"]
        for a, b in sorted(pairs, key=lambda pair: -pairs[pair])[:_MOST_ROWS]
    ]
    with mpl.rc_context(STYLE):
        picture = render(_marginals(columns))[1]
    alone, paired = (
        np.mean(x or [0]) for x in ([x.distance for x in columns.values()], [*pairs.values()])
    )
    about = "A distance is the share of rows that would have to move, from 0 to 1."
    header = ["column", "with", "distance", "if unrelated"]
    return TEMPLATES.get_template("synthetic.html").render(
        title="Synthetic and real rows",
        impossible=f"{fidelity.impossible:.1%}",
        faults=Table("", "The worst faults.", ["fault", "rows", "impossible"], "lrr", faults),
        attack=attack,
        picture=picture,
        caption=f"The mean distance is {alone:.3f}. {about}",
        pairs=Table("", f"The worst pairs. The mean is {paired:.3f}.", header, "llrr", worst),
        downstream=_downstream(columns, target) if len(columns) > 1 else None,
    )


def _marginals(columns: Mapping[str, Both]) -> Figure:
    worst = sorted(columns, key=lambda name: -columns[name].distance)[:_MOST_PANELS]
    rows = -(-len(worst) // 4)
    figure = Figure((13, 0.5 + 2.6 * rows), layout="constrained")
    for place, name in enumerate(worst, 1):
        axes, column = figure.add_subplot(rows, 4, place), columns[name]
        bars = np.sort((-np.add(*column.shares)).argsort()[:_MOST_BARS])
        for side, own, label in zip((-0.2, 0.2), column.shares, ("real", "synthetic"), strict=True):
            axes.bar(np.arange(len(bars)) + side, own[bars], 0.4, linewidth=0, label=label)
        labels = [plain(column.labels[n])[:16] for n in bars]
        axes.set_xticks(range(len(bars)), labels, rotation=90, fontsize=6)
        axes.set_title(f"{plain(name)[:30]}: {column.distance:.3f}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def _downstream(columns: Mapping[str, Both], name: str) -> Table:
    from sklearn.dummy import DummyClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    real, made = (
        np.stack(side, 1)
        for side in zip(*((x.real, x.made) for x in columns.values()), strict=True)
    )
    target, (test, rest) = [*columns].index(name), np.split(real, [len(real) // 4])

    def accuracy(rows: Array, is_constant: bool = False) -> str:
        model = make_pipeline(
            OneHotEncoder(handle_unknown="ignore"), LogisticRegression(tol=1e-3, max_iter=500)
        )
        rows = rows[:_MOST_FITTED]
        if is_constant or not 1 < len(np.unique(rows[:, target])) <= 2 * _MOST_BARS:
            model = DummyClassifier()
        model.fit(np.delete(rows, target, 1), rows[:, target])
        return f"{model.score(np.delete(test, target, 1), test[:, target]):.1%}"

    rows = [
        ["synthetic rows", accuracy(made)],
        ["the other real rows", accuracy(rest)],
        ["a constant", accuracy(rest, True)],
    ]
    caption = f"A logistic regression of {name}, scored on a quarter of the real rows."
    return Table("", caption, ["trained on", "accuracy"], "lr", rows)
