"""`model=posterior`: linear, logistic and Poisson regression, with a Gaussian prior."""

import math
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.data.tables.encoding import table_of
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError
from dpkfc.models.design import Design, Family, family_of, meaning_of
from dpkfc.models.shapes import feature_count
from dpkfc.registry import models, option
from dpkfc.releases.posterior.variational import Outputs, RowCopies, Variational

_RECORDS, _MOST_FULL, _MOST_COEFFICIENTS = 200, 300, 5000
_FIRST_LOG_NOISE = -1.0  # also the centre of its prior; the outcome's range is [-1, 1]


class Regression(Variational):
    """Holds the posterior of the coefficients, and for a linear model of its log noise last.

    The private gradient is taken in `unit`s that make a residual's deviation about 1 at the
    present draw. So one clip norm suits any outcome, and a good fit gets less noise.

    Noise makes a coefficient that few rows inform wander, while its fitted scale stays narrow. So
    `gauge` adds each row's curvature to its gradient, in room that the clip norm leaves, and no
    interval may be narrower than that curvature allows. It holds the Hessian's diagonal, and each
    number's entry with the intercept. A category's entry there is its diagonal one.
    """

    unit: Tensor
    curvature: Tensor

    def __init__(
        self,
        data: Data,
        family: Family,
        prior: float,
        first: float,
        is_full: bool,
        is_aligned: bool,
    ) -> None:
        design = Design.of(table_of(data.encoder), feature_count(data, "posterior"))
        shape = (data.classes - 1 if family == "logistic" else 1, len(design.names))
        if (count := math.prod(shape)) > (most := _MOST_FULL if is_full else _MOST_COEFFICIENTS):
            raise UsageError(
                f"this regression has {count:,} coefficients, and the limit is {most:,}. Ignore "
                "the columns with many categories" + ", or keep a diagonal covariance." * is_full
            )
        start, (low, high) = torch.zeros(count + (family == "linear")), data.target_range or (-1, 1)
        start[count:] = _FIRST_LOG_NOISE
        start[0] = math.log(max(high, 1) / 4) if family == "poisson" else 0
        super().__init__(start, first, is_full, _RECORDS)
        self.design, self.family, self.is_aligned = design, family, is_aligned
        self._shape, self._count, self._prior, self._ends = shape, count, prior, (low, high)
        self.meaning = meaning_of(data, family)
        self._classes = data.class_names or range(data.classes)
        self._is_against_rest = data.source.other_class and data.classes == 2
        self.copies = RowCopies(len(start), is_aligned)
        gauged = shape[0], shape[1] + len(design.numbers)
        self.gauge = nn.Linear(math.prod(gauged), 1, bias=False)
        nn.init.zeros_(self.gauge.weight)
        self._gain = (3.0 if shape[0] == 1 else 1.5) if family == "logistic" else 0.7
        self.register_buffer("curvature", torch.zeros(gauged))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("centre", start.clone(), persistent=False)

    @property
    def usual_clip(self) -> float:
        residual = math.sqrt(min(2, self._shape[0])) if self.family == "logistic" else 2.0
        return residual * math.sqrt(self.design.columns)

    def log_prior(self, theta: Tensor) -> Tensor:
        return -((theta - self.get_buffer("centre")) / self._prior).square().sum() / 2

    def weights_at(self, theta: Tensor) -> list[Tensor]:
        if self.family != "logistic":
            log_unit = -theta[-1] if self.family == "linear" else theta[0] / 2
            self.unit = log_unit.detach().clamp(-10, 10).exp()
        return [torch.cat([theta[: self._count] * self.unit, theta[self._count :]])]

    def forward(self, features: Tensor) -> Outputs:
        weights, rows = self.copies(len(features)), self.design.rows(features)
        coefficients = weights[:, : self._count].unflatten(1, self._shape)
        linear = (coefficients * rows[:, None]).sum(2) / self.unit
        logits, extra, curved = linear, weights[:, -1:], torch.ones_like(linear)
        if self.family == "logistic":  # against the first class
            chances = (logits := functional.pad(linear, (1, 0))).detach().softmax(1)[:, 1:]
            curved = chances * (1 - chances)
        elif self.family == "poisson":
            (low, high), extra, curved = self._ends, linear, linear.detach().exp() / self.unit**2
            logits = 2 * (linear.exp() - low) / (high - low) - 1
        products = torch.cat([rows.square(), rows[:, self.design.numbers]], 1)
        gauged = (self._gain * curved[:, :, None] * products[:, None]).flatten(1)
        return Outputs(logits, extra, self.gauge(gauged))

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if self.family == "logistic":
            each = functional.cross_entropy(outputs.logits, targets, reduction="none")[:, None]
            targets = targets[:, None]
        elif self.family == "linear":
            each = ((outputs.logits - targets) / outputs.extra.exp()).square() / 2 + outputs.extra
        else:
            low, high = self._ends
            each = outputs.extra.exp() - (low + (targets + 1) * (high - low) / 2) * outputs.extra
        return (each + outputs.gauge).where(targets != IGNORED, 0)[:, 0]

    def observe(self, rows: int, weight: float) -> None:
        assert self.gauge.weight.grad is not None
        seen = self.gauge.weight.grad.view_as(self.curvature)
        self.curvature.lerp_(seen * rows * self.unit**2 / self._gain, weight)

    def least_deviations(self) -> Tensor:
        """At curvature h, the data leaves a variance of 1 / h, and noise s adds (s / h)^2."""
        noise = self.resolution * self.units * self.unit
        own, means = self.curvature[:, : self._shape[1]], self._column_means()
        centred = own - means.square() * own[:, :1]  # what the intercept leaves of it
        curvature = (centred - noise * self.unit / self._gain).clamp(min=0) + self._prior**-2
        least = (1 / curvature + (1 + means.square()) * (noise / curvature).square()).sqrt()
        return functional.pad(
            least.flatten().clamp(max=self._prior), (0, len(self.mean) - self._count)
        )

    def correlated(self, errors: Tensor) -> Tensor:
        """The intercept makes up for a slope's error, at its column's mean."""
        slopes = errors[:, : self._count].unflatten(1, self._shape)
        slopes[:, :, 0] -= (slopes * self._column_means()).sum(2)
        return errors

    def _column_means(self) -> Tensor:
        """Average each column but the intercept, with the rows' curvatures as weights."""
        own, numbers = self.curvature.tensor_split([self._shape[1]], 1)
        sums = own.clone()
        sums[:, 0], sums[:, self.design.numbers] = 0, numbers
        return (sums / own[:, :1].clamp(min=1)).clamp(-1, 1)

    def in_own_units(self, thetas: Tensor) -> dict[str, Tensor]:
        """Name the coefficients of some draws, [draws, size], and give them the columns' units."""
        thetas, (low, high), names = thetas.cpu().double(), self._ends, self.design.names
        found = thetas[:, : self._count].unflatten(1, self._shape) @ self.design.units
        if self.family == "linear":
            found = found * (high - low) / 2
            found[:, :, 0] += (high + low) / 2
            noise = {"noise deviation": thetas[:, -1].exp() * (high - low) / 2}
            return dict(zip(names, found[:, 0].T, strict=True)) | noise
        if self._shape[0] > 1:
            names = [f"{outcome}: {name}" for outcome in self._classes[1:] for name in names]
        signed = -found if self._is_against_rest else found
        return dict(zip(names, signed.flatten(1).T, strict=True))

    def uninformed(self) -> set[str]:
        """Name the coefficients of missing and unlisted cells that hardly differ from zero."""
        draws = self.draws(400, torch.Generator().manual_seed(0))[:, : self._count]
        is_vague = draws.mean(0).abs() < 2 * draws.std(0)
        names = zip(self.in_own_units(self.mean[None]), is_vague.tolist(), strict=False)
        return {x for x, is_it in names if is_it and x.endswith((": missing", ": other"))}

    def spans(self) -> dict[str, float]:
        """Give each coefficient the width of its column's range, or 1 for a category."""
        slopes = self.design.units.diagonal().tolist() * self._shape[0]
        names = zip(self.in_own_units(self.mean[None]), slopes, strict=False)
        return {name: 1.0 if slope == 1 else 2 / slope for name, slope in names}


@models.register("posterior")
def posterior(
    data: Data,
    *,
    family: Annotated[Family | None, option("null is logistic for classes, else linear")] = None,
    prior: Annotated[float, option("its deviation, for half a column's range", gt=0)] = 2.5,
    covariance: Annotated[Literal["diagonal", "full"], option("of the posterior")] = "diagonal",
    aligned: Annotated[bool, option("false gives vanilla DPVI")] = True,
    first_deviation: Annotated[float, option("of the posterior, at the start", gt=0, le=20)] = 0.1,
) -> Regression:
    """Build a Bayesian regression."""
    if covariance == "full" and not aligned:
        raise UsageError("vanilla DPVI has a diagonal covariance. Leave one of the two out.")
    return Regression(
        data, family_of(data, family), prior, first_deviation, covariance == "full", aligned
    )
