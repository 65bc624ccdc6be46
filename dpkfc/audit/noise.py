"""The noise of one kind of release, step after step, and the tests that it has to pass.

Products of the signs of independent noise are fair coins, which gives exact tail bounds.
"""

import math
from collections.abc import Sequence

import torch
from scipy import stats
from torch import Tensor

from dpkfc.audit.findings import Check

_KEPT_OF_EACH_STEP, _KEPT_OF_THE_FIRST = 2**14, 2**21  # coordinates
# With fewer, the rare exact zero of float32 noise would pass for a coordinate that gets none.
_STEPS_FOR_ONE_COORDINATE = 8


class NoiseLog:
    """Keeps statistics of the noise over many steps, to test its scale, law and independence."""

    def __init__(self) -> None:
        self.sizes: list[int] = []  # of the tensors
        self._squares: list[Tensor] = []  # for each step, a sum for each tensor
        self._samples: list[Tensor] = []
        self._first = self._signs = self._own_squares = self._agreement = torch.zeros(())

    def add(self, noise: Sequence[Tensor]) -> None:
        """Record one step's noise, given as flat tensors."""
        whole = torch.cat(list(noise))
        if not self.sizes:
            self.sizes, self._first = [len(x) for x in noise], whole[:_KEPT_OF_THE_FIRST].clone()
        self._squares.append(torch.stack([x.double().square().sum() for x in noise]))
        self._samples.append(whole[:: math.ceil(len(whole) / _KEPT_OF_EACH_STEP)].clone())
        self._own_squares = self._own_squares + whole.square()
        self._agreement, self._signs = self._agreement + self._signs * whole.sign(), whole.sign()

    @property
    def samples(self) -> Tensor:
        """The noise in evenly spaced coordinates, as [steps, coordinates]."""
        return torch.stack(self._samples)

    @property
    def by_tensor(self) -> list[tuple[float, int]]:
        """Each tensor's sum of squared noise over all steps, and the number of values in it."""
        totals = torch.stack(self._squares).sum(0).tolist()
        return [(s, n * len(self._squares)) for s, n in zip(totals, self.sizes, strict=True)]

    def checks(self, name: str, deviation: float) -> list[Check]:
        """Test that the noise is Gaussian, has at least this deviation, and does not repeat."""
        steps, width = len(self._squares), sum(self.sizes)
        in_steps = [
            pair for row in self._squares for pair in zip(row.tolist(), self.sizes, strict=True)
        ]
        scales = {
            "deviation": _least(self.by_tensor, deviation),
            "deviation, a step": _least(in_steps, deviation),
        }
        repeats = {"within a step": _within(self._first)} if width > 1 else {}
        if steps > 1:
            agreement = abs(closest_steps(samples := self.samples)[2])
            repeats["across steps"] = _hoeffding(agreement, samples.shape[1], math.comb(steps, 2))
        if steps >= _STEPS_FOR_ONE_COORDINATE:
            least = [(float(self._own_squares.min()), steps)]
            scales["deviation, a weight"] = _least(least, deviation, tries=width)
            agreement = float(self._agreement.abs().max()) / (steps - 1)
            repeats["in a weight"] = _hoeffding(agreement, steps - 1, width)
        distance, chance = _from_gaussian(self.samples[:16].flatten().double())
        too_little, repeated = f"the {name} sum gets too little noise", f"the {name} noise repeats"
        checks = [
            Check(f"{name} noise {kind}", found, deviation, p, too_little)
            for kind, (found, p) in scales.items()
        ]
        checks += [
            Check(f"{name} noise correlation {kind}", found, 0, p, repeated)
            for kind, (found, p) in repeats.items()
        ]
        fault = f"the {name} noise has another law"
        return [*checks, Check(f"{name} noise shape", distance, 0, chance, fault)]


def closest_steps(noise: Tensor) -> tuple[int, int, float]:
    """Find the two steps of noise [steps, coordinates] whose signs are most correlated.

    Returns their indices and the mean product of their signs, which may be negative.
    """
    signs = noise.sign()
    agreement = (signs @ signs.T).triu(1) / noise.shape[1]
    first, second = divmod(int(agreement.abs().argmax()), len(noise))
    return first, second, float(agreement[first, second])


def _least(
    groups: Sequence[tuple[float, int]], deviation: float, tries: int = 0
) -> tuple[float, float]:
    """The deviation of the group that is least likely to have enough, and its p-value."""
    usable = [(s, n) for s, n in groups if n >= _STEPS_FOR_ONE_COORDINATE] or [(deviation**2, 1)]
    squares, counts = zip(*usable, strict=True)
    chances = stats.chi2.cdf([s / (deviation * (1 - 1e-6)) ** 2 for s in squares], counts)
    worst = int(chances.argmin())
    p_value = min(1.0, float(chances[worst]) * (tries or len(usable)))
    return math.sqrt(squares[worst] / counts[worst]), p_value


def _within(noise: Tensor) -> tuple[float, float]:
    """Test one step's noise for correlation at every lag, to find a block that serves twice."""
    count = len(noise)
    power = torch.fft.rfft(noise.sign().double(), 2 * count).abs().square()
    sums, pairs = torch.fft.irfft(power)[1:count], torch.arange(count - 1, 0, -1)
    lag = (sums.square() / pairs).argmax()
    return _hoeffding(float(sums[lag].abs() / pairs[lag]), int(pairs[lag]), count - 1)


def _hoeffding(agreement: float, coins: int, tries: int) -> tuple[float, float]:
    return agreement, min(1.0, 2 * tries * math.exp(-(agreement**2) * coins / 2))


def _from_gaussian(values: Tensor) -> tuple[float, float]:
    """Kolmogorov and Smirnov's test, which is only more lenient for a scale that is estimated."""
    found = stats.kstest((values / values.square().mean().sqrt()).nan_to_num(), "norm")
    return float(found.statistic), float(found.pvalue)
