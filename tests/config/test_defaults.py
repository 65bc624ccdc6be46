"""The model and the method that a command on arrays gets, if it names none."""

import pytest

from dpkfc.experiment.assembly.defaults import with_suited_defaults
from tests.commands import config_of, result_of, train
from tests.training.test_recalibration import rare


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((1, 16, 16), "", "wavelet_linear dp_kfac_private"),
        ((1, 16, 16), "lr=1", "mlp dp_kfac_fitted"),
        ((1, 16, 16), "model=cnn kfac.repeat=true", "cnn dp_kfac_pink"),
        ((1, 16, 16), "model=cnn noise_multiplier=1", "cnn dp_kfac_pink"),
        ((2, 64), "", "cnn dp_kfac_pink"),
        ((1, 8, 8, 8), "method=dp_sgd", "cnn dp_sgd"),
        ((2, 40), "", "mlp dp_kfac_pink"),
        ((100, 64), "", "mlp dp_kfac_pink"),
    ],
)
def test_the_default_model_and_method_follow_the_shape(tmp_path, shape, options, expected):
    command, _, _ = rare(tmp_path / "rows.npz", shape, 200)
    suited = with_suited_defaults(config_of(command, options))
    assert f"{suited.model.name} {suited.method.name}" == expected


@pytest.mark.parametrize(("options", "model"), [("", "cnn"), ("model=mlp", "mlp")])
def test_a_run_goes_on_with_its_parents_default_model(tmp_path, options, model):
    command, _, _ = rare(tmp_path / "rows.npz", (1, 64), 200)
    short = command, "steps=2 release=false method=dp_sgd dataset.classes=[0,1]"
    first = train(tmp_path / "first", *short, options, "epsilon=1")
    second = train(tmp_path / "second", *short, f"parent.path={first} lr=0.1")
    assert result_of(first)["model"] == result_of(second)["model"] == model
