"""Models that read all rows in one release of their own, as a run of a single step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import Fetch, joined
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Seed
from dpkfc.privacy.users import WholeUsers
from dpkfc.training.gradient import Batches, Gradient


class SingleRelease(nn.Module, ABC):
    """A model that is filled by one release, and has nothing that an optimizer moves."""

    def __init__(self) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros(()))  # says which device it is on

    def require_libraries(self) -> None:
        """Raise if an extra that the release needs is not installed."""

    def prepare(self, cache: Path) -> None:
        """Do the work that needs no data, before anything is charged."""

    @abstractmethod
    def release(self, inputs: Tensor, targets: Tensor, noise: float, noisy: NoisySum) -> None:
        """Fill the model from one row of each unit, at this noise multiplier."""


class ReleaseStep(Gradient):
    """Hands a `SingleRelease` its rows and its noise, and charges the plan for it."""

    plan: PrivacyPlan

    def __init__(
        self, model: SingleRelease, plan: PrivacyPlan, seed: Seed, owners: Tensor | None
    ) -> None:
        super().__init__(model, plan.schedule, seed)
        if (plan.schedule.steps, plan.schedule.rate, plan.clipping.norm, self.ranks.size) != (
            1,
        ) * 4:
            raise UsageError(
                "this model reads all rows once, in one process. Leave steps, epochs, batch_size "
                "and clip out."
            )
        self.plan, self._release = plan, model.release
        if owners is not None:
            self.roster = WholeUsers(owners, 1, self.streams)

    @property
    def has_guarantee(self) -> bool:
        return self.plan.noise_multiplier > 0

    def _gradients(
        self, batches: Batches, views: Sequence[View], fetch: Fetch | None, sizes: Tensor | None
    ) -> dict[str, Tensor]:
        inputs, targets = (torch.as_tensor(joined(x)) for x in zip(*batches, strict=True))
        self._release(
            inputs, targets, self.plan.noise_multiplier, self.plan.gradient_sum(self.streams)
        )
        return {}
