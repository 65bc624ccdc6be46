"""The mechanisms of models that read all rows once, and take no gradient."""

from dataclasses import dataclass, replace
from typing import ClassVar

from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.mechanisms import Mechanism
from dpkfc.privacy.schedule import Schedule


@dataclass(frozen=True)
class Concentrated(Mechanism):
    """Pays for any release with rho-zCDP, where rho = 1 / (2 noise_multiplier^2)."""

    def releases(self, noise_multiplier: float, schedule: Schedule, steps: int) -> Releases:
        return replace(super().releases(noise_multiplier, schedule, steps), gaussian=False)

    def describe_release(self, noise_multiplier: float) -> str:
        return (
            f"AIM's choices and noisy marginals, with zCDP of rho = {0.5 / noise_multiplier**2:.5g}"
        )


@dataclass(frozen=True)
class InShares(Mechanism):
    """Pays for Gaussian releases that each depend on those before, and whose mu^2 add up."""

    what: str

    def describe_release(self, noise_multiplier: float) -> str:
        return f"{self.what}, with Gaussian noise of mu = {1 / noise_multiplier:.5g} in all"


@dataclass(frozen=True)
class Functional(Mechanism):
    """Pays for a function under Gaussian-process noise, with mu-GDP for replacing one row."""

    replaces: ClassVar[bool] = True

    def describe_release(self, noise_multiplier: float) -> str:
        return (
            "The rows' density and clipped signal on a grid, under Gaussian-process noise, with "
            f"mu = {1 / noise_multiplier:.5g}"
        )
