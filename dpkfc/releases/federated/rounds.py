"""Rounds across sites, as the coordinator's release."""

from functools import partial

from dpkfc.engine.batches import Fetch
from dpkfc.releases.federated.coordinator import FederatedGradient
from dpkfc.releases.sgd.calibrated import CalibratedDescent
from dpkfc.training.loop import Hook
from dpkfc.training.recalibration import Ask


class Rounds(CalibratedDescent):
    """Steps on the mean of the sites' answers, and then sends them the weights."""

    spending: FederatedGradient

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        super().fit(fetch, before_step, after_step)
        # Before the run is complete, so that a restart repeats it.
        self.spending.federation.finish(self.model)

    def _asker(self, fetch: Fetch) -> Ask:
        return partial(self.spending.ask, fetch=fetch)
