"""A fitted posterior: its draws, its summary, and the file that ArviZ opens."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpkfc.extras import require
from dpkfc.files import writing
from dpkfc.releases.posterior.variational import Variational

DRAWS = 4000


@dataclass(frozen=True)
class Posterior:
    """A private posterior, as `fit_posterior` returns it. All that it gives is free to share.

    Attributes:
        epsilon: what the fit has spent.
    """

    _model: Variational
    _named: Callable[[Tensor], Mapping[str, Tensor]]
    epsilon: float

    @property
    def converged(self) -> bool:
        """Whether every mean and scale had stopped drifting in the second half of the fit."""
        return not self._model.drifting.any()

    def draws(self, count: int = DRAWS, seed: int = 0) -> dict[str, Tensor]:
        """Draw each parameter, with the noise that privacy has left in its mean."""
        return dict(self._named(self._model.draws(count, torch.Generator().manual_seed(seed))))

    def trace(self) -> dict[str, Tensor]:
        """Give each parameter's value at the posterior's mean, over the course of the fit."""
        return dict(self._named(self._model.trace[self._model.filled > 0, 0]))

    def summary(self) -> Any:
        """Make a data frame of each number's mean, deviation and central 95% interval."""
        import pandas as pd

        rows = {}
        for name, values in self.draws().items():
            flat = values.cpu().double().reshape(len(values), -1)
            ends = flat.quantile(torch.tensor([0.025, 0.975]).double(), 0)
            statistics = torch.stack([flat.mean(0), flat.std(0), *ends], 1)
            for place, row in enumerate(statistics.tolist()):
                rows[f"{name}[{place}]" if values.ndim > 1 else name] = row
        return pd.DataFrame.from_dict(rows, "index", columns=["mean", "sd", "low", "high"])

    def save(self, path: str | Path) -> None:
        """Write the draws as one chain in a NetCDF file, for `arviz.from_netcdf`."""
        save_draws(self.draws(), path)

    def warn_unless_converged(self) -> None:
        """Warn if the fit was still moving."""
        if count := int(self._model.drifting.sum()):
            warnings.warn(
                f"the fit has not converged: {count} of its {len(self._model.mean)} parameters "
                "were still drifting. Their intervals are not to be "
                "trusted. More steps or a higher lr may help, and cost the budget again.",
                stacklevel=3,
            )


def save_draws(draws: Mapping[str, Tensor], path: str | Path) -> None:
    """Write `DRAWS` draws of each parameter as one chain in a NetCDF file."""
    h5netcdf = require("h5netcdf", "netcdf")
    with writing(Path(path), "the path"), h5netcdf.File(path, "w") as file:
        group = file.create_group("posterior")
        group.dimensions = {"chain": 1, "draw": DRAWS}
        for name, size in group.dimensions.items():
            group.create_variable(name, (name,), data=torch.arange(size.size).numpy())
        for name, values in draws.items():
            name = name.replace("/", "\N{DIVISION SLASH}")  # a slash would make a group
            name += "_" * (name in ("chain", "draw"))
            axes = {f"{name}_dim_{n}": size for n, size in enumerate(values.shape[1:])}
            group.dimensions.update(axes)
            group.create_variable(name, ("chain", "draw", *axes), data=values[None].cpu().numpy())
