"""The steps that a `PrivacyEngine` has taken, and their epsilon."""

import math
import operator
from collections import Counter
from itertools import takewhile
from typing import Any

from dpkfc.errors import UsageError
from dpkfc.privacy import accounting
from dpkfc.privacy.accounting import Releases, compose
from dpkfc.privacy.plan import require_delta
from dpkfc.training.user_loop import LoopGradient

_MOST_KINDS = 32  # of steps that are accounted exactly; each costs a fraction of a second


class Accountant:
    """Keeps Opacus's `history` of (noise multiplier, sampling rate, steps).

    Attributes:
        prepaid: the noise, the rate and the number of the steps that the ledger was last charged
            for, and the name under which it counts those that are taken.
    """

    def __init__(self, name: accounting.Accountant) -> None:
        self._name = name
        self.history: list[tuple[float, float, int]] = []
        self.prepaid = 0.0, 0.0, 0, ""
        self.gradients: list[LoopGradient] = []

    def __len__(self) -> int:
        return sum(steps for *_, steps in self.history)

    def mechanism(self) -> accounting.Accountant:
        """Name the way in which epsilon is computed."""
        return self._name

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Count one noisy sum."""
        kind = float(noise_multiplier), float(sample_rate)
        earlier = self.history.pop()[2] if self.history and self.history[-1][:2] == kind else 0
        self.history.append((*kind, earlier + 1))

    def get_epsilon(self, delta: float, **unused: Any) -> float:
        """Compute the epsilon of all steps so far. It is infinite if there is no guarantee."""
        require_delta(delta)
        history, counts = self._whole_history(), Counter[tuple[float, float]]()
        for noise, rate, steps in history:
            if len(history) > _MOST_KINDS and noise:  # less noise can only overstate epsilon
                noise = 1.01 ** math.floor(math.log(noise, 1.01))
            counts[noise, rate] += steps
        return compose(
            tuple(Releases(*kind, n) for kind, n in counts.items()), delta, self._name
        ).epsilon

    def get_privacy_spent(self, *, delta: float, alphas: object = None) -> tuple[float, float]:
        """Return epsilon, and the Renyi order that bounds it best."""
        parts = [Releases(*kind) for kind in self.history if kind[0]]

        def bound(order: int) -> float:
            divergence = sum(accounting.renyi_divergence(x, order) for x in parts)
            return divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)

        return self.get_epsilon(delta), min(accounting.ORDERS, key=bound)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in Opacus's form."""
        state = {"history": self._whole_history(), "mechanism": self._name}
        return {"format_version": 1, **state, "prepaid": self.prepaid}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Add the steps of a saved history after those that it shares with this one.

        So a budget cannot be wound back.
        """
        if "history" not in state:
            raise UsageError("this is not the state of an accountant, since it has no history")
        ours, theirs = (
            [(noise, rate) for noise, rate, steps in history for _ in range(steps)]
            for history in (self.history, state["history"])
        )
        shared = sum(1 for _ in takewhile(bool, map(operator.eq, ours, theirs)))
        for noise, rate in theirs[shared:]:
            self.step(noise_multiplier=noise, sample_rate=rate)
        if shared == len(ours):
            self.prepaid = tuple(state.get("prepaid", self.prepaid))

    def _whole_history(self) -> list[tuple[float, float, int]]:
        return self.history + [(0.0, 1.0, 1)] * any(x.is_void for x in self.gradients)
