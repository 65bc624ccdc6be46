import pytest
import torch
from kymatio.scattering2d.frontend.numpy_frontend import ScatteringNumPy2D

from dpkfc.data import Pixels
from dpkfc.models.scattering import Scattering
from tests.commands import QUICK, result_of, train, write_idx


def test_features_are_normalised_scattering_of_the_brightness():
    stored, pixels = torch.randint(256, (2, 3, 12, 16)), Pixels(255, 0.1, 0.3)
    expected = torch.tensor(ScatteringNumPy2D(2, (12, 16))(stored.numpy() / 255)).reshape(2, 27, -1)
    spread, centre = torch.var_mean(expected, 2, correction=0, keepdim=True)
    expected = ((expected - centre) / (spread + 1e-5).sqrt()).view(2, 243, 3, 4).float()
    torch.testing.assert_close(
        Scattering(pixels, 12, 16)(pixels(stored)), expected, atol=1e-3, rtol=0
    )


def test_a_private_factor_on_scattering_features_learns(tmp_path):
    folder = train(
        tmp_path, QUICK, "model=scatter_linear method=dp_kfac_private epochs=20 epsilon=8"
    )
    assert result_of(folder)["test_accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "dataset=mnist model=scatter_cnn",
        "dataset=mnist model=scatter_linear augment.views=2 optimizer=disk",
        "experiment=best_mnist",
        "experiment=best_fashion_mnist",
        "experiment=best_mnist_cnn",
        "experiment=record_mnist",
        "experiment=record_fashion_mnist",
    ],
)
def test_a_few_steps(tmp_path, options):
    for name in ("mnist", "fashion_mnist"):
        write_idx(tmp_path / name, count=30)
    small = "fast=true batch_size=5 kfac.probes=8 wandb.mode=disabled privacy.accountant=rdp"
    result = result_of(train(tmp_path / "out", options, small, [f"data_root={tmp_path}"]))
    assert (result["status"], result["steps"]) == ("complete", 3)
