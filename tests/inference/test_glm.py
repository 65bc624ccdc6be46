"""Newton's regression: its sums against a loop, and its intervals against the truth."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import dpkfc
from dpkfc.data.types import Data, Split
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.shares import Shares
from dpkfc.privacy.streams import Streams
from dpkfc.releases.posterior.families import Linear, Logistic, Poisson
from dpkfc.releases.posterior.glm import glm
from dpkfc.releases.posterior.newton import Bounds, weighted_sums
from dpkfc.releases.synthesis import twins
from tests.audit.audits import audit
from tests.commands import folders, result_of, run, train
from tests.inference.test_posterior import OUTCOMES, table

RAW = "task=posterior dataset=csv dataset.label=y release=false privacy.accountant=rdp"
pytestmark = pytest.mark.filterwarnings("ignore:release=false")


def noise_of(deviation, seed=0):
    return NoisySum(1, None, GaussianNoise(deviation, Streams.create(seed)))


def fitted(frame, home, *options):
    frame.to_csv(home / "t.csv", index=False)
    return coefficients_of(train(home, RAW, [f"dataset.path={home / 't.csv'}"], *options))


def coefficients_of(folder):
    return pd.read_csv(folder / "posterior" / "coefficients.csv", index_col=0)


def test_shares_have_their_own_noise_and_end_with_the_budget():
    shares = Shares(noise_of(2.0))
    first, second = (shares.release(torch.zeros(20_000), 3, x) for x in (0.25, 0.64))
    assert [first.std(), second.std()] == pytest.approx([12, 7.5], rel=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    with pytest.raises(RuntimeError, match=r"0\.11 is left"):
        shares.release(torch.zeros(1), 1, 0.12)


@given(st.sampled_from([Linear(), Poisson(0, 9), Logistic(2), Logistic(3)]), st.integers(0, 10**6))
def test_no_row_adds_more_than_its_bounds(family, seed):
    torch.manual_seed(seed)
    is_classes, sizes = isinstance(family, Logistic), (4 * torch.randn(3, 6)).double().exp()
    count = len(family.start(torch.ones(getattr(family, "_classes", 1)), 0)) if is_classes else 1
    outputs = torch.randn(6, count) * sizes[0, :, None]
    labels = torch.randint(count + 1, (6,)).double() if is_classes else torch.randn(6) * sizes[1]
    whitened, bounds = torch.randn(6, count, 4) * sizes[2, :, None, None], Bounds(5, 7, 2.5)
    terms = family.terms(outputs, labels, 1.0, 2.5)
    each = [
        weighted_sums(whitened[[n]], terms._make(x[[n]] for x in terms), bounds) for n in range(6)
    ]
    for own in each:
        assert (torch.stack([x.norm() for x in own]) - torch.tensor([7, 5, 49]) < 1e-9).all()
    together = weighted_sums(whitened, terms, bounds)
    torch.testing.assert_close([*together], [sum(x) for x in zip(*each, strict=True)])


def test_a_row_changes_no_release_by_more_than_is_paid_for(tmp_path, monkeypatch):
    """The second fit is told the first one's releases, so that both ask the same questions."""
    roles, seen, moves = table(tmp_path / "a.csv", "linear", 500), [], []
    frame, release = pd.read_csv(tmp_path / "a.csv"), Shares.release

    def recorded(self, sums, sensitivity, share):
        seen.append((sums, share, noisy := release(self, sums, sensitivity, share)))
        return noisy

    def replayed(self, sums, sensitivity, share):
        before, _, noisy = seen.pop(0)
        moves.append(float((sums - before).double().norm()) / sensitivity)
        release(self, sums, sensitivity, share)
        return noisy

    monkeypatch.setattr(Shares, "release", recorded)
    train(tmp_path / "without", *roles, "model=glm release=false")
    assert sum(share for _, share, _ in seen) == pytest.approx(1)
    frame.loc[500] = [1e5, "b", -1e6]
    frame.to_csv(tmp_path / "a.csv", index=False)
    monkeypatch.setattr(Shares, "release", replayed)
    train(tmp_path / "with", *roles, "model=glm release=false")
    assert not seen
    assert 0.99 < max(moves) <= 1 + 1e-6


@pytest.mark.parametrize("family", OUTCOMES)
def test_without_noise_it_is_the_plain_fit_with_its_sandwich(tmp_path, family):
    command = table(tmp_path / "a.csv", family)
    options = "task=posterior epsilon=inf release=false model.prior=1000"
    found = coefficients_of(folder := train(tmp_path, *command, options))
    rows = pd.read_csv(tmp_path / "a.csv")
    x, y = np.stack([np.ones(len(rows)), rows.g == "b", rows.x], 1), rows.y.to_numpy()
    theta = twins.fit(family, twins.Rows(torch.tensor(x * 100), torch.tensor(y)))[0].numpy() * 100
    mean = {"linear": x @ theta, "poisson": np.exp(x @ theta)}.get(
        family, 1 / (1 + np.exp(-x @ theta))
    )
    curvature = {"linear": 1, "poisson": mean}.get(family, mean * (1 - mean))
    bread = np.linalg.inv(x.T * curvature @ x)
    deviations = (bread @ (x.T * (y - mean) ** 2 @ x) @ bread).diagonal() ** 0.5
    assert [*found.index] == ["intercept", "g = b", "x"]
    assert found["mean"].tolist() == pytest.approx(theta, rel=1e-3)
    assert found["sd"].tolist() == pytest.approx(deviations, rel=1e-2)
    model = dpkfc.load(folder)
    predicted = model.predict_proba(rows)[:, 1] if family == "logistic" else model.predict(rows)
    assert predicted == pytest.approx(mean, rel=1e-3, abs=1e-3)


def test_several_classes_are_each_against_the_first(tmp_path):
    draw = np.random.default_rng(0)
    x = draw.normal(5, 2, 4000).round(2)
    y = (np.stack([0 * x, x / 2 - 3, 1 - x / 4], 1) + draw.gumbel(size=(4000, 3))).argmax(1)
    found = fitted(pd.DataFrame({"x": x, "y": y}), tmp_path, "epsilon=inf")
    plain = LogisticRegression(C=1e6, tol=1e-8).fit(x[:, None], y).coef_[:, 0]
    assert found["mean"][["1: x", "2: x"]].tolist() == pytest.approx(plain[1:] - plain[0], rel=5e-3)


@pytest.mark.parametrize(
    ("family", "base"), [("linear", 0), ("logistic", 0), ("logistic", -3), ("poisson", 0)]
)
def test_intervals_cover_the_truth_with_skewed_and_correlated_columns(family, base):
    errors, slopes = [], torch.tensor([0.4, -0.3, -0.2])
    for seed in range(40):
        torch.manual_seed(seed)
        first, second, third = torch.randn(3, 4000)
        x = torch.stack([first, 0.9 * first + 0.44 * second, third.exp()], 1)
        y = {
            "linear": lambda at: (at + (0.3 * first).exp() * torch.randn(4000))[:, None],  # noqa: B023
            "logistic": lambda at: at.sigmoid().bernoulli().long(),
            "poisson": lambda at: torch.poisson(at.exp())[:, None] / 2 - 1,
        }[family](base + x @ slopes)
        ends = {"linear": (-1, 1), "poisson": (0, 4)}.get(family)
        rows, objective = Split(x / 3, y), "regression" if ends else "classification"
        model = glm(
            Data(rows, rows, 2 - bool(ends), target_range=ends, objective=objective), family=family
        )
        model.fill(x / 3, y, None, noise_of(1.5, seed))
        truth = [base, *(3 * slopes).tolist()]
        found = zip(model.summary(), truth, strict=True)
        errors += [(x["mean"] - true) / x["sd"] for x, true in found if x["sd"]]
    assert len(errors) > 150
    assert 0.91 <= np.mean(np.abs(errors) < 1.96) <= 0.995
    assert 0.75 < np.std(errors) < 1.15


@pytest.mark.parametrize("ranges", ["", "dataset.ranges.lab=[0,1000] dataset.ranges.y=[0,50000]"])
def test_a_skewed_slope_is_neither_biased_nor_lost_in_a_generous_range(tmp_path, ranges):
    draw = np.random.default_rng(0)
    lab = draw.lognormal(0, 1, 8000).round(2)
    frame = pd.DataFrame({"lab": lab, "y": (100 + 30 * lab + draw.normal(0, 20, 8000)).round(1)})
    found = fitted(frame, tmp_path, "dataset.objective=regression", ranges)
    assert [*found.index] == ["intercept", "lab"]
    assert 29.3 < found.low.lab < 30 < found.high.lab < 30.7


@pytest.mark.parametrize("usual", [0, 1])
def test_a_rare_outcome_or_a_long_tail_keeps_its_mean(tmp_path, usual):
    draw = np.random.default_rng(0)
    arm = draw.integers(2, size=12_000)
    y = 40 * (draw.random(12_000) < 0.02 + 0.04 * arm) + usual * draw.integers(6, size=12_000)
    options = "dataset.objective=regression dataset.ranges.y=[0,50]"
    found = fitted(pd.DataFrame({"arm": np.where(arm, "b", "a"), "y": y}), tmp_path, options)
    assert found["mean"]["arm = b"] == pytest.approx(y[arm > 0].mean() - y[arm < 1].mean(), abs=0.3)
    assert 0.13 < found.sd["arm = b"] < 0.3


def test_what_the_data_cannot_tell_is_left_blank(tmp_path, capsys):
    draw = np.random.default_rng(0)
    x, z = draw.integers(100, size=(2, 6000))
    g = draw.choice(["b", "c"], 6000)
    y = (x + z + 9 * (g == "c") + draw.normal(0, 9, 6000)).round()
    frame = pd.DataFrame({"x": x, "copy": 2 * x, "z": z, "g": g, "y": y})
    found = fitted(frame, tmp_path, "dataset.objective=regression dataset.categories.g=[a,b,c]")
    assert {*found.index[found["mean"].isna()]} == {"intercept", "copy", "x", "g = a"}
    assert "undetermined" in capsys.readouterr().err
    assert (found.against["g = c"], found["mean"]["g = c"]) == ("g = b", pytest.approx(9, abs=2))
    assert found["mean"].z == pytest.approx(1, abs=0.05)


def test_rows_with_missing_cells_are_left_out_unless_most_would_be(tmp_path, capsys):
    draw = np.random.default_rng(0)
    x, noise, error = draw.normal(size=(3, 9000)).round(2)
    frame = pd.DataFrame({"x": x, "z": x + noise / 2, "y": x + noise / 2 + error})
    frame.loc[::3, "z"] = None
    assert abs(fitted(frame, tmp_path, "dataset.objective=regression")["mean"].x) < 0.12
    (home := tmp_path / "more").mkdir()
    frame.loc[:7000, "z"] = None
    with pytest.raises(SystemExit):
        fitted(frame, home, "dataset.objective=regression")
    assert "Most are missing in z (85%)" in capsys.readouterr().err
    assert not folders(home)
    assert (
        "z: missing" in fitted(frame, home, "dataset.objective=regression model.missing=flag").index
    )


def test_a_release_is_charged_exported_and_not_refuted(tmp_path):
    command = *table(tmp_path / "a.csv", "logistic", 400), "model=glm"
    folder = train(tmp_path / "runs", *command, "task=posterior")
    assert result_of(folder)["epsilon"] == pytest.approx(3, abs=0.01)
    assert "Newton steps" in (folder / "privacy.md").read_text()
    run(tmp_path, "task=export", [f"task.model={folder}", f"task.output={tmp_path / 'out'}"])
    assert dpkfc.load(tmp_path / "out").predict_proba({"x": [29], "g": ["b"]})[0, 1] > 0.7
    assert not audit(tmp_path, *command, "release=false audit=file audit.models=5")["refuted"]
