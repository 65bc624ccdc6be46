"""Compare synthetic texts with the real ones, and with those of the untrained model."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dpkfc import registry
from dpkfc.data import Data, Split
from dpkfc.data.texts.codes import codes_of, row_of
from dpkfc.data.texts.text import keys_of
from dpkfc.engine.batches import IGNORED, device_of
from dpkfc.experiment.assembly.discovery import as_trained
from dpkfc.experiment.assembly.finding import Run
from dpkfc.experiment.report.markup import TEMPLATES
from dpkfc.experiment.report.tables import Table
from dpkfc.files import write_text
from dpkfc.releases.synthesis.texts import synthetic_texts, template_of
from dpkfc.shipping.model import Model
from dpkfc.terminal import print_table, say

_MOST = 2000  # rows of each kind
_HEADER = ["rows", "n", "words: 10%", "median", "90%", "repeats", "copies", "classifier"]


class _Texts(NamedTuple):
    texts: list[str]
    labels: list[str]  # the first code


def compare(run: Run, model: Model, made: Sequence[dict[str, Any]]) -> None:
    """Write `comparison.html` for a set, and print its table."""
    data, source, made = as_trained(run), model.schema.source, made[:_MOST]
    assert source.form
    if len(made) < 10:
        return
    real = _real(data, data.train, model, len(data.train))
    longest = int((data.train.targets != IGNORED).sum(1).max())  # or it may never stop
    say("for comparison, the untrained model writes too")
    untrained = registry.models.build(run.config.model, data).to(device_of(model.module))
    blind = synthetic_texts(untrained, model.schema, len(made), run.config.seed, longest, 1)

    def texts(rows: Sequence[dict[str, Any]]) -> _Texts:
        contents = [_flat([row[x] for x in source.texts]) for row in rows]
        return _Texts(contents, [row[source.codes[0]] if source.codes else "" for row in rows])

    kinds = {
        "real": _Texts(*(x[: len(made)] for x in real)),
        "synthetic": texts(made),
        "untrained": texts(blind),
    }
    test, known = _real(data, data.test, model, _MOST), {*real.texts}
    rows = [
        _row(name, x, test, None if name == "real" else known)
        for name, x in kinds.items()
        if x.texts
    ]
    table = Table("", "", _HEADER, "l" + "r" * (len(_HEADER) - 1), rows)
    page = TEMPLATES.get_template("synthetic_texts.html").render(
        title="Synthetic and real texts",
        table=table,
        code=source.codes[0] if source.codes else None,
        held_out=len(test.texts),
        samples=Table(
            "", "", ["row"], "l", [[json.dumps(x, ensure_ascii=False)] for x in made[:10]]
        ),
    )
    write_text(path := run.folder.path / "comparison.html", page)
    say(f"\ncompared with the real rows, NOT PRIVATE: {path}")
    print_table(_HEADER, rows)


def _real(data: Data, split: Split, model: Model, most: int) -> _Texts:
    """Read some rows back from their tokens, in random order."""
    form, tokenizer = data.source.form, template_of(model.schema).tokenizer
    assert form
    some = split.rows(torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:most])
    decoded = (tokenizer.decode(x[x != IGNORED], skip_special_tokens=True) for x in some.targets)
    rows = (row_of(text, form) or dict.fromkeys(keys_of(form), "") for text in decoded)
    labels = [x[0] for x in codes_of(some, data.codes)] if data.codes else [""] * len(some)
    return _Texts([_flat([*row.values()]) for row in rows], labels)


def _flat(cells: list[Any]) -> str:
    parts = ([x] if isinstance(x, str) else [turn["content"] for turn in x] for x in cells)
    return "\n".join(text for part in parts for text in part)


def _row(name: str, own: _Texts, test: _Texts, real: set[str] | None) -> list[str]:
    count, words = len(own.texts), [len(text.split()) for text in own.texts]
    copies = "" if real is None else f"{sum(text in real for text in own.texts) / count:.1%}"
    lengths = (f"{x:.0f}" for x in np.quantile(words, [0.1, 0.5, 0.9]))
    repeats = f"{1 - len({*own.texts}) / count:.1%}"
    return [name, f"{count:,}", *lengths, repeats, copies, _accuracy(own, test)]


def _accuracy(train: _Texts, test: _Texts) -> str:
    """Predict the first code of the held-out real rows, from their words."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    if len({*train.labels}) < 2 or not test.texts:
        return ""
    words = HashingVectorizer(n_features=2**16, alternate_sign=False, norm=None)
    classifier = make_pipeline(words, TfidfTransformer(sublinear_tf=True), LogisticRegression(C=10))
    return f"{classifier.fit(*train).score(*test):.1%}"
