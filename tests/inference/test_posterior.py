import re

import arviz
import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Categorical, Dirichlet, HalfNormal, Normal
from torch.nn import functional

import dpkfc
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.reading import read
from dpkfc.releases.posterior.api import _OwnModel
from dpkfc.releases.posterior.variational import ElboAscent
from tests.audit.audits import audit
from tests.commands import assert_same_run, config_of, data_of, folders, result_of, run, train
from tests.federated.test_fedavg import stop_at
from tests.oracle import cross_entropy
from tests.tables import VISIT_COLUMNS, visits, write_table

QUICK = "wandb.mode=disabled privacy.accountant=rdp"
ROLES = (
    "dataset=csv dataset.discover=false dataset.ranges.x=[10,30] dataset.categories.g=[a,b] "
    "dataset.label=y"
)
OUTCOMES = {
    "linear": "dataset.objective=regression dataset.ranges.y=[-10,40]",
    "logistic": "dataset.classes=[0,1]",
    "poisson": "dataset.objective=regression dataset.ranges.y=[0,60] model.family=poisson",
}


def table(path, family, count=3000):
    """The linear predictor is -1 + x / 10 + (g == b) / 2, or ten times that for a linear model."""
    draw = np.random.default_rng(0)
    x, is_b = draw.uniform(10, 30, count), draw.random(count) < 0.5
    linear = -1 + x / 10 + is_b / 2
    y = {
        "linear": 10 * linear + 2 * draw.normal(size=count),
        "logistic": (draw.random(count) < 1 / (1 + np.exp(-linear))).astype(int),
        "poisson": draw.poisson(np.exp(linear)),
    }[family]
    pd.DataFrame({"x": x, "g": np.where(is_b, "b", "a"), "y": y}).to_csv(path, index=False)
    return ROLES, OUTCOMES[family], [f"dataset.path={path}"], QUICK


def normal_row(values, x, y):
    return Normal(x @ values["w"], values["noise"]).log_prob(y)


@pytest.mark.parametrize(("is_full", "is_aligned"), [(False, True), (True, True), (False, False)])
def test_without_noise_the_gradients_are_those_of_the_elbo(is_full, is_aligned):
    x, y = torch.randn(7, 3).double(), torch.randn(7).double()
    prior = {
        "w": Normal(torch.zeros(3).double(), 2.0),
        "noise": HalfNormal(torch.tensor(1.0).double()),
    }
    model = _OwnModel(prior, normal_row, 0.3, is_full, is_aligned).double()
    for tensor in (model.mean, model.raw, model.lower):
        tensor.add_(0.3 * torch.randn_like(tensor))
    optimizer = ElboAscent(model, torch.optim.SGD, 7, 10, 0)
    sums = dpkfc.clipped_sum(model, model.loss, (x, y), y, clip=1e9).gradients
    for name, parameter in model.named_parameters():
        parameter.grad = sums[name] / 7
    mean, raw, lower = own = [
        t.clone().requires_grad_() for t in (model.mean, model.raw, model.lower)
    ]
    root = (
        functional.softplus(raw).diag()
        @ (torch.eye(4) + (lower.tril(-1) if is_full else 0)).double()
    )
    theta = mean + root @ model.eta
    w, noise = theta[:3], theta[3].exp()
    elbo = Normal(x @ w, noise).log_prob(y).sum() + root.logdet() + theta[3]
    elbo += prior["w"].log_prob(w).sum() + prior["noise"].log_prob(noise)
    expected = torch.autograd.grad(elbo, own[: 2 + is_full])
    torch.testing.assert_close(optimizer.elbo_gradients(), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("family", OUTCOMES)
def test_a_regressions_own_units_cancel_from_its_gradient(tmp_path, family):
    config = config_of(
        *table(tmp_path / "a.csv", family, 40), "model=posterior release=false epsilon=inf clip=1e9"
    )
    training, data = assemble(config, read(config), torch.device("cpu")).training, data_of(config)
    next(training.batches())
    training.backward_with(fetch := data.fetcher(data.train, torch.device("cpu")))
    (features, targets), model = fetch(torch.arange(len(data.train))), training.model
    theta = (model.mean + functional.softplus(model.raw) * model.eta).requires_grad_()
    linear = model.design.rows(features) @ theta[: len(model.design.names)]
    fit = {
        "linear": lambda: Normal(linear, theta[-1].exp()).log_prob(targets[:, 0]),
        "logistic": lambda: -cross_entropy(functional.pad(linear[:, None], (1, 0)), targets),
        "poisson": lambda: 30 * (targets[:, 0] + 1) * linear - linear.exp(),
    }[family]().sum()
    (expected,) = torch.autograd.grad(fit + model.log_prior(theta), theta)
    torch.testing.assert_close(
        training.optimizer.elbo_gradients()[0], expected, rtol=1e-3, atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_linear_regression_tends_to_its_exact_posterior(covariance):
    x = torch.randn(100, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y, precision = x @ torch.tensor([0.5, -0.5]) + torch.randn(100), x.T @ x + torch.eye(2)
    fitted = dpkfc.fit_posterior(
        {"w": Normal(torch.zeros(2), 1.0)},
        lambda values, x, y: Normal(x @ values["w"], 1.0).log_prob(y),
        [x, y],
        clip=1e3,
        noise_multiplier=0.0,
        steps=1000,
        lr=0.03,
        seed=0,
        covariance=covariance,
    )
    draws, exact = fitted.draws()["w"], precision.inverse()
    spreads = exact.diagonal().sqrt() if covariance == "full" else precision.diagonal().rsqrt()
    torch.testing.assert_close(draws.mean(0), exact @ x.T @ y, rtol=0, atol=0.03)
    torch.testing.assert_close(draws.std(0), spreads, rtol=0.12, atol=0)
    assert fitted.converged


@pytest.mark.slow
def test_a_constrained_prior_users_a_ledger_and_arviz(tmp_path):
    faces = torch.tensor([0, 0, 1, 2] * 500)
    arguments = (
        {"die": Dirichlet(torch.ones(3))},
        lambda values, face: Categorical(values["die"]).log_prob(face),
        [faces],
    )
    options = {
        "clip": 2.0,
        "epsilon": 2.0,
        "steps": 300,
        "lr": 0.05,
        "ledger": "dice",
        "budget": 2.0,
    }
    fitted = dpkfc.fit_posterior(*arguments, users=torch.arange(2000) // 2, **options)
    assert fitted.summary()["mean"].tolist() == pytest.approx([0.5, 0.25, 0.25], abs=0.05)
    assert fitted.epsilon == pytest.approx(2, abs=1e-3)
    fitted.save(tmp_path / "draws.nc")
    assert arviz.from_netcdf(tmp_path / "draws.nc").posterior["die"].shape == (1, 4000, 3)
    with pytest.raises(UsageError, match="past its budget"):
        dpkfc.fit_posterior(*arguments, **options)


def test_a_fit_that_is_still_moving_or_diverges_says_so():
    arguments = (
        {"m": Normal(0.0, 9.0)},
        lambda values, y: Normal(values["m"], 1.0).log_prob(y),
        [torch.full((200,), 9.0)],
    )
    options = {"clip": 1.0, "noise_multiplier": 1.0, "steps": 100, "seed": 0}
    with pytest.warns(UserWarning, match="has not converged"):
        assert not dpkfc.fit_posterior(*arguments, **options).converged
    with pytest.raises(UsageError, match="diverged"):
        dpkfc.fit_posterior(*arguments, lr=1e30, **options)


def test_the_noise_of_the_average_comes_from_block_means():
    model = _OwnModel({"w": Normal(torch.zeros(3000), 1.0)}, normal_row, 0.1, False, True)
    model.trace[:, 0], model.trace[:, 1], model.filled[:] = torch.randn(200, 3000), -20, 1
    model.settle()
    draws = model.draws(200, torch.Generator().manual_seed(0))
    assert float(model.mean.std()) == pytest.approx(0.1, rel=0.05)
    assert float(draws.var(0).mean().sqrt()) == pytest.approx(0.1, rel=0.08)
    assert model.drifting.sum() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("family", OUTCOMES)
def test_coefficients_are_in_the_columns_own_units(tmp_path, capsys, family):
    command = (
        *table(tmp_path / "a.csv", family),
        "task=posterior model=posterior release=false steps=600 lr=0.04 batch_size=600",
    )
    folder = train(tmp_path, *command) / "posterior"
    rows = pd.read_csv(folder / "coefficients.csv", index_col=0)
    truth = pd.Series({"intercept": -1, "x": 0.1, "g = b": 0.5}) * (10 if family == "linear" else 1)
    found = rows.loc[truth.index]
    assert ((found["mean"] - truth).abs() < 4 * found["sd"]).all()
    assert (found["sd"] < 0.4 * truth.abs()).all()
    if family == "linear":
        assert rows["mean"]["noise deviation"] == pytest.approx(2, rel=0.1)
    draws = arviz.from_netcdf(folder / "draws.nc").posterior
    assert float(draws["g = b"].mean()) == pytest.approx(rows["mean"]["g = b"])
    assert "x: missing" not in capsys.readouterr().out
    assert (folder / "figure.pdf").stat().st_size


@pytest.mark.slow
def test_a_raw_file_needs_only_its_label_and_a_sweep_is_reported(tmp_path, capsys):
    reader = (
        "dataset=csv dataset.label=ill",
        write_table(tmp_path / "a.csv", visits(), VISIT_COLUMNS),
    )
    run(tmp_path, *reader, QUICK, "-m task=posterior model=posterior steps=150 lr=0.05 epsilon=3,8")
    assert [result_of(x)["test_auc"] > 0.7 for x in folders(tmp_path)] == [True] * 2
    assert all(
        "'=1+1" not in (x / "posterior" / "coefficients.csv").read_text() for x in folders(tmp_path)
    )
    assert result_of(folders(tmp_path)[0])["ledger"]["account"] == "a_csv"
    run(tmp_path, "task=report")
    assert "posterior" in capsys.readouterr().out


def test_a_stopped_fit_resumes_exactly(tmp_path, monkeypatch):
    command = (
        *table(tmp_path / "a.csv", "linear", 300),
        "model=posterior model.covariance=full release=false steps=40",
    )
    reference = train(tmp_path / "whole", *command)
    with monkeypatch.context() as patch:
        stop = stop_at(25)
        patch.setattr(
            "dpkfc.experiment.runs.recorder.Recorder.before_step",
            lambda _, n, planned: stop(None, {"step": n}),
        )
        with pytest.raises(SystemExit):
            run(tmp_path / "cut", *command)
    assert_same_run(train(tmp_path / "cut", *command), reference)


def test_the_file_audit_does_not_refute_it(tmp_path):
    command = *table(tmp_path / "a.csv", "logistic", 300), "model=posterior release=false steps=20"
    assert not audit(tmp_path, *command, "audit=file audit.models=5")["refuted"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("logistic", "epsilon=0.05", "too few for epsilon=0.05"),
        ("logistic", "model.family=poisson", "needs dataset.objective=regression"),
        ("linear", "model.family=poisson", "needs counts"),
        ("linear", "", "For a quantity, set dataset.objective=regression"),
        ("logistic", "method=dp_kfac_pink", "does not work with model=(glm|posterior)"),
        ("logistic", "model=mlp", "needs model=glm or posterior"),
        (
            "logistic",
            f"dataset.categories.g=[a,b,{','.join(map(str, range(2000)))}]",
            "2,006 coefficients|2,002 categories",
        ),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("model", ["glm", "posterior"])
def test_bad_input_is_refused_before_anything_is_spent(
    tmp_path, capsys, model, family, options, message
):
    command = table(tmp_path / "a.csv", family, 300)
    command = command if options else ("dataset=csv dataset.label=y", *command[2:])
    with pytest.raises(SystemExit):
        run(
            tmp_path,
            *command,
            "task=posterior",
            options,
            f"model={model}" * ("model=" not in options),
        )
    assert re.search(message, capsys.readouterr().err)
    assert not folders(tmp_path)


def test_a_category_without_rows_keeps_its_prior_and_a_common_one_is_not_widened(tmp_path):
    command = (
        *table(tmp_path / "a.csv", "logistic"),
        "dataset.categories.g=[a,b,never] task=posterior model=posterior",
    )
    folder = train(tmp_path, *command, "release=false steps=400 lr=0.04 batch_size=600")
    spreads = pd.read_csv(folder / "posterior" / "coefficients.csv", index_col=0)["sd"]
    assert spreads["g = never"] > 1.5
    assert spreads["g = b"] < 0.2


def test_a_number_far_from_the_middle_of_its_range_gets_its_exact_deviation(tmp_path):
    command = *table(tmp_path / "a.csv", "logistic"), "dataset.ranges.x=[10,60] task=posterior"
    options = "method=nonprivate release=false dataset.test_share=0 steps=500 model.prior=20"
    folder = train(tmp_path, *command, "model=posterior", options)
    found = pd.read_csv(folder / "posterior" / "coefficients.csv", index_col=0)
    rows = pd.read_csv(tmp_path / "a.csv")
    x = np.stack([np.ones(len(rows)), rows.x, rows.g == "b"], 1)
    chances = 1 / (1 + np.exp(-x @ [-1, 0.1, 0.5]))
    exact = np.linalg.inv(x.T * chances * (1 - chances) @ x).diagonal() ** 0.5
    assert found["sd"][["intercept", "x", "g = b"]].tolist() == pytest.approx(exact, rel=0.25)


@pytest.mark.parametrize(("classes", "name"), [("[b]", "x"), ("[a,b]", "b: x")])
@pytest.mark.parametrize("model", ["glm", "posterior steps=150"])
def test_a_coefficient_keeps_its_sign_beside_a_class_for_the_rest(tmp_path, model, classes, name):
    draw = np.random.default_rng(0)
    x = draw.uniform(10, 30, 2000)
    y = np.where(draw.random(2000) < (x - 10) / 25, "b", draw.choice(["a", "c"], 2000))
    pd.DataFrame({"x": x, "g": "a", "y": y}).to_csv(path := tmp_path / "a.csv", index=False)
    options = f"task=posterior model={model} dataset.classes={classes} dataset.other=[y]"
    folder = train(tmp_path, ROLES, QUICK, options, "epsilon=8", [f"dataset.path={path}"])
    assert pd.read_csv(folder / "posterior" / "coefficients.csv", index_col=0)["mean"][name] > 0.1
