import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import dpkfc
from dpkfc.privacy.accounting import calibrate
from dpkfc.releases.curve.network import CurveNetwork
from tests.commands import result_of, run, train, weights_of

ROLES = (
    "dataset=csv dataset.label=y dataset.ranges.x=[0,10] dataset.ranges.y=[-2,2] "
    "wandb.mode=disabled"
)


def covariance_of(network, settings):
    """Of each channel's noise, which is linear in the normals."""
    size = math.prod(network.shape[1:])
    units = (
        torch.eye(size).double().view(size, 1, *network.shape[1:]).expand(-1, 2, *network.shape[1:])
    )
    each = type(settings)(*(x.expand(size) for x in settings))
    columns = network.noise(units, each).flatten(2).transpose(0, 1)
    return columns.mT @ columns


@pytest.mark.parametrize("inputs", [1, 2])
@torch.no_grad()
def test_no_two_rows_are_farther_apart_under_the_noise_than_mu(inputs):
    network, mu = CurveNetwork(inputs), torch.tensor([0.7]).double()
    settings = network.settings(torch.tensor([100.0]).double(), mu)
    places = torch.cartesian_prod(*[torch.linspace(-1, 1, 41 if inputs == 1 else 7)] * inputs).view(
        -1, 1, inputs
    )
    x, y = (
        places.double().repeat(3, 1, 1),
        torch.tensor([-1e9, 0, 1e9]).double().repeat_interleave(len(places))[:, None],
    )
    each = type(settings)(*(t.expand(len(x)) for t in settings))
    sums = network.sums(x, y, torch.ones_like(y), each).flatten(2).transpose(0, 1)
    roots = torch.linalg.cholesky(covariance_of(network, settings))
    white = torch.linalg.solve_triangular(roots, sums.mT, upper=False).flatten(0, 1).T
    share = float(4 * settings.clip**2 / (settings.signal_noise * mu) ** 2)
    assert float(torch.cdist(white, white).max() ** 2 / mu**2) == pytest.approx(
        max(share, 1 - share / 2), rel=0.01
    )
    assert float(white.norm(dim=1).max()) <= float(mu) / math.sqrt(2)  # for adding or removing one


@torch.no_grad()
def test_the_noise_has_the_kernels_covariance():
    network = CurveNetwork(1)
    settings = network.settings(torch.tensor([100.0]).double(), torch.tensor([0.7]).double())
    kernel = (-((network.grid[:, None] - network.grid) / settings.width).square() / 2).exp()
    expected = torch.cat(settings[2:]).square()[:, None, None] * kernel
    torch.testing.assert_close(covariance_of(network, settings), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("epsilon", "mu"), [(1, 0.38840), (3, 0.96409)])
def test_mu_is_rounded_down(epsilon, mu):
    found = 1 / calibrate(epsilon, 1.0, 1, 1e-3)
    assert found == pytest.approx(mu, rel=1e-3)
    assert (
        norm.cdf(found / 2 - epsilon / found)
        - math.exp(epsilon) * norm.cdf(-found / 2 - epsilon / found)
        <= 1e-3
    )


def waves(path, count=600):
    x, z = np.random.default_rng(0).uniform(0, 10, (2, count))
    y = np.sin(x / 2) + np.random.default_rng(1).normal(0, 0.2, count)
    pd.DataFrame({"name": range(count), "x": np.where(z < 0.5, np.nan, x), "z": z, "y": y}).to_csv(
        path, index=False
    )
    return [f"dataset.path={path}"]


@pytest.mark.slow
def test_a_table_becomes_a_curve_once_and_its_queries_are_free(tmp_path, capsys):
    command = ROLES, waves(tmp_path / "a.csv"), "task=curve model.steps=300 epsilon=8"
    folder = train(tmp_path, *command)
    curve, weights = pd.read_csv(folder / "curve" / "curve.csv"), weights_of(folder)
    truth = np.sin(curve.x / 2)
    assert (curve["mean"] - truth).abs().mean() < 0.2
    assert ((curve.low < truth) & (truth < curve.high)).all()
    assert "replace one example by any other" in (folder / "privacy.md").read_text()
    assert dpkfc.load(folder).predict({"x": [5.0]}) == pytest.approx(curve["mean"][50], abs=1e-4)
    run(tmp_path, *command, "task.points=7")
    assert len(pd.read_csv(folder / "curve" / "curve.csv")) == 7
    assert result_of(folder)["ledger"]["runs"] == 1
    again = train(tmp_path / "again", *command)
    assert capsys.readouterr().out.count("training the network") == 1
    assert not torch.equal(weights_of(again)["encoding"], weights["encoding"])
    assert (result_of(again)["ledger"]["replacing"], result_of(again)["adjacency"]) == (
        2,
        "replace-one",
    )
    other = "dataset.objective=regression dataset.discover=false epsilon=0.1 epochs=1"
    total = result_of(train(tmp_path / "other", ROLES, command[1], other))["ledger"]
    assert "2 converted from replacing one" in capsys.readouterr().out
    assert 8 < total["epsilon"] < 9 < 12 < result_of(again)["epsilon_total"]


@pytest.mark.slow
def test_the_stored_encoding_has_the_accounted_noise(tmp_path):
    command = (
        ROLES,
        waves(tmp_path / "a.csv"),
        "model=convcnp model.steps=10 dataset.ranges.z=[0,10] release=false",
    )
    first, second = (
        weights_of(train(tmp_path / x, *command, f"task=curve task.points=9 seed={x}"))
        for x in "12"
    )
    settings = type(CurveNetwork(2).settings(torch.ones(1), torch.ones(1)))(
        *first["task"][1:, None].double()
    )
    roots = torch.linalg.cholesky(covariance_of(CurveNetwork(2), settings))
    gaps = (first["encoding"] - second["encoding"]).double().flatten(1)[..., None]
    assert float(torch.linalg.solve_triangular(roots, gaps, upper=False).std()) == pytest.approx(
        math.sqrt(2), rel=0.1
    )
    mu = math.sqrt(2 / settings.density_noise**2 + 4 * settings.clip**2 / settings.signal_noise**2)
    assert mu == pytest.approx(1 / calibrate(3, 1.0, 1, 1e-5), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("dataset.categories.name=[1] dataset.other=[name]", "one or two inputs"),
        ("steps=2", "all rows once"),
        ("privacy=tree", "of its own"),
    ],
)
def test_bad_input(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        run(tmp_path, ROLES, waves(tmp_path / "a.csv"), "task=curve", options)
    assert message in capsys.readouterr().err


def test_a_release_that_was_lost_gives_no_empty_model(tmp_path, capsys, monkeypatch):
    command = ROLES, waves(tmp_path / "a.csv"), "task=curve model.steps=1"
    with monkeypatch.context() as patch:
        patch.setattr("dpkfc.releases.curve.convcnp.Curve.fill", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(tmp_path, *command)
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *command)
    assert "stopped in its one release, which stays charged" in capsys.readouterr().err
    assert result_of(train(tmp_path, *command, "rerun=true"))["ledger"]["runs"] == 2
