"""Fit a regression to a party's own rows and the others' synthetic twins, by Rubin's rules."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.errors import UsageError
from dpkfc.models.design import Family

_PRIOR = 5.0  # the coefficients' deviation, which keeps a rare category's finite
_NEWTON_STEPS = 100


class Rows(NamedTuple):
    """Holds rows of a design matrix, and their outcomes."""

    x: Tensor
    y: Tensor


class Combined(NamedTuple):
    """Holds each coefficient's estimate and variance, and its interval's degrees of freedom."""

    estimate: Tensor
    variance: Tensor
    freedom: Tensor

    def interval(self) -> tuple[Tensor, Tensor]:
        """Compute the ends of the 95% t intervals."""
        from scipy.stats import t

        reach = torch.from_numpy(t.ppf(0.975, self.freedom.numpy())) * self.variance.sqrt()
        return self.estimate - reach, self.estimate + reach


def log_likelihood(family: Family, coefficients: Tensor, rows: Rows) -> Tensor:
    """Score each row, up to a constant. A linear model's noise is taken as 1."""
    linear = rows.x @ coefficients
    if family == "linear":
        return -(rows.y - linear).square() / 2
    return rows.y * linear - (linear.exp() if family == "poisson" else functional.softplus(linear))


def fit(family: Family, *parts: Rows) -> tuple[Tensor, Tensor]:
    """Find the posterior's mode on some rows by Newton's method, and its covariance there."""
    rows = Rows(*(torch.cat(each).double() for each in zip(*parts, strict=True)))
    (x, y), coefficients = rows, torch.zeros(rows.x.shape[1]).double()

    def score(at: Tensor) -> Tensor:
        return log_likelihood(family, at, rows).sum() - (at / _PRIOR).square().sum() / 2

    for _ in range(_NEWTON_STEPS):
        linear = x @ coefficients
        mean = {"linear": linear, "logistic": linear.sigmoid(), "poisson": linear.exp()}[family]
        weights = {"linear": 1 + 0 * mean, "logistic": mean * (1 - mean), "poisson": mean}[family]
        covariance = (x.T * weights @ x + torch.eye(len(coefficients)) / _PRIOR**2).inverse()
        step = covariance @ (x.T @ (y - mean) - coefficients / _PRIOR**2)
        if step.abs().max() < 1e-7:
            dispersion = (y - mean).square().mean() if family == "linear" else 1
            return coefficients, covariance * dispersion
        least = score(coefficients) - 1e-9 * len(y)
        tries = (coefficients + step / 2**n for n in range(40))
        coefficients = next((at for at in tries if score(at) >= least), coefficients)
    raise UsageError("the regression has not converged. Check that task.family suits the outcome.")


def rubin(estimates: Tensor, variances: Tensor, synthetic_share: float) -> Combined:
    """Combine M fits, [M, coefficients], by the rules for fully synthetic data.

    With U their mean variance and B the variance of their estimates, T = (1 + 1/M) B - U. Where
    that is not positive, T = U x `synthetic_share`, the rows of a set over the real ones.
    """
    count, within = len(estimates), variances.mean(0)
    between = (1 + 1 / count) * estimates.var(0)
    freedom = ((count - 1) * (1 - within / between).square()).clamp(min=1)
    is_positive = between > within
    total = (between - within).where(is_positive, within * synthetic_share)
    return Combined(estimates.mean(0), total, freedom.where(is_positive, torch.inf))


def combine(family: Family, own: Rows, twins: Sequence[Sequence[Rows]], units: Tensor) -> Combined:
    """Fit the own rows with each party's i-th set, for each i, in the units that `units` gives."""
    fits = [fit(family, own, *sets) for sets in zip(*twins, strict=False)]
    estimates = torch.stack([mode @ units for mode, _ in fits])
    return rubin(estimates, torch.stack([(units.T @ x @ units).diagonal() for _, x in fits]), 1.0)
