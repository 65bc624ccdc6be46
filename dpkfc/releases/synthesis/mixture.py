"""`model=mixture`: a mixture of independent columns, and perhaps a regression for an outcome.

It follows twinify (Jalko et al., Patterns 2021). The private gradient is taken in the log
probabilities, where a row's is its responsibilities times its one-hot codes. That has a known
norm, so clipping cuts nothing, and the softmax's derivative is applied after the noise.
"""

import math
import warnings
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.data.storage import Array
from dpkfc.engine.batches import IGNORED
from dpkfc.registry import models, option
from dpkfc.releases.posterior.variational import Variational
from dpkfc.releases.synthesis.cells import Coding
from dpkfc.releases.synthesis.writing import Writer

_PRIOR, _OUTCOME_PRIOR, _RECORDS = 3.0, 1.0, 20
_MOST_COMPONENTS = 48
_OUTCOME_UNIT = 2.0  # the outcome's gradient counts half in the norm
_SHARE_UNIT = 0.05  # so the shares learn slowly
_CLEAR = 60  # how many times its noise a component's share of the rows should be


class Mixture(Variational):
    """Holds each component's logits, then logits that all add, then the outcome's coefficients.

    Without the common logits and slow shares, the first components to learn the marginals would
    take all rows, and the columns would come out nearly independent.
    """

    column_of: Tensor
    is_used: Tensor
    marginals: Tensor

    def __init__(self, coding: Coding, components: int | None) -> None:
        names, sizes, label = (
            [*coding.writer.table.columns],
            coding.sizes,
            coding.writer.source.outcome,
        )
        outcome = names.index(label) if label in names else None
        if names and label and outcome is None:
            warnings.warn(f"the label {label} has no role, and stays empty", stacklevel=1)
        modelled = [n for n in range(len(sizes)) if n != outcome]
        widths, count = [sizes[n] for n in modelled], components or _MOST_COMPONENTS
        shapes = [
            (count, 1 + sum(widths)),
            (1, sum(widths)),
            (0 if outcome is None else sizes[outcome], 1 + sum(widths)),
        ]
        own = 0.5 * torch.randn(shapes[0]).flatten()
        start = functional.pad(own, (0, sum(map(math.prod, shapes[1:]))))
        super().__init__(start, 0.1, False, _RECORDS)
        self.coding, self._outcome, self._modelled = coding, outcome, modelled
        self.writer = coding.writer
        self._shapes, self._widths, self._is_sized = shapes, widths, components is not None
        self.logs = nn.Parameter(torch.zeros(shapes[0]))
        self.regression = None if outcome is None else nn.Parameter(torch.zeros(shapes[2]))
        places = torch.tensor(widths, dtype=torch.int64)
        self.register_buffer("column_of", torch.repeat_interleave(places), persistent=False)
        self.register_buffer("firsts", 1 + places.cumsum(0) - places, persistent=False)
        self.register_buffer("is_used", torch.ones(count, dtype=torch.bool))
        self.register_buffer("marginals", torch.zeros(sum(widths)))

    @property
    def usual_clip(self) -> float:
        outcome = 0 if self.regression is None else 2 / _OUTCOME_UNIT**2
        return math.sqrt((1 + len(self._widths)) * (1 + outcome))

    def prepare(self, units: int, resolution: float) -> None:
        """Unless their number is stated, use only as many components as stand out of the noise."""
        super().prepare(units, resolution)
        if not self._is_sized:
            count = min(units / 100, 1 / (_CLEAR * resolution + 1e-9))
            self.is_used[max(2, round(count)) :] = False

    def observe(self, rows: int, weight: float) -> None:
        """Responsibilities sum to 1, so the components' gradients sum to each code's share."""
        assert self.logs.grad is not None
        self.marginals.lerp_(-self.logs.grad[self.is_used, 1:].sum(0), weight)

    def log_prior(self, theta: Tensor) -> Tensor:
        parts = zip(self._split(theta), (_PRIOR, _PRIOR, _PRIOR, _OUTCOME_PRIOR), strict=True)
        return -torch.stack([(x / deviation).square().sum() for x, deviation in parts]).sum() / 2

    def weights_at(self, theta: Tensor) -> list[Tensor]:
        shares, own, common, coefficients = self._split(theta)
        shares = shares.where(self.is_used, -1e4).log_softmax(0)
        codes = (own + common * self.is_used[:, None]).clamp(-30, 30)
        zeros = codes.new_zeros(len(codes), len(self._widths))
        totals = zeros.index_add(1, self.column_of, codes.exp())
        logs = torch.cat([shares[:, None], codes - totals.log()[:, self.column_of]], 1)
        return [logs] if self.regression is None else [logs, coefficients * _OUTCOME_UNIT]

    def forward(self, features: Tensor) -> Tensor:
        codes = self.coding.codes(features)
        rows = self._one_hot(codes[:, self._modelled])
        likelihood = functional.linear(rows, self.logs).logsumexp(1, keepdim=True)
        if self.regression is None:
            return likelihood
        logits = functional.linear(rows, self.regression) / _OUTCOME_UNIT
        return likelihood + logits.log_softmax(1).gather(1, codes[:, self._outcome, None])

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return -outputs[:, 0] * (targets != IGNORED)

    def values(self, rows: int, parameters: torch.Generator, generator: torch.Generator) -> Array:
        """Draw rows, as a `Writer` takes them."""
        return self.coding.values(self.sample(rows, parameters, generator), generator)

    @torch.no_grad()
    def sample(self, rows: int, parameters: torch.Generator, generator: torch.Generator) -> Tensor:
        """Draw rows from one draw of the posterior."""
        logs, *regression = self.weights_at(self.draws(1, parameters, with_noise=False)[0])
        chances = logs.exp()
        components = torch.multinomial(chances[:, 0], rows, True, generator=generator)
        codes = torch.zeros(rows, len(self.coding.sizes), dtype=torch.int64)
        parts = chances[:, 1:].split(self._widths, 1), self.marginals.split(self._widths)
        for column, own, shares in zip(self._modelled, *parts, strict=True):
            own = self._without_noise(column, own, shares, 0.5)
            for n in components.unique().tolist():
                count = int((members := components == n).sum())
                codes[members, column] = torch.multinomial(own[n], count, True, generator=generator)
        for part in codes.split(2**14) if regression and self._outcome is not None else ():
            logits = self._one_hot(part[:, self._modelled]) @ regression[0].T / _OUTCOME_UNIT
            own = logits.softmax(1)
            own = self._without_noise(self._outcome, own, own.mean(0), int(self.is_used.sum()))
            part[:, self._outcome] = torch.multinomial(own, 1, generator=generator)[:, 0]
        return codes

    def _without_noise(self, column: Any, chances: Tensor, shares: Tensor, rows: float) -> Tensor:
        """Keep missing and unlisted cells only if their share exceeds the noise by `rows` rows."""
        count, kept = int(self.is_used.sum()), torch.ones_like(shares)
        least = 3.5 * self.resolution * math.sqrt(count) + rows / self.units
        for code in self.coding.rare_codes()[column]:
            kept[code] = shares[code] > least
        return (chances + 1e-30) * kept

    def _split(self, theta: Tensor) -> list[Tensor]:
        parts = theta.split([*map(math.prod, self._shapes)])
        own, *rest = (x.view(shape) for x, shape in zip(parts, self._shapes, strict=True))
        return [_SHARE_UNIT * own[:, 0], own[:, 1:], *rest]

    def _one_hot(self, codes: Tensor) -> Tensor:
        slots = functional.pad(codes + self.get_buffer("firsts"), (1, 0))
        return self.mean.new_zeros(len(codes), self._shapes[0][1]).scatter_(1, slots, 1.0)


@models.register("mixture")
def mixture(
    data: Data,
    *,
    components: Annotated[int | None, option("null follows rows and noise", gt=0, le=256)] = None,
    bins: Annotated[int, option("of a number or a date", gt=0, le=256)] = 12,
) -> Mixture:
    """Build the mixture. With `dataset.label`, that column is a regression on the others."""
    return Mixture(Coding(Writer.of(data, "mixture"), bins), components)
