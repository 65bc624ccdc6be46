"""The count, and what a guarantee allows an attacker."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from dpkfc.engine.clipping import Clipping
from dpkfc.evaluation.noisy import histogram, in_words, noisy_scores
from dpkfc.privacy import risk
from dpkfc.privacy.accounting import ORDERS, Releases, compose, renyi_divergence
from dpkfc.privacy.counting import Count, count_release, noisy_counts
from dpkfc.privacy.guarantee import Guarantee
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.training.objectives import Classification, Multilabel, Regression
from tests.commands import QUICK, result_of, train


def gaussian_curve(mu):
    return norm.cdf(norm.ppf(risk.FALSE_RATES) + mu)


@pytest.mark.parametrize("noise", [1.0, 3.0, 20.0])
def test_the_curve_of_full_batches_is_the_closed_form(noise):
    releases, exact = (Releases(noise, 1.0, 4),), gaussian_curve(2 / noise)
    tight, loose = (np.array(risk.trade_off(releases, 1e-5, name)) for name in ("pld", "rdp"))
    assert (exact <= tight).all()
    assert tight == pytest.approx(exact, rel=0.012)
    assert (tight <= loose * 1.01).all()
    twice = compose((Releases(noise / 2, 1.0, 4),), 1e-5).epsilon
    changes = [risk.epsilon_of_change(releases, 1e-5, name) for name in ("pld", "rdp")]
    assert changes[0] == pytest.approx(twice, rel=1e-3)
    assert twice < changes[1] < 1.5 * twice


def test_a_run_reports_that_curve(tmp_path):
    options = "privacy.accountant=pld batch_size=null epochs=4 noise_multiplier=2.5 method=dp_sgd"
    found = result_of(train(tmp_path, QUICK, options))["attack_tpr"]
    exact = {x: norm.cdf(norm.ppf(float(x)) + 0.8) for x in ("0.001", "0.01", "0.1")}
    assert found == pytest.approx(exact, rel=0.01)  # it is rounded up to three digits


def test_one_sampled_step_with_a_count_allows_what_the_best_test_finds():
    """The oracle sorts all outcomes by their likelihood ratio."""
    edges, odds = np.linspace(-9, 11, 4001), math.exp(0.2)
    without, moved = np.diff(norm.cdf(edges)), np.diff(norm.cdf(edges - 1))
    absent = np.outer([1, odds], without).ravel() / (1 + odds)
    present = np.outer([odds, 1], 0.7 * without + 0.3 * moved).ravel() / (1 + odds)
    order = (absent / np.maximum(present, 1e-300)).argsort()
    best = np.interp(risk.FALSE_RATES, absent[order].cumsum(), present[order].cumsum())
    releases = Releases(1.0, 0.3, 1), Releases(5.0, 1.0, 1, pure=True)
    found = np.array(risk.trade_off(releases, 1e-5, "pld"))
    assert (best <= found + 1e-9).all()
    assert found[:31] == pytest.approx(best[:31], rel=0.015)


def test_the_count_has_the_odds_that_are_charged():
    release = count_release(25.0)
    noise = np.array(noisy_counts([1000] * 400_000, release, Streams.create(0))) - 1000
    shares = np.bincount(noise[abs(noise) <= 4] + 4)
    assert abs(np.diff(np.log(shares))) == pytest.approx([0.5] * 8, abs=0.03)
    assert compose((release,), 1e-5).epsilon == 0.5


def plan_of(noisy, exact, batch, steps, epsilon):
    counted = Count(count_release(epsilon), (noisy,), exact)
    budget = {"epsilon": epsilon, "noise_multiplier": None, "delta": 1e-5, "accountant": "rdp"}
    schedule = Schedule(noisy, batch, steps)
    return PrivacyPlan.create(
        schedule, Clipping(1.0), counted=counted, scores_held_out=True, **budget
    )


@pytest.mark.parametrize("exact", [40, 900, 1100])
def test_only_the_sampler_knows_the_exact_count(exact):
    plan, other = plan_of(1000, exact, 250, 4, 1.0), plan_of(1000, 1000, 250, 4, 1.0)
    assert (plan.settings(), plan.whole) == (other.settings(), other.whole)
    sampler = plan.sampler(Streams.create(0))
    times = torch.cat([sampler.draw(step) for step in range(400)]).bincount()
    assert (len(times), float(times.double().mean())) == (exact, pytest.approx(100, rel=0.03))


@given(
    batch=st.sampled_from([10, 300, 1000]),
    steps=st.sampled_from([1, 300]),
    epsilon=st.sampled_from([0.5, 8.0]),
)
def test_held_out_units_pay_no_more_than_the_others(batch, steps, epsilon):
    whole = plan_of(1000, 1000, batch, steps, epsilon).whole
    assert compose((whole.held_out,), 1e-5, "rdp").epsilon <= whole.bound().epsilon <= epsilon
    for order in ORDERS:
        assert renyi_divergence(whole.held_out, order) <= renyi_divergence(whole.events[0], order)


def scored(objective, outputs, targets, noise):
    planned = Releases(noise, 1.0, 1)
    noisy = Guarantee({"": (planned,)}, 1e-5, "rdp").noisy_sum(planned, 1, Streams.create(0))
    return noisy_scores(objective, outputs, targets, noisy, len(outputs))


def test_noisy_scores_are_near_the_exact_ones():
    logits = 2 * torch.randn(5000, 3) - 1
    labels = torch.rand(5000, 3) < logits.sigmoid()
    pairs, kinds = (
        torch.stack([0 * logits[:, 0], logits[:, 0]], 1),
        logits.softmax(1).multinomial(1),
    )
    errors = (logits[:, :1] + 1) / 20
    cases = [
        (
            Classification(2),
            pairs,
            labels[:, 0].long(),
            "auc",
            roc_auc_score(labels[:, 0], pairs[:, 1]),
        ),
        (Multilabel(3), logits, labels.float(), "auc", roc_auc_score(labels, logits)),
        (
            Classification(3),
            logits,
            kinds[:, 0],
            "accuracy",
            (logits.argmax(1) == kinds[:, 0]).double().mean(),
        ),
        (
            Regression(1, True, (0, 20)),
            errors,
            0 * errors,
            "rmse",
            10 * errors.square().mean().sqrt(),
        ),
    ]
    for *arguments, name, exact in cases:
        found = scored(*arguments, noise=1.5)[name]
        assert found.low < exact < found.high < 1.1 * found.low
        assert found.value == pytest.approx(float(exact), abs=0.04 if name == "rmse" else 0.01)
        objective, outputs, targets = arguments
        outputs = outputs.index_fill(0, torch.tensor(0), torch.nan)
        change = histogram(objective, outputs, targets) - histogram(
            objective, outputs[1:], targets[1:]
        )
        assert np.square(change).sum() == len(change)  # the sensitivity that the noise is scaled by
    assert scored(Classification(2), pairs[:30], labels[:30, 0].long(), noise=1.5) == {}


def test_a_score_and_its_interval_have_the_same_decimals():
    auc, rmse = (
        {"value": 0.76, "low": 0.6824, "high": 1.0},
        {"value": 68812.0, "low": 9e3, "high": 7e4},
    )
    words = ["0.760 (0.682 to 1.000)", "68800 (9000 to 70000)"]
    assert [*in_words({"auc": auc, "rmse": rmse}).values()] == words
