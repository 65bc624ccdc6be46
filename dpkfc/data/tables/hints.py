"""Warn of columns that look like ids, that give the label away, or whose numbers cannot be read.

These read the rows without noise. They only print or refuse, and change nothing that is trained.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dpkfc.data.examples import report_each
from dpkfc.data.spelling import DATE, quote, word
from dpkfc.data.storage import Array
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.people import least_ids
from dpkfc.data.tables.rows import Chunk, TableFile
from dpkfc.errors import UsageError

_LEAST_ROWS = 100
_NUMBER_WITH_UNIT = re.compile(r"-?[\d.,]+ ?[a-zµ/]{1,6}", re.I)
_HOLDS_DATES = "seems to hold dates"
_PACKED_DATE = re.compile(r"(?:19|20)\d\d[01]\d[0-3]\d|\d\d?[a-z]{3}\d{4}", re.I)
_BINS, _MOST_CLASSES = 32, 20
_LEAKY_AUC, _LEAKY_R2 = 0.92, 0.95


def require_header(file: TableFile, head: Chunk) -> None:
    """Refuse a header that looks like a row, since a synthetic table would publish it."""
    for name, heading in file.headings.items():
        text = heading.strip()
        is_value = re.fullmatch(r"[-+]?[\d.,]+", text) or re.match(DATE, text.lower())
        if text and (is_value or word(text) in head[name].words):
            raise UsageError(
                f"{file.path} seems to lack a header: its first line has {quote(text)}, and would "
                "be published. Name the columns with 'dataset.columns=[a,b]'. If it is the header, "
                "show that by naming one column, as with dataset.label."
            )


def warn_of_columns(chunk: Chunk, names: Sequence[str], objective: str) -> None:
    """Look at the first rows of the columns that have no role."""
    if len(chunk.rows) < _LEAST_ROWS:
        return
    doubts = {name: _doubt(chunk, name, objective) for name in names}
    for name, doubt in doubts.items() if objective == "density" else ():
        if doubt and doubt.startswith(_HOLDS_DATES):  # its synthetic cells would be no dates
            raise UsageError(f"column {name} {doubt} If they are numbers, state their range.")
    report_each({name: f"column {name} {x}" for name, x in doubts.items() if x})


def mixed_units(name: str, parts: Sequence[Cells]) -> str | None:
    """Object to a column of quantities that are not all in one unit."""
    rows, examples = Counter[str](), {}
    for cells in parts:
        counts = np.bincount(cells.codes)
        for place, found in cells.dressed.items():
            if found.unit:
                rows[found.unit] += int(counts[place])
                examples[found.unit] = cells.text(place)
    common = [unit for unit, count in rows.most_common(2) if count > rows.total() / 100]
    if len(common) < 2 or rows.total() < sum(len(x.codes) for x in parts) / 4:
        return None
    both = " and ".join(quote(examples[unit]) for unit in common)
    return (
        f"column {name} has several units, as in {both}. "
        f"Convert them to one, or state dataset.categories.{name}"
    )


def _doubt(chunk: Chunk, name: str, objective: str) -> str | None:
    label = chunk[chunk.source.labels[0]] if chunk.source.labels else None
    cells = chunk[name]
    rows, numbers = ~cells.missing[cells.codes], cells.quantities
    if advice := _unread_values(cells):
        return advice
    distinct = (~cells.missing).sum() / max(_LEAST_ROWS, rows.sum())
    is_measured = (numbers % 1 > 0).any() or np.isfinite(cells.dates()).any()
    if not is_measured and distinct > (0.5 if least_ids(name) else 0.98):
        remedy = (
            "Add" if distinct >= 1 else f"If it names people, set dataset.user={name}. Else add"
        )
        advice = f" For free text, set dataset.text={name}." if np.isnan(numbers).all() else ""
        return (
            f"has another value in most rows, so it is probably an id. {remedy} it to "
            f"dataset.ignore.{advice}"
        )
    if label is None:
        return None
    groups: Array = cells.meanings[cells.codes]
    if np.isfinite(numbers).sum() > _BINS:
        edges = np.nanquantile(numbers[cells.codes], np.linspace(0, 1, _BINS + 1))
        groups = edges.searchsorted(numbers[cells.codes])
    if objective == "regression":
        leaks = _explained(groups, np.nan_to_num(label.quantities[label.codes])) > _LEAKY_R2
    else:
        classes = label.meanings[label.codes]
        found, counts = np.unique(classes, return_counts=True)
        scores = [_auc(groups, classes == x) for x in found[counts >= 20][:_MOST_CLASSES]]
        leaks = len(scores) > 1 and float(np.mean(scores)) > _LEAKY_AUC
    if not leaks:
        return None
    return (
        "alone predicts the label very well, and may give it away. If it is not known at the time "
        "of a prediction, add it to dataset.ignore."
    )


def _unread_values(cells: Cells) -> str | None:
    """Discovery takes a number with an unknown unit for a word, and 20201231 for a number."""
    if len(cells) < _BINS:  # so few values do well as categories
        return None
    texts = [text.strip() for text in cells.texts.take(cells.codes[:1000]).to_pylist() if text]
    if texts and all(map(_PACKED_DATE.fullmatch, texts)):
        return f"{_HOLDS_DATES}, such as {quote(texts[0])}. Write them as 2020-12-31."
    unread = cells.codes[:1000][np.isnan(cells.quantities[cells.codes[:1000]])]
    odd = [
        *filter(_NUMBER_WITH_UNIT.fullmatch, map(str.strip, cells.texts.take(unread).to_pylist()))
    ]
    if len(odd) > len(texts) / 20:
        return (
            f"has cells such as {quote(odd[0])}, which are read as words, so its numbers may be "
            "lost. Write plain numbers."
        )
    return None


def _mean_of_others(groups: Array, values: Array) -> Array:
    """Predict each odd row by the mean of the even rows in its group."""
    places = np.unique(groups, return_inverse=True)[1]
    sums, counts = (np.bincount(places[::2], x, places.max() + 1) for x in (values[::2], None))
    return ((sums + values.mean()) / (counts + 1))[places[1::2]]


def _explained(groups: Array, values: Array) -> float:
    errors = values[1::2] - _mean_of_others(groups, values)
    return float(1 - np.square(errors).mean() / (values.var() or np.nan))


def _auc(groups: Array, is_in: Array) -> float:
    scores, truth = _mean_of_others(groups, is_in.astype(float)), is_in[1::2]
    others = np.sort(scores[~truth])
    below = sum(others.searchsorted(scores[truth], side).sum() for side in ("left", "right"))
    return float(below / max(1, 2 * len(others) * truth.sum()))
