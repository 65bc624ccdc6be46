"""Lower bounds on epsilon. Each is too high with a chance of at most `level`."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize, stats

from dpkfc.privacy.accounting import Releases, epsilon_bound

MOST_EPSILON = 100.0  # where a bound stops: JSON has no infinity


def rate_upper(count: int, trials: int, level: float) -> float:
    """Clopper and Pearson's one-sided limit."""
    return 1.0 if count == trials else float(stats.beta.isf(level, count + 1, trials - count))


def rate_lower(count: int, trials: int, level: float) -> float:
    return 1 - rate_upper(trials - count, trials, level)


def deviation_upper(squares: float, count: int, level: float) -> float:
    """Of Gaussian noise with mean 0, from the sum of `count` squares."""
    return math.sqrt(squares / stats.chi2.ppf(level, count))


def from_errors(
    false_positives: int,
    false_negatives: int,
    trials: int,
    delta: float,
    level: float,
    copies: int = 1,
) -> float:
    """From `trials` models with `copies` of a canary, and as many without."""
    limits = [
        rate_upper(errors, trials, level / 2) for errors in (false_positives, false_negatives)
    ]

    def excess(epsilon: float) -> float:  # over what group privacy allows
        logs = (epsilon * np.arange(copies + 1)).clip(max=500)
        growth, slack = math.exp(logs[-1]), delta * np.exp(logs[:-1]).sum()
        return float(
            max(1 - miss - growth * alarm - slack for alarm, miss in (limits, limits[::-1]))
        )

    return _last_positive(excess)


def from_guesses(canaries: int, guesses: int, correct: int, delta: float, level: float) -> float:
    """From one run, which held each canary by a fair coin (Steinke et al., arXiv 2305.08846)."""
    if not correct:
        return 0.0

    def excess(epsilon: float) -> float:
        chance = stats.binom(guesses, 1 / (1 + math.exp(-epsilon)))
        gaps = np.arange(1, correct + 1)
        below = (chance.pmf(correct - gaps).cumsum() / gaps).max()
        return float(level - chance.sf(correct - 1) - 2 * canaries * delta * below)

    return _last_positive(excess)


def from_releases(parts: Sequence[Releases], delta: float) -> float:
    """What these releases cost at the least. Unlike in accounting, every rounding is downwards."""
    from dp_accounting.pld import privacy_loss_distribution

    # More noise only lowers a bound, and with less than this, the distribution is vast.
    parts = [Releases(max(p.noise_multiplier, 0.05), p.rate, p.count) for p in parts if p.rate > 0]
    if not (parts := [part for part in parts if part.noise_multiplier < 1e6]):
        return 0.0
    rough = sum(epsilon_bound(p.noise_multiplier, p.rate, p.count, delta, "rdp")[0] for p in parts)
    widest = max(1 / (2 * p.noise_multiplier**2) + 10 / p.noise_multiplier for p in parts)
    # Each release loses half an interval, so all together lose under 1% in most runs.
    interval = max(rough / (500 * min(sum(p.count for p in parts), 2000)), widest / 500_000)
    first, *others = (
        privacy_loss_distribution.from_gaussian_mechanism(
            part.noise_multiplier,
            sampling_prob=part.rate,
            pessimistic_estimate=False,
            use_connect_dots=False,
            value_discretization_interval=interval,
        ).self_compose(part.count)
        for part in parts
    )
    for other in others:
        first = first.compose(other)
    # Composing cuts tails of 1e-15, and counts them against privacy.
    return min(MOST_EPSILON, max(0.0, float(first.get_epsilon_for_delta(delta + 1e-14))))


def from_one_event(chance: float, shift: float, deviation: float, delta: float) -> float:
    """With this `chance`, the canary moves a Gaussian score by `shift`."""
    if not shift or chance <= delta:
        return 0.0
    distance = min(shift / deviation, 1e3) if deviation else 1e3
    thresholds = np.linspace(0, distance + 6, 400)
    hits = chance * stats.norm.sf(thresholds - distance) - delta
    ratios = np.log(hits[hits > 0]) - stats.norm.logsf(thresholds[hits > 0])
    return min(MOST_EPSILON, float(ratios.max(initial=0)))


def _last_positive(excess: Callable[[float], float]) -> float:
    """The greatest epsilon that the evidence rules out."""
    if excess(0) <= 0:
        return 0.0
    if excess(MOST_EPSILON) > 0:
        return MOST_EPSILON
    return float(optimize.brentq(excess, 0, MOST_EPSILON, xtol=1e-7))
