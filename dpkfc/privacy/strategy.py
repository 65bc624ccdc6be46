"""Choose the strategy matrix C of banded noise, for the optimizer that will add that noise up.

C is lower triangular and Toeplitz, so its first column c says all. The steps get the noise C^-1 z.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpkfc.privacy.correlation import divided

_HORIZON = 1024  # steps. The best coefficients of a longer run are nearly the same.
_MEMORY = 2**30  # bytes of earlier noise, at 8 a weight


@dataclass(frozen=True)
class Workload:
    """How a run's noise reaches its weights. All of it is public.

    Attributes:
        momentum: of SGD, or Adam's first beta.
        lr_schedule: the share of the rate to use, from the share of the run that is done.
        weights: how many are trained, or 0 if that is not known yet.
    """

    momentum: float = 0.9
    lr_schedule: Callable[[float], float] = lambda done: 1.0
    weights: int = 0

    @property
    def most_bands(self) -> int:
        """The most whose earlier noise fits into the bound on memory."""
        return 1 + _MEMORY // (8 * max(1, self.weights))

    def strategy(self, bands: int, steps: int) -> "Strategy":
        """Find the coefficients that leave the least noise in the weights, over all steps."""
        steps = max(bands, min(steps, _HORIZON))
        rates = tuple(float(self.lr_schedule(step / steps)) for step in range(steps))
        return _optimised(bands, self.momentum, rates)


class Strategy(NamedTuple):
    """C's first column, of norm 1, and the squared error that draws of deviation 1 then leave."""

    coefficients: tuple[float, ...]
    error: float


@functools.lru_cache(maxsize=64)
def _optimised(bands: int, momentum: float, rates: tuple[float, ...]) -> Strategy:
    from scipy.optimize import minimize

    form = _error_form(rates)
    fading = momentum ** np.arange(len(rates), dtype=float)

    def log_error(c: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        moves = divided(fading, c)  # how one draw moves the weights at each later step, at rate 1
        pull = form @ moves
        back = divided(pull[::-1], c)[::-1]  # d moves / d c_j = -x^j moves / c
        slope = -2 * np.array([back[j:] @ moves[: len(moves) - j] for j in range(bands)])
        error, square = moves @ pull, c @ c
        return float(np.log(error * square)), slope / error + 2 * c / square

    # The series of (1 - x)^-1/2 is where it starts. Coefficients that fall keep C^-1 bounded, so
    # the search is over their drops.
    start = np.cumprod([1.0, *(1 - 0.5 / np.arange(1, bands))])
    summed = np.triu(np.ones((bands, bands)))

    def of_drops(drops: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        value, slope = log_error(summed @ drops)
        return value, slope @ summed

    bounds = [(1e-6, None)] * bands
    drops = minimize(of_drops, -np.diff(start, append=0), jac=True, bounds=bounds, tol=1e-6).x
    best = summed @ drops
    return Strategy((*(best / np.linalg.norm(best)).tolist(),), float(np.exp(log_error(best)[0])))


@functools.lru_cache(maxsize=1)
def _error_form(rates: tuple[float, ...]) -> NDArray[np.float64]:
    """Q[i, j] = sum_k r[k + i] r[k + j] (T - k - max(i, j)) / T, so that the error is m' Q m.

    Draw k moves the weights by r[k + i] m[i] at step k + i, and that stays for the steps left.
    """
    left = np.arange(len(rates), 0, -1) / len(rates)
    form = np.outer(rates, rates) * np.minimum.outer(left, left)
    for row in range(len(rates) - 2, -1, -1):
        form[row, :-1] += form[row + 1, 1:]
    return form
