"""Draw what an additive model has learnt, as text for its card."""

from pathlib import Path

import safetensors.torch
import torch

from dpkfc.data.schema import Schema
from dpkfc.data.tables.columns import Columns, Range
from dpkfc.escape import markdown
from dpkfc.models.additive import Curves, additive

_BARS, _POINTS, _MOST_PAIRS = "▁▂▃▄▅▆▇█", 24, 5


@torch.no_grad()
def effects_section(schema: Schema, weights: Path) -> str:
    """Draw each number's curve and name the strongest pairs, for two classes or a regression."""
    table, model = schema.encoder, additive(schema.data())
    model.load_state_dict(safetensors.torch.load_file(weights))
    curves, line = model[0], model.get_parameter("1.weight").detach()
    assert isinstance(table, Columns)
    assert isinstance(curves, Curves)
    if schema.target_range:
        what, line = (
            "the prediction",
            line[0] * (schema.target_range[1] - schema.target_range[0]) / 2,
        )
    elif schema.objective == "classification" and schema.class_names and schema.classes == 2:
        what, line = f"the log odds of {markdown(schema.class_names[1])}", line.diff(dim=0)[0]
    else:
        return ""
    numbers = {markdown(name): x for name, x in table.columns.items() if isinstance(x, Range)}
    if not numbers:
        return ""
    effects = []
    for place in curves.places:
        grid = torch.zeros(_POINTS, table.width)
        grid[:, curves.places + 1] = 1  # while the others are missing, no pair has a part
        grid[:, place], grid[:, place + 1] = torch.linspace(-1, 1, _POINTS), 0
        effects.append((effect := curves(grid) @ line) - effect.min())
    rows, top = "", float(torch.stack(effects).max()) or 1
    for (name, column), effect in zip(numbers.items(), effects, strict=True):
        drawn = "".join(_BARS[round(x / top * (len(_BARS) - 1))] for x in effect.tolist())
        rows += f"| {name} | {column.ends[0]} | {drawn} | {column.ends[1]} | {effect.max():.3g} |\n"
    names, strengths = [*numbers], curves.pair_strengths(line)
    pairs = ", ".join(
        "{} with {} ({:.2g})".format(*(names[x] for x in curves.pairs[:, n]), strengths[n])
        for n in strengths.argsort(descending=True)[:_MOST_PAIRS]
    )
    return (
        f"\n## What it has learnt\n\nEach curve shows how a number moves {what}. All have one "
        "scale, and small wiggles are noise.\n\n| Column | From | Curve | To | Height |\n"
        f"|---|--:|---|---|--:|\n{rows}"
    ) + f"\nThe strongest pairs, with their typical effect, are {pairs}.\n" * bool(pairs)
