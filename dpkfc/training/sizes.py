"""A batch size and a number of epochs, from the number of units and the budget alone."""

import math
from fractions import Fraction
from typing import Any, Literal

from dpkfc.checks import require_count, require_number
from dpkfc.privacy.plan import require_delta

_CONVEX_BATCH, _CONVEX_EPOCHS, _CONVEX_STEPS = 4096, 30, (150, 2000)
_DEEP_EPOCHS, _DEEP_STEPS = 20, (60, 2000)
_ENOUGH_NOISE = 2.5  # past this multiplier, larger batches save under 5% of the noise


def batch_and_epochs(
    units: int,
    batch_size: int | Literal["auto"],
    epochs: float | Literal["auto"],
    epsilon: float | None,
    delta: float,
    is_convex: bool,
    is_banded: bool = False,
) -> tuple[int, Any]:
    """Fill in whichever of the two is "auto". Epochs that it chooses are an exact fraction."""
    if batch_size != "auto" and epochs != "auto":
        return batch_size, epochs
    require_count("dataset_size", units)
    require_count("batch_size", 1 if batch_size == "auto" else batch_size)
    require_number("epochs", 1 if epochs == "auto" else epochs)
    require_number("epsilon", 1 if epsilon is None else epsilon)
    require_delta(delta)
    if is_convex:  # steps are cheap, and large batches are safe
        if batch_size == "auto":
            share = 1 if epochs == "auto" else min(1, epochs / _CONVEX_EPOCHS)
            batch_size = min(_CONVEX_BATCH, math.ceil(units * share))
        steps = _within(_CONVEX_EPOCHS * units / batch_size, _CONVEX_STEPS)
    else:
        mu = _signal(epsilon, delta)
        steps = _within(4 * math.sqrt(units * mu), _DEEP_STEPS)
        # The noise multiplier is about rate x sqrt(steps) / mu.
        useful = min(_DEEP_EPOCHS, _ENOUGH_NOISE * mu * math.sqrt(steps))
        if is_banded:  # bands undo most of what a smaller batch loses, and more steps fit better
            steps = _within(2 * steps, _DEEP_STEPS)
        if batch_size == "auto":
            batch_size = min(
                units, math.ceil(units * (useful if epochs == "auto" else epochs) / steps)
            )
        else:
            steps = max(_DEEP_STEPS[0], round(useful * units / batch_size))
    return batch_size, Fraction(steps * batch_size, units) if epochs == "auto" else epochs


def _signal(epsilon: float | None, delta: float) -> float:
    """One over the multiplier of a lone Gaussian release with this budget, roughly."""
    odds = -2 * math.log(delta)
    return math.sqrt(odds + 2 * epsilon) - math.sqrt(odds) if epsilon else 1.0


def _within(steps: float, limits: tuple[int, int]) -> int:
    return min(max(limits[0], round(steps)), limits[1])
