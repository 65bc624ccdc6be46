"""Write tables and a figure into a folder."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from dpkfc.escape import plain, spreadsheet
from dpkfc.experiment.report.style import STYLE, render
from dpkfc.files import write_atomically, writing


def write_artifacts(
    folder: Path,
    tables: Mapping[str, Sequence[Mapping[str, Any]]],
    draw: Callable[[Mapping[str, pd.DataFrame]], Figure],
    title: Sequence[str],
) -> None:
    """NAME.csv for each table, and then figure.pdf and figure.png. `title` has the lines."""
    frames = {name: pd.DataFrame(list(rows)) for name, rows in tables.items()}
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, frame in frames.items():
            safe = frame.map(lambda cell: spreadsheet(cell) if isinstance(cell, str) else cell)
            write_atomically(folder / f"{name}.csv", safe.to_csv(index=False).encode())
        with mpl.rc_context(STYLE):
            figure = draw(frames)
            _plain_logarithms(figure)
            figure.suptitle("\n".join(map(plain, title)), fontsize=10)
            for suffix, content in zip(("pdf", "png"), render(figure), strict=True):
                write_atomically(folder / f"figure.{suffix}", content)


def _plain_logarithms(figure: Figure) -> None:
    """Matplotlib writes these ticks as mathematics, which the style leaves unparsed."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() != "linear":
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
            low, high = axis.get_view_interval()
            if axis.get_scale() == "log" and high < 300 * low:
                axis.set_major_locator(LogLocator(subs=(1, 3)))
