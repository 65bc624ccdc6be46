"""Draw what an additive model has learnt, as text for its card."""

from pathlib import Path

import numpy as np
import safetensors.torch

from dpkfc.data.schema import Schema
from dpkfc.data.spelling import date_of
from dpkfc.escape import markdown
from dpkfc.models.additive import additive
from dpkfc.models.effects import Effect, effects_of

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 24


def effects_section(schema: Schema, weights: Path) -> str:
    """Draw each column's curve for each output, and name the strongest pairs."""
    model = additive(schema.data())
    model.load_state_dict(safetensors.torch.load_file(weights))
    if not ((effects := effects_of(model, schema)) and effects.columns):
        return ""
    top = max(float(np.ptp(x)) for effect in effects.columns for x in effect.values) or 1
    text = (
        f"\n## What it has learnt\n\nEach curve shows how a column moves {effects.unit}. The "
        "strongest come first, all have one scale, and small wiggles are noise. Categories are "
        "sorted by their effect.\n"
    )
    for place, output in enumerate(effects.outputs):
        text += (
            f"\n| For {markdown(output)} | From | Curve | To | Height |\n|---|--:|---|---|--:|\n"
        )
        text += "".join(_row(effect, place, top) for effect in effects.columns)
    pairs = ", ".join(
        f"{' with '.join(map(markdown, x.columns))} ({_figure(x.strength)})" for x in effects.pairs
    )
    return text + f"\nThe strongest pairs, with their typical effect, are {pairs}.\n" * bool(pairs)


def _row(effect: Effect, output: int, top: float) -> str:
    values = np.array(effect.values[output])
    order = values.argsort() if effect.kind == "categories" else np.arange(len(values))
    word = {"categories": markdown, "dates": date_of}.get(effect.kind, "{:g}".format)
    first, last = (word(effect.at[place]) for place in order[[0, -1]])  # type: ignore[operator]
    shown = order[np.linspace(0, len(order) - 1, min(_WIDTH, len(order))).round().astype(int)]
    levels = (values[shown] - values.min()) / top * (len(_BARS) - 1)
    drawn = "".join(_BARS[round(level)] for level in levels)
    cells = markdown(effect.column), first, drawn, last, _figure(np.ptp(values))
    return f"| {' | '.join(cells)} |\n"


def _figure(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")
