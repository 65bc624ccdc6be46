"""Tests that noise and batches are as random as the accounting assumes.

Products of the signs of independent noise are fair coins, which gives exact tail bounds.
"""

import math
from collections.abc import Sequence

import torch
from scipy import stats
from torch import Tensor

from dpkfc.audit.findings import Check
from dpkfc.privacy.plan import Schedule


def closest_steps(noise: Tensor) -> tuple[int, int, float]:
    """Of noise [steps, coordinates]: the two steps whose signs agree most, and by what share."""
    signs = noise.sign()
    agreement = (signs @ signs.T).triu(1) / noise.shape[1]
    first, second = divmod(int(agreement.abs().argmax()), len(noise))
    return first, second, float(agreement[first, second])


def across_steps(noise: Tensor) -> Check:
    steps, width = noise.shape
    agreement = abs(closest_steps(noise)[2])
    chance = _hoeffding(agreement**2 * width, math.comb(steps, 2))
    return Check("noise correlation, steps", agreement, 0, chance, "noise repeats across steps")


def within_step(noise: Tensor) -> Check:
    """At every lag, so that it finds a block of noise that serves twice."""
    count = len(noise)
    power = torch.fft.rfft(noise.sign().double(), 2 * count).abs().square()
    sums, pairs = torch.fft.irfft(power)[1:count], torch.arange(count - 1, 0, -1)
    lag = (sums.square() / pairs).argmax()
    agreement = float(sums[lag].abs() / pairs[lag])
    chance = _hoeffding(agreement**2 * int(pairs[lag]), count - 1)
    return Check("noise correlation, weights", agreement, 0, chance, "noise repeats within a step")


def gaussian_shape(noise: Tensor) -> Check:
    """Kolmogorov and Smirnov's test, which is only more lenient for a scale that is estimated."""
    values = noise.flatten().double()
    found = stats.kstest((values / values.square().mean().sqrt()).nan_to_num(), "norm")
    distance, chance = float(found.statistic), float(found.pvalue)
    return Check("noise distance from Gaussian", distance, 0, chance, "the noise is not Gaussian")


def poisson_batches(batches: Sequence[Tensor], schedule: Schedule) -> list[Check]:
    """Shuffling fails the first check, and any batch of a fixed size the second."""
    rows, rate, pairs = schedule.dataset_size, schedule.rate, len(batches) // 2
    shared = sum(int(torch.isin(batches[2 * n], batches[2 * n + 1]).sum()) for n in range(pairs))
    larger = sum(len(batch) > schedule.batch_size for batch in batches)
    counts = {
        "rows shared by two batches": (shared, rows * pairs, rate**2),
        "batches above the mean size": (
            larger,
            len(batches),
            float(stats.binom.sf(schedule.batch_size, rows, rate)),
        ),
    }
    return [
        Check(
            name,
            count,
            trials * chance,
            _two_sided(count, trials, chance),
            f"the number of {name} does not fit Poisson sampling at the accounted rate",
        )
        for name, (count, trials, chance) in counts.items()
    ]


def _hoeffding(squared_score: float, tries: int) -> float:
    return min(1.0, 2 * tries * math.exp(-squared_score / 2))


def _two_sided(count: int, trials: int, chance: float) -> float:
    tails = stats.binom.cdf(count, trials, chance), stats.binom.sf(count - 1, trials, chance)
    return min(1.0, 2 * float(min(tails)))
