import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_curve

from dpkfc.audit import attacks, bounds
from dpkfc.audit.guessing import best_bound, guess
from dpkfc.privacy.accounting import Releases, epsilon_bound


@pytest.mark.parametrize(("trials", "expected"), [(100, 3.28), (1000, 5.60), (100_000, 10.21)])
def test_the_most_that_trials_without_errors_can_show(trials, expected):
    assert bounds.from_errors(0, 0, trials, 1e-5, 0.05) == pytest.approx(expected, abs=0.006)


@given(st.integers(0, 200), st.integers(0, 200), st.integers(1, 8))
def test_errors_give_the_closed_form_over_the_copies(alarms, misses, copies):
    limits = [stats.binomtest(x, 200).proportion_ci().high for x in (alarms, misses)]
    ratios = [(1 - a) / b for a, b in (limits, limits[::-1])]
    expected = math.log(max(1, *ratios)) / copies
    assert bounds.from_errors(alarms, misses, 200, 0, 0.05, copies) == pytest.approx(
        expected, abs=1e-6
    )


def test_delta_grows_with_the_group():
    epsilon, limit = bounds.from_errors(0, 0, 1000, 0.01, 0.05, 4), 1 - 0.025 ** (1 / 1000)
    allowed = math.exp(4 * epsilon) * limit + 0.01 * math.expm1(4 * epsilon) / math.expm1(epsilon)
    assert allowed == pytest.approx(1 - limit, abs=1e-5)


@pytest.mark.parametrize(
    ("counts", "delta", "expected", "within"),
    [
        ((100, 100, 75), 0, 0.7022, 1e-4),
        ((1000, 100, 75), 1e-4, 0.6730, 1e-4),
        ((1000, 1000, 1000), 1e-5, 5.78, 0.01),
        ((100, 100, 50), 0, 0, 0),
        ((100, 100, 0), 0, 0, 0),
    ],
)
def test_one_runs_guesses(counts, delta, expected, within):
    assert bounds.from_guesses(*counts, delta, 0.05) == pytest.approx(expected, abs=within)


@pytest.mark.slow
def test_guesses_at_randomised_response_keep_their_confidence():
    excesses = 0
    for _ in range(200):
        included = torch.rand(300) < 0.5
        told = included ^ (torch.rand(300) < 1 / (1 + math.e))
        excesses += best_bound(guess(told.double(), included, 0.6), 0, 0.05) > 1
    assert 0 < excesses <= stats.binom.isf(0.001, 200, 0.05)


@pytest.mark.parametrize("release", [(1, 1, 1), (5, 1, 10), (1, 0.01, 1000), (2.8, 0.18, 114)])
def test_the_optimistic_accountant_lies_just_below_the_pessimistic_one(release):
    upper = epsilon_bound(*release, 1e-5).epsilon
    assert 0.99 * upper < bounds.from_releases([Releases(*release)], 1e-5) <= upper


def test_no_noise_and_no_signal_give_the_ends_of_the_range():
    assert bounds.from_releases([Releases(0, 0.5, 10)], 1e-5) == bounds.MOST_EPSILON
    assert bounds.from_releases([Releases(math.inf, 0.5, 10)], 1e-5) == 0
    assert bounds.from_one_event(0.1, 1, 0, 1e-5) == bounds.MOST_EPSILON


def test_one_certain_event_is_the_gaussian_mechanism():
    assert 4.35 < bounds.from_one_event(1, 1, 1, 1e-5) <= epsilon_bound(1, 1, 1, 1e-5).epsilon


def test_lira_approaches_the_best_attack_where_a_threshold_is_blind():
    members = torch.rand(64, 500) < 0.5
    shifted = torch.randn(64, 500).double() + 2 * members
    scores, aims = shifted + 30 * torch.randn(500), torch.tensor([0.01]).double()
    best = stats.norm.sf(stats.norm.isf(0.01) - 2)
    true, false = attacks.rates_at(attacks.likelihood_ratios(scores, members), members, aims)
    assert 0.85 * best < true < 1.1 * best
    assert false == pytest.approx(0.01, abs=0.002)
    assert attacks.rates_at(scores, members, aims)[0] < 0.02


def test_lira_does_not_see_its_targets_membership():
    scores, members = torch.randn(4, 200).double(), torch.rand(4, 200) < 0.5
    ratios = attacks.likelihood_ratios(scores, members)
    members[0] = ~members[0]
    assert ratios.isfinite().all()
    assert torch.equal(attacks.likelihood_ratios(scores, members)[0], ratios[0])


def test_rates_match_the_roc_curve_when_both_halves_are_alike():
    members = torch.rand(5000) < 0.5
    scores = torch.randn(5000).double() + members
    aims = torch.tensor([0.001, 0.01, 0.3]).double()
    true, false = attacks.rates_at(scores.repeat(2, 1), members.repeat(2, 1), aims)
    fpr, tpr, _ = roc_curve(members, scores, drop_intermediate=False)
    np.testing.assert_allclose(true, [tpr[fpr <= aim].max() for aim in aims.tolist()], atol=1e-6)
    assert (false <= aims).all()
