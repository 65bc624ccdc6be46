"""What a preconditioner may release of the private data, and its share of the budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dpkfc.privacy.accounting import Releases

_LEAST_ROWS, _LEAST_NOISE = 4096, 4


class FactorKind(NamedTuple):
    """A kind of noisy sum that a preconditioner is made from.

    A share of the budget is one of the Gaussian mechanism's mu^2, which adds up over releases. An
    eighth raises the gradients' noise by about 7%.

    Attributes:
        words: describe one sum, for the statement.
        shares: the least and the most that all sums take together.
        enough: within those, the noise in a mean over all units that they aim at.
    """

    words: str
    shares: tuple[float, float]
    enough: float = 1.0

    def reserved(self, count: int, whole: float, units: int, samples: bool) -> Releases:
        """Give `count` sums their noise, if one release of the whole budget would have `whole`."""
        least, most = self.shares
        share = min(most, max(least, count * (whole / (units * self.enough)) ** 2))
        noise = whole * math.sqrt(count / share)  # if every row were read
        # Down to a multiplier of 4, fewer rows with less noise cost the same, and take less time.
        rate = min(1.0, max(_LEAST_NOISE / noise, _LEAST_ROWS / units)) if noise and samples else 1
        return Releases(float(f"{noise * rate:.3g}"), float(f"{rate:.3g}"), count)


MOMENTS = FactorKind("the layers' input moments", (1 / 8, 1 / 8))
PROFILE = FactorKind("the inputs' mean, spread and spectrum", (0.005, 0.05), 1e-3)


@dataclass(frozen=True)
class FactorDemand:
    """How many sums of a kind a preconditioner releases in a run."""

    sums: int = 0
    kind: FactorKind = MOMENTS


NO_FACTOR = FactorDemand()
