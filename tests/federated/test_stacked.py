"""Users who train side by side get the updates that they would get one after another."""

import pytest
import torch

from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.reading import read
from dpkfc.releases.federated import fedavg
from tests.commands import config_of, data_of


@pytest.mark.parametrize(
    "options",
    [
        "method=dp_fedavg model=logreg fedavg.batch_size=null",
        "method=dp_fedavg model=logreg fedavg.batch_size=4 fedavg.epochs=2",
        "method=dp_fedavg_kfac model=mlp model.hidden=[9] fedavg.batch_size=3 kfac.probes=64",
    ],
)
def test_stacked_users_match_the_loop_and_one_that_is_not_finite_harms_nobody(options, monkeypatch):
    config = config_of(options, "noise_multiplier=1 fedavg.lr=0.02")
    training, data = assemble(config, read(config), CPU).training, data_of(config)
    training.gradient.preconditioning.before(0, None)
    sizes = torch.tensor([1, 7, 2, 12, 4, 9])
    inputs, targets = data.fetcher(data.train, CPU)(torch.arange(int(sizes.sum())))
    inputs[9] = torch.nan

    def summed(is_stacked):
        torch.manual_seed(0)
        with monkeypatch.context() as patch:
            if is_stacked:
                patch.delattr(fedavg.FedAvgGradient, "_train")
            else:
                patch.setattr(fedavg, "can_stack", lambda *arguments: False)
            return vars(training.unprotected_sum([(inputs, targets)], sizes))

    stacked = summed(True)
    assert stacked["norms"].isfinite().tolist() == [True, True, False, True, True, True]
    torch.testing.assert_close(stacked, summed(False), equal_nan=True)
