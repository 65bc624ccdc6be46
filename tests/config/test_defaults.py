"""The model and the method that a command on arrays gets, if it names none."""

import warnings

import numpy as np
import pytest

import dpkfc
from dpkfc.experiment.assembly.defaults import with_suited_defaults
from tests.commands import config_of, data_of, result_of, train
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


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((16, 20), "", (1, 16, 20)),
        ((16, 20), "model=cnn", (1, 16, 20)),
        ((16, 16, 3), "", (3, 16, 16)),
        ((16, 20), "model=cnn dataset.layout=channels_first", (16, 20)),
        ((16, 20), "model=mlp", (16, 20)),
        ((16, 64), "", (16, 64)),
    ],
)
def test_floats_that_look_like_images_are_read_so_with_a_word(tmp_path, shape, options, expected):
    command, _, _ = rare(tmp_path / "rows.npz", shape, 200)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert data_of(with_suited_defaults(config_of(command, options))).shape == expected
    assert any("read as images" in str(x.message) for x in said) == (shape != expected)


def test_a_release_on_large_values_is_refused_and_one_on_grey_floats_predicts(tmp_path, capsys):
    command, x, y = rare(path := tmp_path / "rows.npz", (16, 16), 200)
    options = "model=cnn steps=2 kfac.probes=8 dataset.classes=[0,1]"
    assert dpkfc.load(train(tmp_path / "a", command, options)).predict_proba(x).shape == (200, 2)
    np.savez(other := path.with_name("large.npz"), x=300 * x, y=y)
    with pytest.raises(SystemExit):
        train(tmp_path / "b", command.replace(str(path), str(other)), options)
    assert "needs about 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "options", "model"),
    [((1, 64), "", "cnn"), ((1, 64), "model=mlp", "mlp"), ((16, 16), "model=cnn", "cnn")],
)
def test_a_run_goes_on_with_its_parents_default_model(tmp_path, shape, options, model):
    command, _, _ = rare(tmp_path / "rows.npz", shape, 200)
    short = command, "steps=2 release=false method=dp_sgd dataset.classes=[0,1]"
    first = train(tmp_path / "first", *short, options, "epsilon=1")
    second = train(tmp_path / "second", *short, f"parent.path={first} lr=0.1")
    assert result_of(first)["model"] == result_of(second)["model"] == model
