"""A posterior, as a release."""

from dpkfc.engine.batches import Fetch
from dpkfc.releases.posterior.variational import Variational
from dpkfc.releases.sgd.descent import Descent
from dpkfc.training.loop import Hook


class VariationalFit(Descent):
    """Ascends the ELBO on noisy gradients at draws, and ends at the mean of its trace."""

    model: Variational
    moves_weights = False

    def fit(
        self, fetch: Fetch, before_step: Hook = lambda: None, after_step: Hook = lambda: None
    ) -> None:
        super().fit(fetch, before_step, after_step)
        self.model.settle()
