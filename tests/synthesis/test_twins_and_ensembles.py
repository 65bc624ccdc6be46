import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dpkfc
from dpkfc.releases.synthesis.twins import Rows, combine, fit, rubin
from tests.commands import run, train, weights_of

ROLES = (
    "dataset=csv dataset.label=y dataset.classes=[No,Yes] dataset.categories.g=[A,'+B',C] "
    "dataset.ranges.x=[0,10] dataset.formats.x=0 dataset.discover=false wandb.mode=disabled "
    "privacy.accountant=rdp"
)


def test_rubins_rules():
    found = rubin(torch.tensor([[1.0], [2.0], [3.0]]), torch.full((3, 1), 1 / 3), 1.0)
    assert [float(x) for x in found] == pytest.approx([2, 1, 1.125])
    assert float(rubin(torch.ones(3, 1), torch.full((3, 1), 0.4), 0.5).variance) == pytest.approx(
        0.2
    )


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_real_rows_in_place_of_twins_give_scikit_learns_pooled_fit(family):
    x = torch.randn(90, 3).double()
    y = (
        torch.poisson((x[:, 0] + 1).exp())
        if family == "poisson"
        else (x[:, 0] > torch.randn(90)).double()
    )
    oracle = {
        "linear": Ridge(1 / 25, fit_intercept=False),
        "logistic": LogisticRegression(C=25, fit_intercept=False, tol=1e-10),
        "poisson": PoissonRegressor(alpha=1 / 25 / 90, fit_intercept=False, tol=1e-10),
    }[family].fit(x.numpy(), y.numpy())
    own, *others = map(Rows, x.split(30), y.split(30))
    found = combine(family, own, [[rows] * 3 for rows in others], torch.eye(3).double())
    assert found.estimate.numpy() == pytest.approx(oracle.coef_.ravel(), abs=1e-5)
    torch.testing.assert_close(found.variance, fit(family, Rows(x, y))[1].diagonal())


def party(path, count, seed):
    draw = np.random.default_rng(seed)
    x, g = draw.integers(11, size=count), draw.choice(["A", "+B", "C"], count)
    y = np.where(draw.logistic(size=count) < -1.5 + 0.3 * x + (g == "+B"), "Yes", "No")
    pd.DataFrame(
        {"x": x, "g": g, "y": y, "place": draw.choice(4, count, p=[0.6, 0.36, 0.02, 0.02])}
    ).to_csv(path, index=False)
    return [f"dataset.path={path}"]


def test_one_command_joins_own_rows_and_others_twins(tmp_path, capsys):
    publish = ROLES, "task=synthesize model=mixture task.sets=3 steps=250 epsilon=8"
    means = {}
    for name in ("a", "b", "odd"):
        table, roles = (
            party(tmp_path / f"{name}.csv", 1500, 1),
            ["dataset.ranges.x=[0,12]"] * (name == "odd"),
        )
        folder = train(
            tmp_path / f"runs-{name}", *publish, table, roles, [f"task.output={tmp_path / name}"]
        )
        means[name] = weights_of(folder)["mean"]
    assert not torch.equal(means["a"], means["b"])  # equal rows and seeds, and other noise
    own = "task=combine dataset=csv dataset.label=y", party(tmp_path / "own.csv", 60, 3)
    run(
        tmp_path,
        *own,
        [f"task.twins=[{tmp_path / 'a'},{tmp_path / 'b'}]", f"task.output={tmp_path / 'fit.csv'}"],
    )
    said, found = capsys.readouterr().out, pd.read_csv(tmp_path / "fit.csv", index_col=0)
    assert "NOT PRIVATE for the local rows" in said
    assert "not calibrated" in said
    assert found.estimate["x"] == pytest.approx(0.3, abs=0.08)
    assert found.estimate["g = +b"] == pytest.approx(1, abs=0.4)
    with pytest.raises(SystemExit):
        run(tmp_path, *own, [f"task.twins=[{tmp_path / 'a'},{tmp_path / 'odd'}]"])
    assert "different roles for x" in capsys.readouterr().err


@pytest.mark.slow
def test_the_experiment_shows_what_a_small_site_gains(tmp_path):
    options = "task=twins task.sets=3 dataset.site=place release=false steps=150 epsilon=8"
    run(tmp_path, ROLES, party(tmp_path / "a.csv", 2000, 0), options)
    (path,) = tmp_path.glob("*/nonprivate/twins-*.csv")
    mean = pd.read_csv(path).iloc[-1]
    assert mean.local + 0.01 < mean.twins < mean.pooled + 0.01


def sets_of(count, seed, classes=None):
    draw = np.random.default_rng(seed)
    for x in draw.normal(size=(count, 60, 2)):
        y = x[:, 0] + draw.normal(size=60)
        yield x, y if classes is None else np.digitize(y, [0, 2.5][: classes - 1])


@given(st.integers(2, 6), st.integers(0, 99), st.sampled_from([None, 2, 3]))
def test_an_ensembles_error_is_its_members_less_their_variance(count, seed, classes):
    *sets, (x, y) = sets_of(count + 1, seed, classes)
    ensemble = dpkfc.Ensemble(DecisionTreeClassifier() if classes else DecisionTreeRegressor()).fit(
        sets
    )
    if classes:
        wrong = [
            np.mean(member.predict(x) != y) for member in ensemble.members_
        ]  # a full tree is sure
        known = np.isin(y, ensemble.classes_).all()
        each = np.array(wrong) * (2 if len(ensemble.classes_) > 2 else 1)
    else:
        known, each = True, [np.mean((member.predict(x) - y) ** 2) for member in ensemble.members_]
    parts = ensemble.decompose(x, y)
    assert parts.error_at(count) == pytest.approx(parts.error, abs=1e-10)
    assert not known or parts.error_at(1) == pytest.approx(np.mean(each), abs=1e-10)


def test_the_variance_splits_into_the_models_and_the_generators():
    draw, sets = np.random.default_rng(0), []
    for shift in draw.normal(0, 2, 600):
        sets += [(np.zeros((1, 1)), [shift + draw.normal(0, 3)]) for _ in range(3)]
    ensemble = dpkfc.Ensemble(DecisionTreeRegressor()).fit(sets)
    parts = ensemble.decompose(np.zeros((1, 1)), [0], draws=np.arange(1800) // 3)
    assert (parts.model_variance, parts.synthetic_variance) == pytest.approx((9, 4), rel=0.3)
