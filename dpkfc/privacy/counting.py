"""The noisy count of a run's units, and the delta that follows from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Context

import torch

from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.streams import Streams

_SHARE = 0.02  # of epsilon, for about 2% more noise in all else
_BESIDE_STATED_NOISE = 0.05  # the count's epsilon where a run states its noise, and no budget
USUAL_DELTA = 1e-5


@dataclass(frozen=True)
class Count:
    """The number of a run's units.

    Attributes:
        release: what it costs.
        noisy: the count of each site, or the only one. It is public, and sets all else.
        exact: all sites' together. Only a sampler may read it.
    """

    release: Releases
    noisy: tuple[int, ...]
    exact: int = field(repr=False)

    @property
    def deviation(self) -> float:
        """That of the sum of the noisy counts."""
        return self.release.noise_multiplier * math.sqrt(2 * len(self.noisy))


def count_release(epsilon: float | None) -> Releases:
    """Reserve the count of a run with this budget."""
    own = _BESIDE_STATED_NOISE if epsilon is None else _SHARE * epsilon
    return Releases(float(f"{1 / own:.3g}"), 1.0, 1, pure=True)


def noisy_counts(exact: Sequence[int], release: Releases, streams: Streams) -> tuple[int, ...]:
    """Add discrete Laplace noise to counts of separate units."""
    scale, keystream = release.noise_multiplier, streams.keystream("count")
    bits = keystream.integers(2 * len(exact), torch.int64, torch.device("cpu")).double()
    up, down = (-scale * ((bits.abs() + 0.5) / 2**63).log()).floor().view(2, -1)  # geometric
    # Sums are divided by the count, and one below its own noise would blow them up.
    noisy = (torch.tensor(exact) + up - down).clamp(min=math.ceil(scale))
    return tuple(noisy.long().tolist())


def delta_for(units: int) -> float:
    """Choose a delta of at most a tenth of one over the units, rounded down to one digit."""
    return min(USUAL_DELTA, float(Context(1, ROUND_FLOOR).divide(1, 10 * units)))


def delta_for_stated(units: int) -> float:
    """Keep the delta that papers report, as long as it is at most one over the units."""
    return USUAL_DELTA if units * USUAL_DELTA <= 1 + 1e-9 else delta_for(units)
