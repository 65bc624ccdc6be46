"""The coefficients of correlated noise."""

import functools

import numpy as np


def tree_increment(leaf: int, honaker: bool) -> dict[int, float]:
    """Compute the weight of each node's draw in the noise of one step of tree aggregation.

    That noise is Z_t - Z_(t-1) for leaf t = 1, 2, ..., where Z_t is that on the first t leaves. The
    new node replaces one of each lower height. Nodes are numbered in order, from 1 to 2t - 1.
    """
    top = (leaf & -leaf).bit_length() - 1
    weights = _estimate(leaf, top, honaker)
    for height in range(top):
        for node, weight in _estimate(leaf - 2**height, height, honaker).items():
            weights[node] = weights.get(node, 0.0) - weight
    return weights


def _estimate(last_leaf: int, height: int, honaker: bool) -> dict[int, float]:
    """Honaker's is r / (2 - 2^-height), where r = the node's own + the mean of its children's r."""
    if not honaker:
        return {2 * last_leaf - 2**height: 1.0}
    return {
        2 * end - 2**level: 2.0 ** (level - height) / (2 - 2.0**-height)
        for level in range(height + 1)
        for end in range(last_leaf, last_leaf - 2**height, -(2**level))
    }


def divided(values: np.ndarray, series: object) -> np.ndarray:
    """Divide by a power series, which is to multiply by the inverse of its Toeplitz matrix."""
    from scipy.signal import lfilter

    return np.asarray(lfilter([1.0], series, values))


def reciprocal(series: object, length: int) -> np.ndarray:
    """Compute the first `length` coefficients of one over a power series."""
    return divided(np.eye(1, length)[0], series)


def inverse_root(bands: int) -> list[float]:
    """Compute the first `bands` coefficients of the power series of sqrt(1 - x)."""
    series = [1.0]
    for lag in range(1, bands):
        series.append(series[-1] * (lag - 1.5) / lag)
    return series


def banded_strategy(bands: int, steps: int) -> np.ndarray:
    """Compute the first column of BISR's strategy matrix: how one gradient shows in the draws.

    It holds the first `steps` coefficients of the reciprocal of `inverse_root(bands)`.
    """
    return reciprocal(inverse_root(min(bands, steps)), steps)


@functools.lru_cache(maxsize=16)
def banded_exposure(bands: int, period: int, steps: int) -> tuple[float, ...]:
    """Compute the squared sensitivity after 0, 1, ... `steps`, for a row read once a `period`."""
    strategy = banded_strategy(bands, steps)
    # Only then is a row in the first batch the worst case (arXiv 2405.13763, Theorem 2).
    assert strategy[-1] >= 0
    assert (np.diff(strategy) <= 1e-15).all()
    by_epoch = np.pad(strategy, (0, -steps % period)).reshape(-1, period)
    return (0.0, *np.square(by_epoch.cumsum(0).ravel()[:steps]).cumsum().tolist())
