"""audit=file: does anything that a run shares show whether the file had one row, or one user?

It is the only audit that starts before the reader, and ends with the bytes that leave.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from dpkfc.audit.findings import Finding
from dpkfc.audit.guessing import thresholded
from dpkfc.audit.shared import best_tests, signs_of
from dpkfc.audit.target import Target, claim_of
from dpkfc.errors import UsageError
from dpkfc.files import private_files, write_text, writing
from dpkfc.registry import audits, option

_TESTS = 2  # on the bytes, beside the one on the weights
Sides = Mapping[bool, Sequence[Any]]  # by whether the file had the unit


@audits.register("file")
def file(
    target: Target,
    *,
    models: Annotated[int, option("on the file, and as many on it without the row", ge=5)] = 50,
    row: Annotated[int, option("it goes, with its user; from 1 below the header", gt=0)] = 1,
    user: Annotated[str | None, option("a column of people that the run is not told of")] = None,
    roles_epsilon: Annotated[
        float | None, option("each model reuses the roles of a run with this epsilon", gt=0)
    ] = None,
) -> Finding:
    """Release models of two files that differ in one unit, and try to tell them apart."""
    apart = models // 5  # these find the tests, and do not count
    table, units = target.table(user)
    lines = [json.dumps(cells, default=str) + "\n" for cells in table]
    if row > len(lines):
        raise UsageError(f"audit.row={row} is past the file's {len(lines)} rows. Lower it.")
    others = [line for line, unit in zip(lines, units, strict=True) if unit != units[row - 1]]
    paths = {x: _saved(lines if x else others, target.home / "_files") for x in (True, False)}
    # With one seed for both files, the noise cancels from the direction of the linear test.
    pairs = {x: [target.model(f"file/{n}", None, paths[x]) for n in range(apart)] for x in paths}
    # In turns, so that neither the time nor the ledger's total tells a run's side.
    order = [(n, x) for n in range(models) for x in (n % 2 == 0, n % 2 == 1)]
    everyone = target.releases([(f"file/{n}/{x}", paths[x]) for n, x in order], roles_epsilon)
    target.train([*pairs[True], *pairs[False], *everyone])
    sides = {
        x: [m for m, (_, side) in zip(everyone, order, strict=True) if side == x] for x in paths
    }
    counted = {x: side[apart:] for x, side in sides.items()}
    scores = {"linear test on the weights": _linear_scores(target, pairs, counted)}
    signs = {x: [signs_of(target.shared(model)) for model in side] for x, side in sides.items()}
    for test in best_tests(signs[True][:apart], signs[False][:apart], _TESTS):
        scores[test.sign] = {x: [*map(test.score, side[apart:])] for x, side in signs.items()}
    claim = claim_of(everyone)
    return _best([thresholded(name, x, 0.0, claim, target.delta) for name, x in scores.items()])


def _linear_scores(target: Target, pairs: Sides, counted: Sides) -> dict[bool, list[float]]:
    shown = {x: [*map(target.movement, (*pairs[x], *counted[x]))] for x in pairs}
    blanks = {name: 0 * x for side in shown.values() for model in side for name, x in model.items()}
    moves = {x: [_flat(blanks | model) for model in side] for x, side in shown.items()}
    apart = len(pairs[True])
    inside, outside = (sum(moves[x][:apart]) / apart for x in (True, False))
    direction, middle = torch.as_tensor(inside - outside), (inside + outside) / 2
    return {x: [float(direction @ (m - middle)) for m in side[apart:]] for x, side in moves.items()}


def _best(tries: Sequence[Finding]) -> Finding:
    """Join attacks, which share the chance of a bound that is too high."""

    def highest(which: str, level: float) -> float:
        return float(max(getattr(x, which)(level / len(tries)) for x in tries))

    tables = {name: [row for x in tries for row in x.tables[name]] for name in tries[0].tables}
    bound, ceiling = partial(highest, "bound"), partial(highest, "ceiling")
    return Finding(tries[0].epsilon_claimed, bound, tables, ceiling=ceiling)


def _saved(lines: list[str], folder: Path) -> Path:
    """Both files have one name, since a statement gives it."""
    text = "".join(lines)  # ASCII, which reads alike in most encodings
    path = folder / hashlib.sha256(text.encode()).hexdigest()[:16] / "table.jsonl"
    with writing(path), private_files():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    return path


def _flat(weights: dict[str, Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in weights.values()]).nan_to_num(0, 0, 0)
