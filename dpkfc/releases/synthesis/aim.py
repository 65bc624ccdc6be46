"""`model=aim`: AIM (McKenna et al., arXiv 2201.12677), as OpenDP implements it."""

import math
import warnings
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from dpkfc.data import Data
from dpkfc.data.storage import Array
from dpkfc.errors import UsageError
from dpkfc.extras import require
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.registry import models, option
from dpkfc.releases.single import FilledOnce
from dpkfc.releases.synthesis.cells import Coding
from dpkfc.releases.synthesis.writing import Writer

_ONE_WAY = 0.2  # the share of the budget for each column's own counts


class Aim(FilledOnce):
    """Keeps a large sample of AIM's fitted model, so that drawing sets needs no OpenDP."""

    pool: Tensor
    units: Tensor
    predicts = False  # it has no likelihood

    def __init__(self, coding: Coding, degree: int, rounds: int | None, pool: int) -> None:
        super().__init__()
        self.coding, self._degree, self._rounds = coding, degree, rounds
        self.writer = coding.writer
        self.register_buffer("pool", torch.zeros(pool, len(coding.sizes), dtype=torch.int16))
        self.register_buffer("units", torch.zeros(()))

    def require_libraries(self) -> None:
        for module in ("opendp", "polars", "mbi"):
            require(module, "synthesis")

    def fill(self, inputs: Tensor, targets: Tensor, plan: PrivacyPlan, noisy: NoisySum) -> None:
        """OpenDP draws its own noise, which no seed repeats."""
        if not (noise := plan.noise_multiplier):
            raise UsageError("AIM needs a finite epsilon")
        dp, polars = require("opendp.prelude", "synthesis"), require("polars", "synthesis")
        dp.enable_features("contrib")
        sizes = {f"c{n}": size - 1 for n, size in enumerate(self.coding.sizes)}
        frame = polars.LazyFrame(self.coding.codes(inputs).cpu().numpy(), [*sizes], orient="row")
        # OpenDP gives each column a null, which takes the code of a missing cell.
        frame = frame.select(polars.col(name).replace(size, None) for name, size in sizes.items())
        rho = math.nextafter(0.5 / noise**2, 0)
        context = dp.Context.compositor(frame, dp.unit_of(contributions=1), dp.loss_of(rho=rho))
        # The paper has 16 times as many rounds, and each takes seconds.
        rounds = self._rounds or len(sizes)
        algorithm = dp.mbi.AIM(queries=self._degree, rounds=rounds, oneway_split=_ONE_WAY)
        keys = {name: [*range(size)] for name, size in sizes.items()}
        with warnings.catch_warnings(action="ignore"):
            table = (
                context.query(rho=rho)
                .select(*sizes)
                .contingency_table(keys=keys, algorithm=algorithm)
            )
            # Its default, rounding, sorts each column by row, which ties unrelated ones together.
            rows = table.release().synthesize(len(self.pool), method="sample")
        filled = [rows[name].fill_null(size).to_numpy() for name, size in sizes.items()]
        self.pool.copy_(torch.from_numpy(np.stack(filled, 1)))
        self.units.fill_(plan.schedule.dataset_size)
        self._drop_noise(3 * noise * math.sqrt(len(sizes) / _ONE_WAY) / plan.schedule.dataset_size)

    def _drop_noise(self, least: float) -> None:
        """Draw missing and unlisted cells again, unless they have this share of their column."""
        for own, rare in zip(self.pool.T, self.coding.rare_codes(), strict=False):
            shares = own.long().bincount(minlength=max(rare) + 1) / len(own)
            is_noise = torch.isin(own, own.new_tensor([x for x in rare if shares[x] < least]))
            if len(rest := own[~is_noise]):
                own[is_noise] = rest[torch.randint(len(rest), (int(is_noise.sum()),))]

    def values(self, rows: int, parameters: torch.Generator, generator: torch.Generator) -> Array:
        """Draw rows from the pool."""
        codes = self.pool[torch.randint(len(self.pool), (rows,), generator=generator)]
        return self.coding.values(codes.long(), generator)


@models.register("aim")
def aim(
    data: Data,
    *,
    bins: Annotated[int, option("of a number or a date", gt=0, le=256)] = 12,
    degree: Annotated[int, option("the most columns in one marginal", gt=0, le=4)] = 2,
    rounds: Annotated[int | None, option("the most; null is one for each column", gt=0)] = None,
    pool: Annotated[int, option("rows that are kept of the fitted model", gt=0)] = 2**18,
) -> Aim:
    """Build AIM."""
    return Aim(Coding(Writer.of(data, "aim"), bins), degree, rounds, pool)
