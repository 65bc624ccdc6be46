"""A generalised linear model by noisy Newton steps, with a sandwich that includes the noise.

Clamping a predictor would bias its slope. So a row's whole term gets a weight, which depends on its
predictors alone and leaves the mean gradient zero at the truth. Only a residual that is far out is
clipped. Each round whitens the rows by the last one's Hessian, so that the noise is spread evenly
over what the data can tell.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dpkfc.privacy.shares import Shares
from dpkfc.releases.posterior.families import Family, Terms

# Shares of the budget: of all early rounds together, and of the last one's releases. The meat
# of the sandwich gets the rest.
_EARLY, _GRADIENT, _HESSIAN, _SPREAD, _LEVERAGES = 0.32, 0.29, 0.24, 0.025, 0.01
_MOST_ROUNDS = 8
# The gradient's noise as a share of its sampling variance, and the Hessian's in the spectral norm.
_CHEAP, _BORNE = (0.2, 0.09), (5.0, 0.55)
_FAR_ROWS = 0.002  # the share of the rows that the last round may weigh down
_LEAST_REACH = 2.5  # deviations, at which a residual is clipped under the most noise
_LONGEST_STEP, _RARE_STEP = 1.5, 0.4  # in the outputs of a curved family
_BLOCK = 2**21  # values at a time


class Start(NamedTuple):
    """What noisy means have shown of the design's columns, of which the first is the intercept.

    Attributes:
        outputs: those of a constant model.
        is_flag: marks the columns that hold only 0 and 1.
    """

    rows: float
    means: Tensor
    variances: Tensor
    is_flag: Tensor
    outputs: Tensor


class Estimate(NamedTuple):
    """The coefficients [outputs x columns], their covariance, and their deviations in the prior."""

    mean: Tensor
    covariance: Tensor
    prior: Tensor


class Bounds(NamedTuple):
    """What one row may add, in whitened coordinates.

    Attributes:
        leverage: to the Hessian's trace.
        gradient: to the gradient's norm.
        reach: the deviations that a residual can have without being clipped.
    """

    leverage: float
    gradient: float
    reach: float


class Sums(NamedTuple):
    """The weighted rows' gradient, their Hessian, and the second moment of their gradients."""

    gradient: Tensor
    hessian: Tensor
    meat: Tensor


def weighted_sums(whitened: Tensor, terms: Terms, bounds: Bounds) -> Sums:
    """Add up rows, whose outputs have the Jacobians `whitened`, [rows, m, coefficients]."""
    roots, gradients = terms.roots @ whitened, (terms.residuals[:, None] @ whitened)[:, 0]
    leverages, longest = roots.square().sum((1, 2)), (terms.extremes @ whitened).norm(dim=2).amax(1)
    weights = (bounds.leverage / leverages).minimum(bounds.gradient / longest).clamp(max=1)
    room = bounds.gradient / gradients.norm(dim=1)
    gradients = (gradients * weights.minimum(room)[:, None]).nan_to_num(0, 0, 0)
    # A clipped gradient stays as it is when the coefficients move, and so has no curvature.
    roots = (roots * (weights * (weights <= room)).sqrt()[:, None, None]).flatten(0, 1)
    roots = roots.nan_to_num(0, 0, 0)
    return Sums(gradients.sum(0), roots.T @ roots, gradients.T @ gradients)


@dataclass
class Newton:
    """Fits `labels` to the rows of a `design`. `prior` is in deviations of a column and the label.

    All that it keeps, apart from those rows, follows from noisy sums.
    """

    design: Tensor
    labels: Tensor
    family: Family
    start: Start
    shares: Shares
    prior: float

    def __post_init__(self) -> None:
        start, outputs = self.start, len(self.start.outputs)
        self._theta = torch.zeros(outputs, len(start.means)).double()
        self._theta[:, 0], self._spread = start.outputs, self.family.least_spread or 1.0
        if not self.family.is_curved:
            self._spread = 0.5
        roots, self._tail = self._typical(1).roots[0], 0.0
        self._curvature = roots.T @ roots
        known = (start.means * len(start.means)).clamp(0, 1).where(start.is_flag, 1)
        self._size = outputs * float(known.sum())  # a rare flag adds little to a row's length
        # A rare flag's rows are all at the bound already. Whitening it more would only add noise.
        floor = outputs / self._bounds(wanted=4 * self._size).leverage
        is_rare = start.is_flag & (start.means < 2 * outputs / self._bounds(_EARLY / 10).leverage)
        self._is_common = (~is_rare).repeat(outputs)
        scales = start.variances.clamp(min=floor * start.is_flag).rsqrt()
        standard = scales.diag()
        standard[1:, 0] = -(start.means * scales)[1:]
        self._whitening = torch.kron(_power(self._curvature, -0.5).contiguous(), standard)

    def fit(self) -> Estimate:
        """Spend all that is left of the budget."""
        signal = self.start.rows / (self.shares.deviation(self._size**1.5, 1) or 1e-9)
        rounds = min(_MOST_ROUNDS, max(2, round(math.sqrt(signal))))
        if self.family.is_curved:  # with few events, the noise of many rounds moves the outputs far
            noise = self.shares.deviation(self._bounds().gradient, 0.34 * _EARLY) / self.start.rows
            blur = noise**2 * self._size / float(self._curvature.trace()) + 1e-12
            rounds = min(rounds, max(3, round(_RARE_STEP**2 / blur)))
        for number in range(rounds):
            self._improve(_EARLY / rounds, _LONGEST_STEP * 0.7**number)
        return self._finish()

    def _improve(self, share: float, likely: float) -> None:
        """Take a damped step, and whiten by its Hessian. The outputs are `likely` so far off."""
        self._measure_spread(0.14 * share)
        bounds, rows = self._bounds(0.52 * share), self.start.rows
        sums, identity = self._sums(bounds), torch.eye(self._theta.numel())
        gradient = self.shares.release(sums.gradient, bounds.gradient, 0.34 * share)
        hessian, noise = self._matrix(sums.hessian, bounds.leverage, 0.52 * share)
        pull, precision = (x * self._spread**2 for x in self._prior_terms())
        common, floor = self._is_common, noise * math.sqrt(len(hessian) / 2)
        block = hessian[common][:, common]
        block = _shrunk(block, torch.eye(len(block)) * block.diagonal().mean(), noise)
        hessian = (hessian.diagonal().clamp(min=0) + 2 * noise).diag()
        hessian[common[:, None] & common] = _at_least(block, floor + 1e-9 * rows).flatten()
        hessian += precision
        step = torch.linalg.solve(hessian + floor / 2 * identity, gradient + pull)
        # A coordinate that is within the noise moves less, so that the rounds average that out.
        error = self.shares.deviation(bounds.gradient, 0.34 * share) / hessian.diagonal()
        step *= 1 - 0.7 / (1 + (step / (2.5 * error + 1e-300)) ** 4)
        if self.family.is_curved:  # far from the optimum, Newton's method can overshoot
            together = error * math.sqrt(self._size / self._curvature.trace()) / likely
            step /= 1 + together.where(common, error * self._whitening.diagonal() / _RARE_STEP) ** 2
            step /= max(1, self._moved(step, hessian) / _LONGEST_STEP)
        self._theta += (step @ self._whitening).view_as(self._theta)
        self._whitening[common] = (
            _power(hessian[common][:, common] / rows, -0.5) @ self._whitening[common]
        )

    def _finish(self) -> Estimate:
        """Find the posterior of the last step s, from: noisy gradient = noisy Hessian s + error."""
        self._measure_spread(_SPREAD)
        bounds, rows = self._bounds(wanted=self._far_leverage()), self.start.rows
        sums, identity = self._sums(bounds), torch.eye(self._theta.numel())
        gradient = self.shares.release(sums.gradient, bounds.gradient, _GRADIENT)
        hessian, noise = self._matrix(sums.hessian, bounds.leverage, _HESSIAN)
        meat, meat_noise = self._matrix(sums.meat, bounds.gradient**2, self.shares.left)
        # A curvature that is noise alone would make up information, as on a category without rows.
        is_seen = self._is_common | (hessian.diagonal() > 3 * noise)
        values, vectors = torch.linalg.eigh(hessian * is_seen * is_seen[:, None])
        hessian = vectors * (values * (values > 2.5 * noise)) @ vectors.T
        usual = hessian * self._spread**2
        usual *= (meat.trace() / usual.trace()).nan_to_num(1).clamp(0.5, max(2, self._tail**2 / 3))
        errors = _at_least(_shrunk(meat, usual, meat_noise), 1e-12 * rows * self._spread**2)
        errors += self.shares.deviation(bounds.gradient, _GRADIENT) ** 2 * identity
        (pull, precision), length = self._prior_terms(), 0.0
        for _ in range(12):  # the Hessian's noise matters more in a longer step
            more = noise**2 / 2 * length
            weighted = torch.linalg.solve(errors + more * identity, hessian).T
            covariance = torch.linalg.inv(weighted @ hessian + precision)
            step = covariance @ (weighted @ gradient + pull)
            length = float(step @ step + covariance.trace())
        if self.family.is_curved:  # the curvature changes along the step, by about this share
            change = min(self._moved(step, hessian), 2) ** 2 / 4
            covariance += change * (step.outer(step) + step @ step / len(step) * identity)
        step, covariance = step @ self._whitening, self._whitening.T @ covariance @ self._whitening
        if self.family.is_curved:  # a flag's rows all move by its step s, which is off by s^2 / 2
            covariance += (step**4 / 4 * self.start.is_flag.repeat(len(self._theta))).diag()
        return Estimate(self._theta.flatten() + step, covariance, self._prior_deviations())

    def _moved(self, step: Tensor, hessian: Tensor) -> float:
        """How far a step moves the outputs, as a root mean square."""
        return math.sqrt(abs(step @ hessian @ step) / self.start.rows / self._curvature.trace())

    def _bounds(self, share: float = _HESSIAN, wanted: float = 0.0) -> Bounds:
        """Widen the bounds as far as the noise allows, so that their bias fades with more rows.

        `share` is the Hessian's. More noise is borne to reach a leverage that is `wanted`.
        """
        rows, size = self.start.rows, self._size
        # At this squared bound on a gradient, its noise is as large as its sampling error.
        equal = rows / (self.shares.deviation(1, _GRADIENT) ** 2 + 1e-12)
        room = _CHEAP[0] * equal / (self._typical_norm(_LEAST_REACH) ** 2 * size)
        norm = self._typical_norm(reach := _LEAST_REACH * min(max(room, 1), 1e4) ** 0.2)
        spectral = self.shares.deviation(math.sqrt(2 * size), share) / rows + 1e-12
        cheap, borne = (min(x * equal / norm**2, y / spectral) for x, y in (_CHEAP, _BORNE))
        leverage = max(size, min(max(cheap, min(wanted, borne)), rows))
        # A row of the usual leverage has room for the residuals' tail too.
        gradient = max(norm * math.sqrt(leverage), self._tail * math.sqrt(size))
        return Bounds(leverage, gradient * self._spread, reach)

    def _typical(self, reach: float) -> Terms:
        return self.family.terms(self.start.outputs[None], torch.zeros(1), 1.0, reach)

    def _typical_norm(self, reach: float) -> float:
        """Of a usual row's longest gradient, over the root of its leverage."""
        extremes = self._typical(reach).extremes[0] @ _power(self._curvature, -0.5)
        return float(extremes.norm(dim=1).max()) / math.sqrt(len(self._curvature))

    def _blocks(self, reach: float) -> Iterator[tuple[Tensor, Terms]]:
        size = 1 + _BLOCK // (self._theta.numel() * len(self._theta))
        for rows, labels in zip(self.design.split(size), self.labels.split(size), strict=True):
            outputs = (rows := rows.double()) @ self._theta.T
            yield rows, self.family.terms(outputs, labels, self._spread, reach)

    def _whitened(self, reach: float) -> Iterator[tuple[Tensor, Terms]]:
        by_output = self._whitening.unflatten(1, self._theta.shape)
        for rows, terms in self._blocks(reach):
            yield torch.einsum("rc,wmc->rmw", rows, by_output), terms

    def _sums(self, bounds: Bounds) -> Sums:
        total = Sums(*(torch.zeros((self._theta.numel(),) * n).double() for n in (1, 2, 2)))
        for whitened, terms in self._whitened(bounds.reach):
            total = Sums(*map(torch.add, total, weighted_sums(whitened, terms, bounds)))
        return total

    def _measure_spread(self, share: float) -> None:
        """Follow the residuals' mean size, each counted up to three times the last, and their tail.

        Clipping a long tail, such as a rare outcome's, would bias the fit towards the median.
        """
        if (least := self.family.least_spread) is None:
            return
        sizes = torch.cat([x.residuals.abs() / x.roots[:, 0] for _, x in self._blocks(1)])
        sizes = sizes.flatten().nan_to_num(0)
        total = (sizes / self._spread).clamp(max=3).sum()[None]
        noisy = float(self.shares.release(total, 3, 0.4 * share))
        mean = (max(noisy, 0) + self.shares.deviation(3, 0.4 * share)) / self.start.rows
        self._spread = max(least, self._spread * mean * math.sqrt(math.pi / 2))
        self._tail = self._far(sizes / self._spread, _LEAST_REACH, 0.6 * share)

    def _far_leverage(self) -> float:
        """If the model is wrong, weighing far rows down moves the estimate from the plain one."""
        roots = (terms.roots @ x[..., self._is_common] for x, terms in self._whitened(1))
        return self._far(torch.cat([x.square().sum((1, 2)) for x in roots]), self._size, _LEVERAGES)

    def _far(self, values: Tensor, least: float, share: float) -> float:
        """Find a value that few rows pass, from a noisy histogram."""
        edges = least * 1.6 ** torch.arange(9).double()
        counts = torch.bucketize(values, edges).bincount(minlength=10)
        above = self.shares.release(counts, 1, share).flip(0).cumsum(0).flip(0)[1:]
        noise = self.shares.deviation(1, share) * torch.arange(9, 0, -1).sqrt()
        is_passed = above > noise.clamp(min=_FAR_ROWS * self.start.rows)
        return float(edges[min(int(is_passed.cumprod(0).sum()), 8)])

    def _matrix(self, sums: Tensor, bound: float, share: float) -> tuple[Tensor, float]:
        """Release a symmetric matrix, and give the noise on its diagonal."""
        noisy = self.shares.release(sums, bound, share)
        return (noisy + noisy.T) / 2, self.shares.deviation(bound, share)

    def _prior_deviations(self) -> Tensor:
        """Scale the prior by the deviations that the whitening has found, as rstanarm does."""
        columns = self._theta.shape[1]
        root = self._whitening.inverse()[:columns]
        root = root / root[0].norm()
        centred = root - (root @ root[0])[:, None] * root[0]  # its Gram matrix is the covariance
        explained = float((self._theta[0] @ centred).norm())
        label = (
            1.0
            if self.family.is_curved
            else math.hypot(self._spread * max(1, self._tail / 5), explained)
        )
        own = self.prior * label / centred.norm(dim=1).where(~self.start.is_flag, 0.5)
        own[0] = 1e6 * self.prior * label
        return own.repeat(len(self._theta))

    def _prior_terms(self) -> tuple[Tensor, Tensor]:
        """The prior's gradient and its precision, in whitened coordinates."""
        scaled = self._whitening / (deviations := self._prior_deviations())
        return -scaled @ (self._theta.flatten() / deviations), scaled @ scaled.T


def _power(matrix: Tensor, power: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return torch.as_tensor(vectors * values**power @ vectors.T)


def _at_least(matrix: Tensor, least: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return torch.as_tensor(vectors * values.clamp(min=least) @ vectors.T)


def _shrunk(noisy: Tensor, usual: Tensor, noise: float) -> Tensor:
    """Keep as much of a matrix's difference from the usual one as the noise does not explain."""
    explained = noise**2 * len(noisy) * (len(noisy) + 1) / 2
    kept = (1 - explained / (noisy - usual).square().sum().clamp(min=1e-300)).clamp(min=0)
    return usual + kept * (noisy - usual)
