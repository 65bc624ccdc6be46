"""A page that sets synthetic rows beside the real ones. It reads those without noise."""

import itertools

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from dpkfc.data.storage import Array
from dpkfc.escape import plain
from dpkfc.experiment.report.markup import TEMPLATES
from dpkfc.experiment.report.style import STYLE, render
from dpkfc.experiment.report.tables import Table
from dpkfc.releases.synthesis.cells import Coding

_MOST_PANELS, _MOST_BARS, _MOST_PAIRED = 24, 26, 60


def distance(real: Array, made: Array) -> float:
    """Compute the total variation between the joint shares of the codes in some columns."""
    both = np.concatenate([real, made])
    cells = np.ravel_multi_index(tuple(both.T), tuple(both.max(0) + 1))
    shares = (
        np.bincount(x, minlength=cells.max() + 1) / len(x) for x in np.split(cells, [len(real)])
    )
    return float(np.abs(np.subtract(*shares)).sum() / 2)


def comparison_page(coding: Coding, real_codes: Tensor, made_codes: Tensor) -> str:
    """Write the page, from the codes of real rows in random order and of synthetic ones."""
    real, made, names = real_codes.numpy(), made_codes.numpy(), [*coding.table.columns]
    alone = [distance(real[:, [n]], made[:, [n]]) for n in range(len(names))]
    pairs = {
        pair: distance(real[:, pair], made[:, pair])
        for pair in itertools.combinations(range(min(len(names), _MOST_PAIRED)), 2)
    }
    shuffled = np.random.default_rng(0).permuted(real, axis=0)
    worst = [
        [
            names[a],
            names[b],
            f"{pairs[a, b]:.3f}",
            f"{distance(real[:, (a, b)], shuffled[:, (a, b)]):.3f}",
        ]
        for a, b in sorted(pairs, key=lambda pair: -pairs[pair])[:12]
    ]
    with mpl.rc_context(STYLE):
        picture = render(_marginals(coding, real, made, alone))[1]
    about = "A distance is the share of rows that would have to move, from 0 to 1."
    header = ["column", "with", "distance", "if unrelated"]
    mean = np.mean([*pairs.values()] or [0])
    return TEMPLATES.get_template("synthetic.html").render(
        title="Synthetic and real rows",
        picture=picture,
        caption=f"The mean distance is {np.mean(alone):.3f}. {about}",
        pairs=Table("", f"The worst pairs. The mean is {mean:.3f}.", header, "llrr", worst),
        downstream=_downstream(coding, real, made) if len(names) > 1 else None,
    )


def _marginals(coding: Coding, real: Array, made: Array, distances: list[float]) -> Figure:
    shown = sorted(np.argsort(distances)[::-1][:_MOST_PANELS])
    rows, names = -(-len(shown) // 4), [*coding.table.columns]
    figure = Figure((13, 0.5 + 2.4 * rows), layout="constrained")
    for place, column in enumerate(shown, 1):
        axes, labels = figure.add_subplot(rows, 4, place), coding.labels(names[column])
        shares = [np.bincount(x[:, column], minlength=len(labels)) / len(x) for x in (real, made)]
        bars = np.sort((-shares[0] - shares[1]).argsort()[:_MOST_BARS])
        for side, own, name in zip((-0.2, 0.2), shares, ("real", "synthetic"), strict=True):
            axes.bar(np.arange(len(bars)) + side, own[bars], 0.4, linewidth=0, label=name)
        axes.set_xticks(
            range(len(bars)), [plain(labels[n])[:12] for n in bars], rotation=90, fontsize=6
        )
        axes.set_title(f"{plain(names[column])[:30]}: {distances[column]:.3f}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def _downstream(coding: Coding, real: Array, made: Array) -> Table:
    from sklearn.dummy import DummyClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    names = [*coding.table.columns]
    last = [x.name for x in coding.source.written if x.name in names][-1]
    target = names.index(coding.source.outcome if coding.source.outcome in names else last)
    test, rest = np.split(real, [len(real) // 4])

    def accuracy(rows: Array, is_constant: bool = False) -> str:
        model = make_pipeline(
            OneHotEncoder(handle_unknown="ignore"), LogisticRegression(tol=1e-3, max_iter=500)
        )
        if is_constant or len(np.unique(rows[:, target])) < 2:
            model = DummyClassifier()
        model.fit(np.delete(rows, target, 1), rows[:, target])
        return f"{model.score(np.delete(test, target, 1), test[:, target]):.1%}"

    rows = [
        ["synthetic rows", accuracy(made)],
        ["the other real rows", accuracy(rest)],
        ["a constant", accuracy(rest, True)],
    ]
    caption = f"A logistic regression of {names[target]}, scored on a quarter of the real rows."
    return Table("", caption, ["trained on", "accuracy"], "lr", rows)
