"""What a guarantee allows an attacker: the members that any test finds, and changing a unit."""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, Context

import numpy as np

from dpkfc.privacy.accounting import (
    ORDERS,
    Accountant,
    Releases,
    compose,
    divergence_of_change,
    loss_distribution,
    merged,
    pure_epsilon,
    renyi_divergence,
    renyi_epsilon,
)

# A trade-off curve has the highest rate of true positives at each of these rates of false ones.
Curve = Sequence[float]
_DECADES, _POINTS, _LINES = 4, 10, 3  # the last two are of each decade
FALSE_RATES = np.logspace(-_DECADES, 0, _DECADES * _POINTS + 1)
_NAMED = (0.001, 0.01, 0.1)
_GRID = 1 / 2000  # of the privacy loss, as a share of epsilon


def trade_off(releases: tuple[Releases, ...], delta: float, accountant: Accountant) -> Curve:
    """Bound the true positives of any test for one unit, at each of `FALSE_RATES`."""
    if math.isinf(epsilon := compose(releases, delta, accountant).epsilon):
        return [1.0] * len(FALSE_RATES)
    failure = sum(part.failure for part in releases)
    if not _has_distribution(releases, delta, accountant):
        divergences = {a: sum(renyi_divergence(x, a) for x in releases) for a in ORDERS[:-2]}
        curve = trade_off_of_divergences(divergences, failure)
        return _rounded_up(np.minimum(curve, _allowed(np.array([epsilon]), np.array([delta]))))
    noisy = [merged(part) for part in releases if not part.pure]
    distribution = loss_distribution(noisy, _GRID * epsilon)
    epsilons = np.linspace(0, min(1.5 * epsilon, 30), 400)
    # A pure release moves the privacy loss up or down, at the odds of randomised response.
    step = pure_epsilon(releases)
    up, down = (np.array(distribution.get_delta_for_epsilon(epsilons + x)) for x in (-step, step))
    deltas = (math.exp(step) * up + down) / (math.exp(step) + 1)
    return _rounded_up(_allowed(epsilons, deltas + failure))


def trade_off_of_divergences(divergences: Mapping[int, float], failure: float) -> Curve:
    """Bound the same from Renyi divergences, which no test's two rates can exceed."""
    orders, limits = (np.array([*x], float)[:, None] for x in (divergences, divergences.values()))
    false = FALSE_RATES[:-1]
    low, high = np.tile(false, (len(orders), 1)), np.ones((len(orders), len(false)))
    for _ in range(30):
        true = (low + high) / 2
        accused = orders * np.log(true) + (1 - orders) * np.log(false)
        cleared = orders * np.log1p(-true) + (1 - orders) * np.log1p(-false)
        is_possible = np.logaddexp(accused, cleared) <= (orders - 1) * limits
        low, high = np.where(is_possible, true, low), np.where(is_possible, high, true)
    return _rounded_up(np.append(high.min(0) + failure, 1))


def epsilon_of_change(
    releases: tuple[Releases, ...], delta: float, accountant: Accountant
) -> float:
    """Bound epsilon for changing one unit, which is what hides an attribute of a known member."""
    if math.isinf(epsilon := compose(releases, delta, accountant).epsilon):
        return epsilon
    left = delta - 2 * sum(part.failure for part in releases)
    if _has_distribution(releases, delta, accountant):
        noisy = [merged(part) for part in releases if not part.pure]
        distribution = loss_distribution(noisy, 2 * _GRID * epsilon, changes=True)
        return 2 * pure_epsilon(releases) + float(distribution.get_epsilon_for_delta(left))
    return min(
        renyi_epsilon(order, sum(divergence_of_change(x, order) for x in releases), left)
        for order in ORDERS[:-3]
    )


def attack_tpr(curve: Curve) -> dict[str, float]:
    """Read a curve at the rates of false positives that reports name."""
    return {f"{rate:g}": curve[int(abs(FALSE_RATES - rate).argmin())] for rate in _NAMED}


def describe(curve: Curve) -> str:
    """Put those rates into a sentence's end."""
    *some, last = (
        f"{percent(true)} at {percent(float(false))}" for false, true in attack_tpr(curve).items()
    )
    return f"{', '.join(some)} and {last} false positives"


def percent(share: float) -> str:
    """Write a share as a percentage."""
    return f"{100 * share:.3g}%"


def plotted(curve: Curve) -> str:
    """Draw a curve in plain text, with both axes logarithmic, above that of a blind guess."""
    grid = [[" "] * len(curve) for _ in range(_DECADES * _LINES + 1)]
    for mark, rates in ((".", FALSE_RATES), ("*", curve)):
        for column, rate in enumerate(rates):
            grid[round(-_LINES * math.log10(rate))][column] = mark
    lines = ["members found: * at most, . by guessing"]
    for number, cells in enumerate(grid):
        decade, between = divmod(number, _LINES)
        lines.append(f"{'' if between else percent(0.1**decade):>6} |{''.join(cells)}".rstrip())
    ticks = "".join(percent(rate).ljust(_POINTS) for rate in FALSE_RATES[::_POINTS])
    axis = ("-" * (_POINTS - 1)).join("+" * (_DECADES + 1))
    return "\n".join([*lines, f"{'':8}{axis}", f"{'':8}{ticks}others wrongly accused"])


def _has_distribution(releases: tuple[Releases, ...], delta: float, accountant: Accountant) -> bool:
    is_plain = all(not part.event and part.group == 1 for part in releases)
    return is_plain and compose(releases, delta, accountant).accountant in ("pld", "prv")


def _allowed(epsilons: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Each (epsilon, delta) bounds a curve by two lines (Kairouz et al., arXiv 1311.0776)."""
    odds, deltas = np.exp(np.minimum(epsilons, 100))[:, None], deltas[:, None]
    return np.minimum(odds * FALSE_RATES + deltas, 1 - (1 - deltas - FALSE_RATES) / odds).min(0)


def _rounded_up(rates: np.ndarray) -> Curve:
    digits = Context(3, ROUND_CEILING)
    return [float(digits.create_decimal(repr(x))) for x in rates.clip(FALSE_RATES, 1).tolist()]
