"""A release that reads all rows at once, as AIM and a curve do."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn

from dpkfc import migrations
from dpkfc.engine.batches import Fetch
from dpkfc.errors import UsageError
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Seed
from dpkfc.privacy.users import WholeUsers
from dpkfc.releases.base import Release
from dpkfc.training.loop import Hook
from dpkfc.training.spending import Spending


class FilledOnce(nn.Module, ABC):
    """A model that one release fills. No optimizer moves it."""

    predicts = True

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(migrations.drop_anchor)  # type: ignore[no-untyped-call]

    def require_libraries(self) -> None:
        """Raise if an extra that the release needs is not installed."""

    def prepare(self, cache: Path) -> None:
        """Do the work that needs no data."""

    @abstractmethod
    def fill(self, inputs: Tensor, targets: Tensor, plan: PrivacyPlan, noisy: NoisySum) -> None:
        """Fill the model from one row of each unit."""


class SingleRelease(Release):
    """Hands such a model its rows and its noise. `owners` has the number of each row's user."""

    model: FilledOnce
    plan: PrivacyPlan

    def __init__(
        self, model: FilledOnce, plan: PrivacyPlan, seed: Seed, owners: Tensor | None
    ) -> None:
        spending = Spending(plan.schedule, seed)
        sizes = plan.schedule.steps, plan.schedule.rate, plan.clipping.norm, spending.ranks.size
        if any(size != 1 for size in sizes):
            raise UsageError(
                "this model reads all rows once, in one process. Leave steps, epochs, batch_size "
                "and clip out."
            )
        model.require_libraries()
        spending.plan, self.predicts = plan, model.predicts
        if owners is not None:
            spending.roster = WholeUsers(owners, 1, spending.streams)
        super().__init__(model, spending)

    def prepare(self, cache: Path) -> None:
        self.model.prepare(cache)

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        if not self.spending.steps_taken:
            everyone, spending = torch.arange(self.plan.exact_units), self.spending
            rows = spending.roster.rows(everyone, 0, spending.ranks)
            inputs, targets = map(torch.as_tensor, fetch(rows))
            before_step()
            noisy = self.plan.gradient_sum(self.spending.streams)
            self.model.fill(inputs, targets, self.plan, noisy)
            self.spending.steps_taken = 1
            after_step()

    def forfeit_until(self, step: int) -> None:
        if step > self.spending.steps_taken:
            raise UsageError(
                "this run was stopped in its one release, which stays charged, so it has no model. "
                "Add rerun=true to start anew, which spends the budget again."
            )
