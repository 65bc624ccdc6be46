"""A search within one epsilon."""

import json
import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpkfc.cli import main
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.runs.findings import Findings
from dpkfc.experiment.runs.scoring import _merits
from dpkfc.privacy.accounting import Releases, compose, renyi_divergence
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Ledger
from dpkfc.privacy.selection import Selection
from dpkfc.tasks import rounds, select
from dpkfc.tasks.search import space_around
from dpkfc.training.objectives import Classification, Multilabel, Regression
from tests.commands import config_of, folders, result_of, run, train, words
from tests.tables import ROLES, STAYS, VISIT_COLUMNS, VISITS, patients, stays, visits, write_table

SELECT = ROLES, "dataset.classes=[no,yes] task=select task.trials=5 steps=10 wandb.mode=disabled"


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "t.csv", patients(2000))


@pytest.fixture
def trained(monkeypatch):
    """The results of the trials, which the selection deletes. There are always three."""
    results, train_one = [], rounds.train

    def watched(config):
        train_one(config)
        results.append(find(config).folder.result())

    monkeypatch.setattr(rounds, "train", watched)
    monkeypatch.setattr(stats.poisson, "ppf", lambda share, mean: 3)
    return results


def entries():
    (account,) = Ledger(ledger_root()).accounts()
    return account.entries


@pytest.mark.parametrize(("noise", "trials"), [(2.0, 5), (6.0, 10), (10.0, 100)])
def test_the_charge_bounds_the_exact_divergence_of_the_best_of_gaussian_scores(noise, trials):
    """The best of a Poisson number of scores has the distribution exp(-trials (1 - F))."""
    one = Releases(noise, 1.0, 1)
    charged = Selection(trials, one).best_of([one])
    x = torch.linspace(-40 * noise, 40 * noise, 200_001, dtype=torch.float64)
    laws = [torch.distributions.Normal(x.new_tensor(mean), noise) for mean in (0, 1)]
    logs = [math.log(trials) + law.log_prob(x) - trials * (1 - law.cdf(x)) for law in laws]
    for order in (2, 8, 24):
        for p, q in (logs, logs[::-1]):
            inside = (order * p + (1 - order) * q).logsumexp(0) + (x[1] - x[0]).log()
            exact = float(inside.logaddexp(x.new_tensor(-trials))) / (order - 1)
            assert 0 < exact < renyi_divergence(charged, order)
    alone, best, every = (compose(x, 1e-5).epsilon for x in ((one,), (charged,), (one,) * trials))
    assert alone < best < every


@pytest.mark.slow
def test_only_the_best_trial_stays_and_the_whole_search_is_one_charge(
    tmp_path, table, trained, capsys
):
    winner = train(out := tmp_path / "out", *SELECT, table, "epsilon=2")
    result, best = result_of(winner), max(trained, key=lambda x: x["validation_noisy_score"])
    assert len({x["lr"] for x in trained}) > 1
    assert result["weights_sha256"] == best["weights_sha256"]
    assert 1.99 < result["epsilon"] == result["epsilon_total"] <= 2
    assert [*out.rglob("model.safetensors")] == [winner / "model.safetensors"]
    (draw,) = out.rglob("draw.json")
    assert [x["seed"] for x in json.loads(draw.read_text())["trials"]] == [result["seed"]]
    assert [(x.run_id, x.epsilon) for x in entries()] == [(winner.name, result["epsilon"])]
    assert "The best of 5 trials on average | epsilon 2" in (winner / "privacy.md").read_text()

    assert train(out, *SELECT, table, "epsilon=2") == winner
    run(out, "task=export", [f"task.model={winner}", f"task.output={tmp_path / 'shipped'}"])
    assert (len(trained), len(entries())) == (3, 1)
    child = train(tmp_path / "child", ROLES, table, "steps=10 epsilon=4", [f"parent.path={winner}"])
    assert "earlier runs on this data whose weights or roles this one uses | epsilon 2" in (
        (child / "privacy.md").read_text()
    )
    assert len(entries()) == 2


def test_a_search_in_a_named_folder_deletes_and_shows_nothing_but_its_own_losers(
    tmp_path, table, trained, capsys
):
    (notes := (home := tmp_path / "runs") / "notes.txt").parent.mkdir()
    notes.write_text("mine")
    hopeless = "task.space.lr=[1e4,1e5] task.space.lr_factor=null epsilon=0.2"
    main(words(*SELECT, table, hopeless, [f"hydra.run.dir={home}"]))
    assert notes.read_text() == "mine"
    assert len([*home.rglob("result.json")]) == 1
    assert all(1e4 <= x["lr"] <= 1e5 for x in trained)
    assert capsys.readouterr().err.count("no better than a constant") == 1


def test_a_regression_needs_a_stated_range(tmp_path, table, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(
            tmp_path,
            "task=select dataset=csv dataset.label=dose dataset.objective=regression",
            table,
        )
    assert "different units" in capsys.readouterr().err


@pytest.mark.slow
def test_an_interrupted_search_goes_on_with_the_same_draw(tmp_path, table, trained, monkeypatch):
    watched = rounds.train

    def interrupted(config):
        if len(trained) == 2:
            raise KeyboardInterrupt
        watched(config)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "train", interrupted)
        with pytest.raises(SystemExit):
            run(tmp_path, *SELECT, table)
    assert not folders(tmp_path)
    train(tmp_path, *SELECT, table)
    assert (len(trained), len(entries())) == (3, 1)


@pytest.mark.slow
def test_discovery_is_paid_for_in_each_trial(tmp_path, trained):
    table = write_table(tmp_path / "v.csv", visits(), VISIT_COLUMNS)
    result = result_of(train(tmp_path, VISITS, table, "task=select task.trials=5 epsilon=6"))
    assert 5.99 < result["epsilon"] <= 6
    ((charged, count),) = (entry.releases for entry in entries())
    assert count.pure
    assert charged.event.count("GaussianDpEvent") == 4  # the steps, two rounds and the score
    assert charged.failure == pytest.approx(1e-7)


def test_a_search_without_a_trial_says_so_and_stays_charged(tmp_path, table, monkeypatch, capsys):
    monkeypatch.setattr(stats.poisson, "ppf", lambda share, mean: 0)
    with pytest.raises(SystemExit):
        run(tmp_path, *SELECT, table)
    assert "number of trials was 0" in capsys.readouterr().err
    assert len(entries()) == 1


def test_the_number_of_trials_is_poisson_and_secret_in_a_release():
    config = config_of("release=true")
    space = space_around(config, {}, {"lr_factor": [0.25, 4]})
    draws = [
        select._drawn(
            config.model_copy(update={"release": False, "seed": seed}), space, 6, Findings()
        )
        for seed in range(400)
    ]
    counts = torch.tensor([len(draw.trials) for draw in draws]).double()
    assert [counts.mean(), counts.var()] == pytest.approx([6, 6], rel=0.15)
    factors = [math.log2(x["lr_factor"]) for draw in draws for x in draw.trials]
    assert stats.kstest(factors, stats.uniform(-2, 4).cdf).pvalue > 0.01
    assert (
        select._drawn(config, space, 50, Findings()).trials
        != select._drawn(config, space, 50, Findings()).trials
    )


@pytest.mark.slow
def test_the_score_has_the_noise_that_is_charged(tmp_path):
    trial = "model=logreg steps=1 epsilon=1 validation=0.2 selection.trials=10 wandb.mode=disabled"
    noise, errors = find(config_of(trial)).plan.selection.score.noise_multiplier, []
    for seed in range(12):
        result = result_of(train(tmp_path / str(seed), trial, f"seed={seed} method=dp_sgd"))
        rows = round(0.2 * result["subject"]["trained_rows"] / 0.8)
        errors.append(result["validation_noisy_score"] - rows * result["validation_accuracy"])
    assert 0.5 < float(torch.tensor(errors).square().mean().sqrt()) / noise < 1.6


@given(st.lists(st.floats(width=32), min_size=3, max_size=3))
def test_a_row_moves_the_score_by_at_most_one(values):
    outputs = torch.tensor([values])
    merits = [
        _merits(Classification(3), "accuracy", outputs, torch.tensor([1])),
        _merits(Classification(3), "brier", outputs, torch.tensor([1])),
        _merits(Multilabel(3), "brier", outputs, torch.tensor([[1.0, 0, -100]])),
        _merits(Regression(1), "rmse", outputs[:, :1], outputs[:, 1:2]),
    ]
    assert all(0 <= float(merit) <= 1 for merit in merits)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task.space.batch_size=[100,200,400]", "all trials must cost the same"),
        (["split_seed=${seed}"], "seed changes what a trial reads"),
        ("task.metric=rmse", "must be accuracy or brier"),
        ("noise_multiplier=2", "needs a private method and an epsilon"),
        ("dataset.budget=1", "past its budget"),
        ("dataset.user=id dataset.ignore=[] privacy.sampling=examples", "capped examples"),
    ],
)
def test_what_cannot_be_accounted_is_refused_before_any_charge(
    tmp_path, table, capsys, overrides, message
):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *SELECT, table, overrides)
    assert message in capsys.readouterr().err
    assert not Ledger(ledger_root()).accounts()


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_winner_of_the_version_that_lost_its_users_on_a_gpu_is_not_exported(
    tmp_path, trained, capsys, device
):
    command = STAYS, write_table(tmp_path / "a.csv", stays()), "task=select steps=4 model=logreg"
    folder = train(tmp_path, *command)
    (folder / "result.json").write_text(json.dumps(result_of(folder) | {"dpkfc_version": "0.1.0"}))
    (folder / "run.log").write_text(f"training: a run, 4 steps on {device}")
    run(tmp_path, *command)
    assert ("Select again" in capsys.readouterr().err) == (device != "cpu")
    with nullcontext() if device == "cpu" else pytest.raises(SystemExit, match="2"):
        run(tmp_path, f"task=export task.model={folder} task.output={tmp_path / 'shipped'}")
    assert (tmp_path / "shipped").exists() == (device == "cpu")
