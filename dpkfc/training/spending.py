"""A run's way through its plan: the rows of each step, and the steps that are spent."""

import math
import warnings
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from dpkfc import migrations
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.privacy.plan import PrivacyPlan, require_delta
from dpkfc.privacy.sampling import Sampler
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Seed, Streams
from dpkfc.privacy.users import Roster


class Spending:
    """Chooses each step's rows, and counts the steps.

    Attributes:
        plan: the privacy plan, or None for plain training.
        roster: finds the rows of the units that are drawn.
    """

    plan: PrivacyPlan | None = None
    roster = Roster()

    def __init__(self, schedule: Schedule, seed: Seed) -> None:
        self.schedule, self.ranks, self.steps_taken = schedule, Ranks.current(), 0
        self.streams = self.ranks.from_leader(lambda: Streams.create(seed))
        self._sampler: Sampler = schedule.sampler(self.streams)

    @property
    def has_guarantee(self) -> bool:
        """Whether all that the steps have given is differentially private."""
        return self.plan is not None and self.plan.noise_multiplier > 0

    @property
    def made_release(self) -> bool:
        """Whether the last step paid for something that it would be a pity to lose."""
        return False

    def epsilon(self, delta: float | None = None) -> float:
        """Compute the epsilon spent so far, which is infinite if there is no guarantee."""
        plan = self.plan if self.has_guarantee else None
        if plan and delta is not None:
            require_delta(delta)
            plan = replace(plan, delta=delta)
        return plan.spent(self.steps_taken).epsilon if plan else math.inf

    def rows(self, step: int | None = None) -> Tensor:
        """Draw this rank's share of a step's rows, by default of the next one's."""
        step = self.steps_taken if step is None else step
        return self.roster.rows(self._sampler.draw(step), step, self.ranks)

    def notes(self) -> dict[str, float]:
        """Give the figures of the last step that are worth a record, and are public."""
        return {}

    def forfeit_until(self, step: int) -> None:
        """Count steps as spent without taking them, because a lost process may have."""
        self.steps_taken = max(step, self.steps_taken)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. It holds no key, noise or batch."""
        state = {"settings": self._settings(), "steps": self.steps_taken}
        return {"format_version": migrations.STATE_VERSION} | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a state that was saved under the same settings."""
        state = migrations.state(state)
        if state["settings"] != self._settings():
            raise UsageError(
                f"this state was saved under {state['settings']}, not {self._settings()}. "
                "Resume with the same data size, batch size, epochs and budget."
            )
        if state["steps"] < self.steps_taken:
            raise UsageError(
                f"this state is from step {state['steps']}, but {self.steps_taken} are already "
                "spent, and a budget cannot be wound back. Load it before the first step."
            )
        self.steps_taken = state["steps"]

    def _settings(self) -> dict[str, Any]:
        return asdict(self.schedule)


def warn_of_lost_steps(lost: int) -> None:
    """Say that an interruption has taken the result of some steps, if it has."""
    if lost > 0:
        warnings.warn(f"{lost} steps were lost to an interruption, and stay charged", stacklevel=3)
