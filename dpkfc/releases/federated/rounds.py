"""Rounds across real sites, as the coordinator's release."""

from dpkfc.engine.batches import Fetch
from dpkfc.releases.federated.coordinator import Federation
from dpkfc.releases.sgd.descent import Descent
from dpkfc.training.loop import Hook, LrSchedule
from dpkfc.training.steps import Training


class Rounds(Descent):
    """Steps on the mean of the sites' answers, and then sends them the weights."""

    def __init__(
        self, federation: Federation, training: Training, lr_schedule: LrSchedule, divisor: float
    ) -> None:
        super().__init__(training, lr_schedule, divisor)
        self._federation = federation

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        super().fit(fetch, before_step, after_step)
        self._federation.finish(self.model)  # before the run is complete, so a restart repeats it
