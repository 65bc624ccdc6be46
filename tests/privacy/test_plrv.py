import math

import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution
from scipy import special, stats

from dpkfc import Plrv, UsageError
from dpkfc.audit.bounds import from_flat_canary, theta_lower
from dpkfc.engine.clipping import Clipping
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.plrv_paper import log_moments, majorization, published_epsilon
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from tests.commands import run

# k, theta, clip, (rows, batch, steps), parameters; then epsilon by the authors' two formulas and
# by ours; then what a flat and a one-hot gradient attain.
CASES = [
    (100.018528, 8.64683137e-3, 0.1, (100, 4, 1250), 26010, 0.9251, 0.9397, 0.4748, 0.42, 0.41),
    (100.002534, 2.34418978e-2, 0.1, (100, 4, 1250), 26010, 2.7495, 2.9695, 1.4344, 1.28, 1.21),
    (33000, 1.2e-5, 0.1, (100, 4, 1250), 11181642, 0.4805, 0.4839, 0.2012, 0.18, 0.17),
    (3000, 5.7681e-5, 0.4, (67349, 1024, 198), 109484000, 0.1263, 0.1245, 0.0479, 0.042, 0.041),
    (10, 0.05, 1, (100, 1, 1000), 10000, 1.2100, 1.6844, 0.7764, 0.61, 0.52),
    (8000, 2.1e-4, 1, (60000, 128, 1407), 26000, 1.0018, 29.032, 3.5967, 2.64, 0.45),
    (1000, 1.5e-3, 1, (1000, 1, 1000), 10000, 0.3110, 10.515, 1.8977, 0.77, 0.14),
    (3000, 9.91e-4, 1, (67349, 1024, 198), 109484000, 8.0038, 6472.1, 199.58, 31.4, 3.56),
]


def plan_of(k, schedule, clip=1.0, epsilon=None, noise=None, **options):
    return PrivacyPlan.create(
        schedule,
        Clipping(clip),
        epsilon=epsilon,
        noise_multiplier=noise,
        delta=1e-5,
        mechanism=Plrv(k),
        **options,
    )


def sampled_once(k, reach, schedule, parameters):
    """The authors' later formula, which is valid but loose."""
    shifts, counts = majorization(parameters)
    moments = log_moments(k, reach * shifts, 256) @ counts

    def at(n):
        cost = special.logsumexp(
            stats.binom.logpmf(range(n + 1), n, schedule.rate) + moments[: n + 1]
        )
        return (schedule.steps * cost - math.log(1e-5 * n)) / (n - 1) + math.log1p(-1 / n)

    return np.nanmin([at(n) for n in range(2, 257)])


def one_hot(k, reach, schedule, rough):
    """The output of the one coordinate, in bins. Outside them the loss hardly changes."""
    edges = np.concatenate([[-np.inf], np.linspace(-2 * reach, 3 * reach, 1001), [np.inf]])

    def masses(z):
        return np.diff(0.5 + 0.5 * np.sign(z) * (1 - (1 + np.abs(z)) ** -k))

    absent = masses(edges)
    mixed = (1 - schedule.rate) * absent + schedule.rate * masses(edges - reach)
    losses = privacy_loss_distribution.from_two_probability_mass_functions(
        *(dict(enumerate(np.log(x))) for x in (absent, mixed)),
        pessimistic_estimate=False,
        value_discretization_interval=rough / 100 / schedule.steps,
    )
    return losses.self_compose(schedule.steps).get_epsilon_for_delta(1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"k={case[0]:g}")
def test_reference_values(case):
    k, theta, clip, sizes, parameters, published, later, sound, flat, single = case
    schedule, reach = Schedule(*sizes), theta * clip
    run = schedule.rate, schedule.steps
    spent = plan_of(k, schedule, clip, noise=1 / ((k + 1) * reach)).spent(schedule.steps)
    assert spent == (pytest.approx(sound, rel=5e-5, abs=6e-5), "integer_rdp")
    found = published_epsilon(k, theta, clip, *run, parameters, 1e-5)
    assert found == pytest.approx(published, abs=1e-4)
    assert sampled_once(k, reach, schedule, parameters) == pytest.approx(later, rel=1e-4, abs=1e-4)
    attained = from_flat_canary(k, reach, parameters, *run, 1e-5)
    assert attained == pytest.approx(flat, rel=0.04)
    assert attained < sound
    assert (attained > published) == (k * reach > 1.4)
    # The references are lower bounds, cut off after their last digit.
    last_digit = 10.0 ** -len(str(single).partition(".")[2])
    assert 0.96 * single < one_hot(k, reach, schedule, single) < 1.04 * single + last_digit


@pytest.mark.parametrize("seed", [0, None])
def test_the_noise_has_the_stated_law(seed):
    k, theta, noise = 10, 0.05, torch.zeros(2**20)
    plan = plan_of(k, Schedule(100, 1, 1), clip=2, noise=1 / ((k + 1) * theta * 2))
    plan.noise(Streams.create(seed)).add_to([noise], 0)
    assert plan.noise_variance == pytest.approx(11.111, abs=1e-3)
    assert float(noise.abs().mean()) == pytest.approx(2.2222, rel=0.01)
    assert float(noise.var()) == pytest.approx(11.111, rel=0.03)
    chance = np.random.default_rng(0)
    two_stage = chance.laplace(scale=1 / chance.gamma(k, theta, 2**18))
    assert stats.ks_2samp(noise, two_stage).pvalue > 1e-8
    assert 0.98 * theta < theta_lower(k, noise.abs().double().numpy(), 1e-8) < theta


@pytest.mark.parametrize(("k", "ratio"), [(10, 3.36), (100, 2.10), (1000, 2.01)])
def test_it_needs_twice_the_variance(k, ratio):
    assert plan_of(k, Schedule(100, 4, 10), noise=1).noise_variance == pytest.approx(
        ratio, abs=0.005
    )


@pytest.mark.slow
def test_calibration_uses_the_sound_accountant_and_no_other():
    schedule = Schedule(60000, 128, 1407)
    plan = plan_of(8000, schedule, epsilon=3.5967)
    assert 1 / (8001 * plan.noise_multiplier) == pytest.approx(2.1e-4, rel=1e-4)
    for accountant in ("pld", "prv"):
        with pytest.raises(UsageError, match="not valid for PLRV"):
            plan_of(8000, schedule, epsilon=1, accountant=accountant)
    with pytest.raises(UsageError, match="above 2"):
        Plrv(2)


@pytest.mark.slow
def test_the_budget_labels_the_authors_figure(tmp_path, capsys):
    sizes = "task.dataset_size=60000 batch_size=128 task.steps=1407 task.parameters=26000"
    run(tmp_path, "task=budget privacy=plrv privacy.k=8000 task.theta=2.1e-4 clip=1", sizes)
    printed = " ".join(capsys.readouterr().out.split())
    assert "epsilon 3.597 " in printed
    assert "1.002, which is NO GUARANTEE" in printed
