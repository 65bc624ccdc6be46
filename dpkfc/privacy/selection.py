"""Private selection: run a random number of trials, and release only the best.

With a Poisson number of trials, that costs far less than their sum (Papernot and Steinke, arXiv
2110.03620, theorem 6). The number itself, and all about the other trials, must stay secret.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dpkfc.errors import UsageError
from dpkfc.privacy.accounting import Releases, compose, least_noise, renyi_event

_SCORE_SHARE = 0.05  # of a trial's budget, measured as the Gaussian mechanism's mu^2


@dataclass(frozen=True)
class Selection:
    """Says that a run is one of a random number of trials, of which only the best is released.

    Attributes:
        trials: their mean number.
        score: the noisy sum by which they are compared.
    """

    trials: float
    score: Releases

    @classmethod
    def create(cls, trials: float, epsilon: float, delta: float) -> tuple["Selection", float]:
        """Reserve the score, and find roughly the epsilon that one trial may have."""
        empty = cls(trials, Releases(1.0, 1.0, 0))
        whole = empty.calibrate(epsilon, delta, lambda noise: [Releases(noise, 1.0, 1)])
        score = Releases(float(f"{whole / math.sqrt(_SCORE_SHARE):.3g}"), 1.0, 1)
        return replace(empty, score=score), compose((Releases(whole, 1.0, 1),), delta).epsilon

    def best_of(self, releases: Sequence[Releases]) -> Releases:
        """Describe the whole selection, from all the releases of one trial."""
        import dp_accounting as dp

        if any(part.group > 1 for part in releases):
            raise UsageError("task=select cannot bound capped examples. Sample users.")
        event = dp.dp_event.RepeatAndSelectDpEvent(renyi_event(releases), self.trials, math.inf)
        failure = self.trials * sum(part.failure for part in releases)
        return replace(Releases.of_event(event, 1.0, 1), failure=failure)

    def calibrate(
        self,
        epsilon: float,
        delta: float,
        releases_at: Callable[[float], Sequence[Releases]],
        beside: tuple[Releases, ...] = (),
    ) -> float:
        """Find the least noise multiplier at which the whole selection meets `epsilon`."""

        def spent(noise: float) -> float:
            return compose((self.best_of(releases_at(noise)), *beside), delta, "rdp").epsilon

        return least_noise(spent, epsilon, 1 + 8 / epsilon, "rdp", 1e-4)
