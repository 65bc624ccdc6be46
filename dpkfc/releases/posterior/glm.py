"""`model=glm`: a linear, logistic or Poisson regression, whose intervals allow for the noise."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.data.tables.columns import Categories, Column, Columns, Range
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError
from dpkfc.models.design import Family, family_of, meaning_of
from dpkfc.models.shapes import feature_count
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.shares import Shares
from dpkfc.registry import models, option
from dpkfc.releases.posterior.families import Linear, Logistic, Poisson
from dpkfc.releases.posterior.newton import Newton, Start
from dpkfc.releases.single import FilledOnce

_MEANS, _COUNT = 0.06, 0.01  # shares of the budget
_MOST_COEFFICIENTS, _Z = 2000, 1.959964
_VAGUE = 0.4  # of the prior's deviation, past which a coefficient says more of it than of the data


class Coefficient(NamedTuple):
    """A weighted sum of the fitted coefficients, plus `shift`, in the table's own units.

    Attributes:
        against: the category that it is compared with, if it belongs to one.
        span: the width of its column's range, or 1.
        is_determined: whether the data, and not the prior, has decided it.
    """

    name: str
    weights: Tensor
    shift: float
    against: str
    span: float
    is_determined: bool


class Glm(FilledOnce):
    """Holds a Gaussian over the coefficients of an intercept and all features, for each output.

    Attributes:
        is_fitted: marks the features that have a coefficient, or are their column's reference.
        centre: the features' means, which stand in for a cell that has no coefficient.
        rows: the noisy number of rows that it was fitted to.
    """

    mean: Tensor
    covariance: Tensor
    prior: Tensor
    is_fitted: Tensor
    centre: Tensor
    rows: Tensor

    def __init__(self, data: Data, family: Family, prior: float, keeps_missing: bool) -> None:
        super().__init__()
        width, outputs = feature_count(data, "glm"), max(1, data.classes - 1)
        if (size := outputs * (1 + width)) > _MOST_COEFFICIENTS:
            raise UsageError(
                f"this regression has {size:,} coefficients, and the limit is "
                f"{_MOST_COEFFICIENTS:,}. Ignore the columns with many categories."
            )
        self.columns = [*_columns_of(data, width)]
        self.family, self.meaning, self._prior = family, meaning_of(data, family), prior
        self._ends, self._keeps_missing = data.target_range or (-1, 1), keeps_missing
        self._classes = data.class_names or [*map(str, range(data.classes))]
        self._sign = -1 if data.source.other_class and data.classes == 2 else 1
        shapes = {"mean": (outputs, 1 + width), "covariance": (size, size), "prior": (size,)}
        for name, shape in (shapes | {"centre": (1 + width,), "rows": ()}).items():
            # Doubles, since a generous range makes the intercept cancel most of a slope.
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("is_fitted", torch.zeros(1 + width, dtype=torch.bool))

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Stay on the CPU, where it is fitted, since not every device has doubles."""
        return self

    @property
    def left_out(self) -> str:
        """Says which rows do not count."""
        gaps = "" if self._keeps_missing else "a missing cell or "
        return f", without those that have {gaps}a very rare category"

    def gaps(self, features: Tensor) -> Tensor:
        """Mark the missing cells for which a row is left out, as [rows, columns]."""
        places = [own[-1] - 1 for _, _, own in self.columns if own[1:] and not self._keeps_missing]
        return features.flatten(1)[:, places] != 0

    def fill(self, inputs: Tensor, targets: Tensor, plan: PrivacyPlan, noisy: NoisySum) -> None:
        shares, is_kept = Shares(noisy), ~self.gaps(inputs).any(1) & (targets.flatten() != IGNORED)
        rows = functional.pad(inputs.flatten(1)[is_kept].cpu(), (1, 0), value=1.0)
        labels = targets.flatten()[is_kept].cpu().double()
        family = {
            "linear": Linear(),
            "poisson": Poisson(*self._ends),
            "logistic": Logistic(len(self._classes)),
        }[self.family]
        numbers = [own[0] for _, role, own in self.columns if isinstance(role, Range)]
        inside, sensitivity = rows.clamp(-1, 1), math.sqrt(2 + len(self.columns) + len(numbers))
        parts = inside, 2 * inside[:, numbers].square() - 1, family.summary(labels)
        sums = torch.cat([x.sum(0, dtype=torch.float64) for x in parts])
        sums, noise = (
            shares.release(sums, sensitivity, _MEANS),
            shares.deviation(sensitivity, _MEANS),
        )
        count = max(float(sums[0]), 3 * noise, 1)
        means, squares, label = (sums / count).split([x.shape[1] for x in parts])
        is_fitted, is_free = self._choose(means, (3 * noise + 0.5) / count)
        # Dropping a row for its predictors biases nothing, and merging it with others would.
        is_kept = (rows[:, ~is_fitted] == 0).all(1)
        kept = float(shares.release(is_kept.sum()[None], 1, _COUNT))
        kept = max(min(kept, count), 3 * shares.deviation(1, _COUNT), 1)
        means, is_flag = means.clamp(-1, 1), torch.ones_like(is_fitted)
        means[0], is_flag[[0, *numbers]] = 1, False
        variances = (means * (1 - means)).clamp(min=0)
        variances[numbers] = ((squares + 1) / 2 - means[numbers] ** 2).clamp(0, 1) + 1e-9
        variances = (variances + noise / count).index_fill(0, torch.tensor(0), 1)
        outputs = family.start(label, noise / count)
        start = Start(kept, means[is_free], variances[is_free], is_flag[is_free], outputs)
        design = rows[is_kept][:, is_free]
        found = Newton(design, labels[is_kept], family, start, shares, self._prior).fit()
        every = torch.eye(self.mean.numel()).double()[is_free.repeat(len(self.mean))]
        self.mean.copy_((found.mean @ every).view_as(self.mean))
        self.covariance.copy_(every.T @ found.covariance @ every)
        self.prior.copy_(found.prior @ every)
        self.is_fitted.copy_(is_fitted)
        self.centre.copy_(means * is_fitted)
        self.rows.fill_(round(kept))

    def _choose(self, means: Tensor, least: float) -> tuple[Tensor, Tensor]:
        """Mark the features that are fitted, and those of them that are no column's reference."""
        is_fitted, references = torch.ones(len(means), dtype=torch.bool), []
        for _, role, own in self.columns:
            optional = own[len(role.listed) if isinstance(role, Categories) else role.slots :]
            is_fitted[optional] = means[optional] > least
            is_fitted[own[1:][-1:]] &= self._keeps_missing
            if not isinstance(role, Range):
                references.append(max(own, key=lambda n: (bool(is_fitted[n]), float(means[n]))))
        return is_fitted, is_fitted.index_fill(0, torch.tensor(references).long(), False)

    def forward(self, features: Tensor) -> Tensor:
        rows = functional.pad(features.flatten(1).to(self.mean), (1, 0), value=1.0)
        for _, _, own in self.columns:
            is_unfitted = (rows[:, own] * ~self.is_fitted[own]).any(1, keepdim=True)
            rows[:, own] = self.centre[own].where(is_unfitted, rows[:, own])
        outputs, (low, high) = rows @ self.mean.T, self._ends
        if self.family == "poisson":
            outputs = 2 * (outputs.clamp(max=30).exp() - low) / (high - low) - 1
        return functional.pad(outputs, (int(self.family == "logistic"), 0)).to(features)

    def coefficients(self) -> Iterator[Coefficient]:
        """List the coefficients. A category's is against its column's first determined one."""
        (low, high), outputs = self._ends, len(self.mean)
        unit, middle = ((high - low) / 2, (high + low) / 2) if self.family == "linear" else (1, 0)
        for output, basis in enumerate(torch.eye(self.mean.numel()).double().chunk(outputs)):
            intercept, found = basis[0].clone(), []
            for name, role, own in self.columns:
                labels, against, reference = (
                    [*role.names(name), f"{name}: missing"],
                    "",
                    0 * basis[0],
                )
                fitted = [n for n in own if self.is_fitted[n]]
                if isinstance(role, Range):  # the feature is slope x value + offset
                    span, value = role.high - role.low, fitted.pop(0)
                    found.append((name, 2 / span * basis[value], "", span))
                    reference = -(role.high + role.low) / span * basis[value]
                else:
                    first = next(n for n in fitted if self._is_determined(basis[n]))
                    against, reference = labels[own.index(first)], basis[first]
                    fitted.remove(first)
                intercept += reference
                found += [(labels[own.index(n)], basis[n] - reference, against, 1) for n in fitted]
            prefix = f"{self._classes[output + 1]}: " if outputs > 1 else ""
            for name, weights, against, span in [("intercept", intercept, "", 1), *found]:
                # The intercept has no prior, and is as vague as the slopes that lead to it.
                slopes = [x[1] for x in found if not x[2]] if weights is intercept else [weights]
                is_determined = all(map(self._is_determined, slopes))
                scaled, shift = self._sign * unit * weights, middle * (weights is intercept)
                yield Coefficient(prefix + name, scaled, shift, against, span, is_determined)

    def summary(self) -> list[dict[str, Any]]:
        """Give each coefficient its mean, its deviation and its 95% interval, if it has any."""
        rows = []
        for x in self.coefficients():
            mean = float(x.weights @ self.mean.flatten()) + x.shift
            sd = math.sqrt(x.weights @ self.covariance @ x.weights)
            found = {"mean": mean, "sd": sd, "low": mean - _Z * sd, "high": mean + _Z * sd}
            shown = found if x.is_determined else dict.fromkeys(found)
            rows.append({"coefficient": x.name} | shown | {"against": x.against})
        return rows

    def draws(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Draw the coefficients that are determined."""
        values, vectors = torch.linalg.eigh(self.covariance)
        normal = torch.randn(count, len(values), generator=torch.Generator().manual_seed(seed))
        drawn = self.mean.flatten() + normal * values.clamp(min=0).sqrt() @ vectors.T
        return {x.name: drawn @ x.weights + x.shift for x in self.coefficients() if x.is_determined}

    def _is_determined(self, weights: Tensor) -> bool:
        prior = (weights * self.prior).abs().max()
        return bool(weights @ self.covariance @ weights <= (_VAGUE * prior) ** 2)


def _columns_of(data: Data, width: int) -> Iterator[tuple[str, Column, list[int]]]:
    """Each column's name, its role, and its places in a row that begins with the intercept."""
    if isinstance(table := data.encoder, Columns) and table.columns:
        for (name, role), start in zip(table.columns.items(), table.starts, strict=False):
            yield name, role, [*range(start + 1, start + role.slots + 2)]
    else:
        yield from ((f"x{n}", Range(-1, 1), [n + 1]) for n in range(width))


@models.register("glm")
def glm(
    data: Data,
    *,
    family: Annotated[Family | None, option("null is logistic for classes, else linear")] = None,
    prior: Annotated[float, option("its deviation, for a column's own deviation", gt=0)] = 2.5,
    missing: Annotated[
        Literal["drop", "flag"], option("drop such rows, or fit a coefficient for missing cells")
    ] = "drop",
) -> Glm:
    """Build a regression that Newton's method fits."""
    return Glm(data, family_of(data, family), prior, missing == "flag")
