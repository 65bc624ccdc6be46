import itertools
import math

import dp_accounting as dp
import pytest
from dp_accounting.pld import PLDAccountant
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import norm

from dpkfc.errors import UsageError
from dpkfc.privacy import accounting
from dpkfc.privacy.accounting import Releases, calibrate, epsilon_bound
from dpkfc.privacy.calibrations import calibrations_in
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.privacy.schedule import Schedule

ACCOUNTANTS = ["pld", "rdp", "prv"]


@pytest.mark.parametrize(
    ("run", "pld", "rdp"),
    [
        ((1.1, 256 / 60000, 14062), 2.3817, 2.5966),
        ((1.0, 0.01, 1000), 1.8282, 2.1014),
        ((0.8, 0.001, 10000), 0.7825, 1.3838),
        ((5.0, 1.0, 10), 2.5944, 2.8137),
    ],
)
def test_reference_values(run, pld, rdp):
    assert epsilon_bound(*run, 1e-5, "pld") == (pytest.approx(pld, abs=5e-4), "pld")
    assert epsilon_bound(*run, 1e-5, "rdp") == (pytest.approx(rdp, abs=1e-4), "rdp")
    assert epsilon_bound(*run, 1e-5, "prv") == (pytest.approx(pld + 0.0055, abs=0.006), "prv")


@pytest.mark.parametrize("accountant", ACCOUNTANTS)
@pytest.mark.parametrize("mu", [0.25, 1, 2])
def test_full_batches_bound_the_analytic_gaussian(mu, accountant):
    def excess(epsilon):
        return (
            norm.cdf(mu / 2 - epsilon / mu)
            - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
            - 1e-5
        )

    exact = brentq(excess, 0, 50)
    slack = {"pld": 1e-3, "prv": 0.02, "rdp": 0.1 * exact}[accountant]
    assert exact - 1e-9 <= epsilon_bound(4 / mu, 1.0, 16, 1e-5, accountant).epsilon <= exact + slack


@pytest.mark.parametrize("accountant", ACCOUNTANTS)
def test_edge_values(accountant):
    assert epsilon_bound(1.0, 0.1, 0, 1e-5, accountant).epsilon == 0
    assert epsilon_bound(0.0, 0.1, 10, 1e-5, accountant).epsilon == math.inf
    assert 0 <= epsilon_bound(1e6, 0.1, 10, 1e-5, accountant).epsilon < 0.01


@pytest.mark.parametrize("accountant", ["pld", "prv"])
@pytest.mark.parametrize(
    ("rate", "steps"), [(1e-6, 1), (1e-6, 10**6), (0.01, 10**6), (1.0, 1), (1.0, 10**6)]
)
def test_extreme_settings_give_finite_monotone_bounds(rate, steps, accountant):
    bounds = [
        epsilon_bound(noise, rate, steps, 1e-5, accountant).epsilon
        for noise in (0.05, 0.5, 5.0, 5e3)
    ]
    assert all(math.inf > a >= b >= 0 for a, b in itertools.pairwise(bounds))


def test_a_fallback_is_named():
    assert epsilon_bound(0.05, 0.5, 1000, 1e-5, "prv").accountant == "rdp"
    assert epsilon_bound(1.0, 0.01, 1000, 1e-16, "pld").accountant == "rdp"


@pytest.mark.slow
@settings(max_examples=10)
@given(
    epsilon=st.sampled_from([0.01, 0.3, 1, 8, 1000]),
    rate=st.sampled_from([1e-3, 1 / 93, 0.6, 1.0]),
    steps=st.integers(1, 3000),
    accountant=st.sampled_from(["pld", "rdp"]),
)
def test_calibration_lands_just_below_the_target(epsilon, rate, steps, accountant):
    noise = calibrate(epsilon, rate, steps, 1e-5, accountant)
    assert 0.99 * epsilon <= epsilon_bound(noise, rate, steps, 1e-5, accountant).epsilon <= epsilon


def test_calibration_with_prv():
    noise = calibrate(1.0, 0.05, 100, 1e-5, "prv")
    assert 0.99 <= epsilon_bound(noise, 0.05, 100, 1e-5, "prv").epsilon <= 1


def test_an_epsilon_out_of_reach_is_refused():
    with pytest.raises(UsageError, match="cannot certify"):
        calibrate(1e-9, 1.0, 10**6, 1e-9, "rdp")


def test_the_schedule_is_exact():
    assert Schedule.for_epochs(1000, 600, 1).rate == 0.6
    assert Schedule.for_epochs(93, 1, 1).steps == 93
    assert Schedule.for_epochs(100, 1, 0.07).steps == 7  # in floats, 0.07 * 100 is above 7
    assert Schedule.for_epochs(60000, 256, 5).steps == 1172


@given(st.floats(1e-6, 1e4))
def test_a_printed_epsilon_is_never_below_the_real_one(epsilon):
    assert epsilon <= float(format_epsilon(epsilon)) <= epsilon * 1.001


@given(st.floats(0.4, 20), st.floats(0.001, 1), st.integers(1, 3000))
@settings(max_examples=15)
def test_trying_few_orders_finds_the_best_of_all(noise, rate, steps):
    import dp_accounting as dp

    event = dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    expected = dp.rdp.RdpAccountant().compose(event).get_epsilon(1e-5)
    assert epsilon_bound(noise, rate, steps, 1e-5, "rdp").epsilon == pytest.approx(expected)


def test_the_cached_composition_is_the_accountants_own():
    parts = [Releases(1.1, 0.02, 300), Releases(9.0, 1.0, 1)]
    accountant = PLDAccountant(value_discretization_interval=2.0**-12)
    accountant.compose(dp.PoissonSampledDpEvent(0.02, dp.GaussianDpEvent(1.1)), 300)
    expected = accountant.compose(dp.GaussianDpEvent(9.0)).get_epsilon(1e-5)
    assert accounting.loss_distribution(parts, 2.5e-4).get_epsilon_for_delta(1e-5) == expected


@pytest.mark.parametrize("planted", ["0.5\n", "50.0\n", "nan\n", "1.", "", "x"])
def test_a_stored_calibration_is_used_only_if_it_is_right(tmp_path, monkeypatch, planted):
    fresh, arguments = calibrate.__wrapped__, (2.0, 0.05, 100, 1e-5, "rdp")
    with calibrations_in(tmp_path):
        noise = fresh(*arguments)
        (note,) = tmp_path.iterdir()
        note.write_text(planted)
        assert fresh(*arguments) == noise
        monkeypatch.delattr(accounting, "least_noise")
        assert fresh(*arguments) == noise
