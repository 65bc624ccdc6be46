"""For synthesis: a whole row as one text, after its codes, whose counts are paid for."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dpkfc.data.source import Form
from dpkfc.data.texts.chats import Piece, RowError, Template, chat_of, form_of, text_of
from dpkfc.data.types import Data, Discovery, Split
from dpkfc.engine.batches import IGNORED
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.histograms import noisy_counts
from dpkfc.privacy.plan import Demand

_MOST_LOST = 0.5  # of the rows, whose codes are too rare to be written
_TURN = re.compile(r"(?:^|\n\n)(System|User|Assistant|Tool|Prompt|Completion): ")


def code_line(names: Sequence[str], values: Sequence[str]) -> str:
    """Write a row's codes in ordinary words, from which an untrained model can go on too."""
    lines = [f"{name}: {value}\n" for name, value in zip(names, values, strict=True)]
    return "".join([*lines, "text:"])


def whole_pieces(template: Template, row: Mapping[str, Any], line: str) -> list[Piece]:
    """Tokenize a row so that the model learns all of it but the `line` of its codes."""
    if (form := form_of(row)) == "text":
        text = text_of(row["text"])
    elif form == "completion":
        text = "\n\n".join(f"{x.title()}: {text_of(row.get(x))}" for x in ("prompt", "completion"))
    else:
        text = "\n\n".join(f"{x['role'].title()}: {x['content']}" for x in chat_of(row)[0])
    return [Piece(template.start(line)), Piece([*template.plain(f" {text}"), template.end], True)]


def row_of(text: str, form: Form) -> dict[str, Any] | None:
    """Read back what a model has written in that way, or return None if it is no such row."""
    if form == "text":
        return {"text": text.strip()} if text.strip() else None
    first, *parts = _TURN.split(text.strip())
    turns = [(role.lower(), x.strip()) for role, x in zip(parts[::2], parts[1::2], strict=True)]
    if first or not all(content for _, content in turns):
        return None
    if form == "completion":
        return dict(turns) if [role for role, _ in turns] == ["prompt", "completion"] else None
    while turns and turns[-1][0] != "assistant":
        turns.pop()
    try:
        chat, _ = chat_of({"messages": [{"role": a, "content": b} for a, b in turns], "prompt": []})
    except RowError:
        return None
    row = (
        {"messages": chat} if form == "messages" else {"prompt": chat[:-1], "completion": chat[-1:]}
    )
    return row if chat else None


def codes_of(
    rows: Split, known: Mapping[tuple[int, ...], tuple[str, ...]]
) -> list[tuple[str, ...]]:
    """Find each row's codes by the tokens before its first target."""
    starts = (rows.targets != IGNORED).int().argmax(1).tolist()
    lines = zip(torch.as_tensor(rows.inputs), starts, strict=True)
    return [known[(*ids[:start].tolist(),)] for ids, start in lines]


@dataclass(frozen=True, eq=False)
class CodeDiscovery(Discovery):
    """Counts the combinations of codes with noise, and keeps those that stand out."""

    data: Data
    demand = Demand(1, (1.0,))

    @property
    def columns(self) -> Sequence[str]:
        return self.data.source.codes

    def run(
        self, rows: Split, units: int, stages: Sequence[NoisySum], failure: float
    ) -> dict[str, Any]:
        codes, counts = zip(*sorted(Counter(codes_of(rows, self.data.codes)).items()), strict=True)
        (noisy,) = noisy_counts([np.array(counts, float)], [1.0], stages[0], failure)
        pairs = zip(codes, noisy.counts.tolist(), strict=True)
        return {"codes": [[[*x], round(count)] for x, count in pairs if count > noisy.threshold]}

    def shortfall(self, found: dict[str, Any], rows: Split | None = None) -> str | None:
        kept = sum(count for _, count in found["codes"])
        if kept and (rows is None or kept > (1 - _MOST_LOST) * len(rows)):
            return None
        return (
            "most rows have codes that are too rare to be found at this epsilon. Name fewer "
            "columns in dataset.codes, or coarser ones"
        )

    def resolve(self, found: dict[str, Any]) -> Data:
        counts = tuple(((*values,), count) for values, count in found["codes"])
        return replace(self.data, source=replace(self.data.source, code_counts=counts))
