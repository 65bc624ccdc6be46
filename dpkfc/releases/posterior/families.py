"""What Newton's method needs of each row, in a linear, a logistic and a Poisson regression."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_CHANCE = 0.005


class Terms(NamedTuple):
    """Some rows' derivatives in the model's m outputs.

    Attributes:
        residuals: [rows, m], the gradients of the log-likelihoods.
        roots: [rows, any, m], whose Gram matrices are the curvatures.
        extremes: [rows, any, m], the residuals that must pass unclipped, whatever the label is.
    """

    residuals: Tensor
    roots: Tensor
    extremes: Tensor


class Family(ABC):
    """A likelihood. Labels are classes, or numbers whose range is scaled to [-1, 1].

    Attributes:
        is_curved: whether its curvature depends on the coefficients.
        least_spread: bounds the residuals' deviation, over the root of the curvature, from below.
            It is None if the likelihood fixes that at 1.
    """

    is_curved = True
    least_spread: float | None = None

    def summary(self, labels: Tensor) -> Tensor:
        """Give each row a vector of norm at most 1, whose mean `start` reads."""
        return labels.clamp(-1, 1)[:, None]

    @abstractmethod
    def start(self, mean: Tensor, noise: float) -> Tensor:
        """Find the outputs of a constant model, from a noisy mean summary."""

    @abstractmethod
    def terms(self, outputs: Tensor, labels: Tensor, spread: float, reach: float) -> Terms:
        """Differentiate. A residual of `reach` deviations is an extreme one."""


class Linear(Family):
    """Least squares."""

    is_curved, least_spread = False, 1e-6

    def start(self, mean: Tensor, noise: float) -> Tensor:
        return mean.clamp(-1, 1)

    def terms(self, outputs: Tensor, labels: Tensor, spread: float, reach: float) -> Terms:
        ones = torch.ones_like(outputs)[:, None]
        return Terms(labels[:, None] - outputs, ones, reach * spread * ones)


class Poisson(Family):
    """Counts from `low` to about `high`, which may vary more than Poisson's do."""

    least_spread = 1.0

    def __init__(self, low: float, high: float) -> None:
        self._low, self._half = low, (high - low) / 2

    def start(self, mean: Tensor, noise: float) -> Tensor:
        return (self._low + (mean + 1) * self._half).clamp(min=self._half * (noise + 1e-4)).log()

    def terms(self, outputs: Tensor, labels: Tensor, spread: float, reach: float) -> Terms:
        means, counts = outputs.clamp(-30, 30).exp(), self._low + (labels + 1) * self._half
        roots, far = means.sqrt()[:, None], reach * spread
        # The second term allows for the skew, which is large at a small mean.
        return Terms(counts[:, None] - means, roots, far * roots + far**2 / 6)


class Logistic(Family):
    """Each class against the first."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def summary(self, labels: Tensor) -> Tensor:
        return functional.one_hot(labels.long(), self._classes).double()

    def start(self, mean: Tensor, noise: float) -> Tensor:
        logs = mean.clamp(min=max(noise, _LEAST_CHANCE)).log()
        return logs[1:] - logs[0]

    def terms(self, outputs: Tensor, labels: Tensor, spread: float, reach: float) -> Terms:
        chances = functional.pad(outputs, (1, 0)).softmax(1)
        possible = (torch.eye(self._classes) - chances[:, None])[:, :, 1:]
        residuals = possible[torch.arange(len(labels)), labels.long()]
        return Terms(residuals, chances.sqrt()[:, :, None] * possible, math.sqrt(2) * possible)
