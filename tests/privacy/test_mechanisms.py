import math

import dp_accounting as dp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpkfc import Bisr, Shuffle, Tree
from dpkfc.engine.clipping import Clipping
from dpkfc.experiment.analysis.individual import gdp_epsilon
from dpkfc.privacy import correlation
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Streams

MECHANISMS = [Shuffle(), Tree(), Tree(honaker=False), Bisr(3), Bisr(20)]


def plan_of(mechanism, batches, epochs, noise=1.0, accountant=None):
    return PrivacyPlan.create(
        mechanism.schedule(batches, 1, epochs),
        Clipping(1),
        epsilon=None,
        noise_multiplier=noise,
        delta=1e-5,
        accountant=accountant,
        mechanism=mechanism,
    )


def weights_of(plan):
    """[step, draw], in units of the noise multiplier."""
    noise, steps = plan.noise(Streams.create(0)), plan.schedule.steps
    weights = np.zeros((steps, 2 * steps + 2 * plan.schedule.batches_an_epoch))
    for step in range(steps):
        for draw, weight in noise.mixture(step).items():
            weights[step, draw] = weight * noise.deviation / plan.noise_multiplier
    return weights


def prefix_error(plan):
    return math.sqrt(np.square(weights_of(plan).cumsum(0)).sum(1).mean())


def test_mu_to_epsilon():
    found = gdp_epsilon(torch.tensor([0, 0.25, 0.5, 1, 2]).double(), 1e-5)
    assert found.tolist() == pytest.approx([0, 0.9263, 1.9931, 4.3772, 9.9973], abs=1e-4)


@pytest.mark.parametrize(
    ("noise", "leaves", "trees", "renyi", "exact"),
    [(4, 240, 3, 5.9790, 5.5448), (10, 100, 10, 3.8571, 3.5649), (4, 256, 1, 3.4079, 3.1468)],
)
def test_tree_accounting(noise, leaves, trees, renyi, exact):
    def spent(accountant):
        return plan_of(Tree(), leaves, trees, noise, accountant).spent(leaves * trees).epsilon

    library = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_SPECIAL)
    library.compose(dp.SingleEpochTreeAggregationDpEvent(noise, leaves), trees)
    assert spent("rdp") == pytest.approx(library.get_epsilon(1e-5))
    assert spent("rdp") == pytest.approx(renyi, abs=1e-4)
    assert spent("pld") == pytest.approx(exact, abs=1e-3)


def test_a_prefix_has_one_node_for_each_set_bit():
    prefixes = weights_of(plan_of(Tree(honaker=False), 37, 1)).cumsum(0)
    assert prefixes.sum(1).tolist() == [step.bit_count() for step in range(1, 38)]
    assert prefix_error(plan_of(Tree(honaker=False), 100, 10)) * math.sqrt(70) == pytest.approx(
        34.18, abs=0.01
    )


def test_honakers_estimator_follows_its_recursion():
    draws, stack, expected = np.random.default_rng(0).normal(size=148), [], []
    for leaf in range(1, 38):
        height, stored = 0, draws[2 * leaf - 1]
        while stack and stack[-1][0] == height:
            height += 1
            stored = draws[2 * leaf - 2**height] + (stack.pop()[1] + stored) / 2
        stack.append((height, stored))
        expected.append(sum(r / (2 - 2.0**-h) for h, r in stack))
    assert weights_of(plan_of(Tree(), 37, 1)).cumsum(0) @ draws == pytest.approx(expected)


def test_bisr_coefficients():
    assert correlation.inverse_root(5) == [1, -0.5, -0.125, -0.0625, -0.0390625]
    assert correlation.banded_strategy(3, 6).tolist() == [1, 0.5, 0.375, 0.25, 0.171875, 0.1171875]
    assert math.sqrt(correlation.banded_exposure(3, 3, 6)[-1]) == pytest.approx(1.909657)


@pytest.mark.parametrize(
    ("bands", "sensitivity", "error"),
    [
        (1, 3.1623, 70.75),
        (2, 3.6515, 40.97),
        (4, 4.0279, 28.47),
        (16, 4.6048, 15.99),
        (64, 5.7807, 12.37),
        (100, 6.5161, 12.70),
    ],
)
def test_bisr_reference_values(bands, sensitivity, error):
    plan = plan_of(Bisr(bands), 100, 10)
    assert plan.noise(Streams.create(0)).deviation == pytest.approx(sensitivity, abs=1e-4)
    assert prefix_error(plan) == pytest.approx(error, abs=0.01)
    assert plan.spent(1000).epsilon == pytest.approx(4.3772, abs=1e-3)


@given(st.sampled_from(MECHANISMS), st.integers(1, 12), st.integers(1, 7), st.integers(0, 9))
def test_no_row_shows_more_than_is_charged_at_any_step(mechanism, batches, half_epochs, seed):
    """From the covariance of the noise and the real batches, without the sensitivity formulas."""
    plan = plan_of(mechanism, batches, half_epochs / 2)
    sampler, weights = plan.sampler(Streams.create(seed)), weights_of(plan)
    presence = np.zeros((plan.schedule.steps, batches))
    for step in range(plan.schedule.steps):
        presence[step, sampler.draw(step).tolist()] = 1
        seen = presence[: step + 1]
        precision = np.linalg.inv(weights[: step + 1] @ weights[: step + 1].T)
        found, charged = (seen * (precision @ seen)).sum(0).max(), plan.gradient_releases(step + 1)
        assert charged.rate == 1
        assert found <= charged.count * (1 + 1e-9)
        if not isinstance(mechanism, Tree):  # whose worst row has to come first in every epoch
            assert found == pytest.approx(charged.count)


@given(st.sampled_from(MECHANISMS), st.integers(1, 60), st.integers(1, 60))
def test_an_epoch_has_each_row_once(mechanism, rows, batch_size):
    schedule = mechanism.schedule(rows, min(rows, batch_size), 2)
    batches = [*map(mechanism.sampler(schedule, Streams.create(0)).draw, range(schedule.steps))]
    assert max(map(len, batches)) <= batch_size
    for epoch in (batches[: len(batches) // 2], batches[len(batches) // 2 :]):
        assert sorted(torch.cat(epoch).tolist()) == list(range(rows))


@pytest.mark.parametrize("mechanism", [*MECHANISMS, Tree(k=50)], ids=repr)
def test_the_drawn_noise_has_the_planned_covariance(mechanism):
    plan = plan_of(mechanism, 6, 2)
    noise, drawn = plan.noise(Streams.create(0)), torch.zeros(12, 2**16)
    for step, row in enumerate(drawn):
        noise.add_to([row[:1000], row[1000:]], step)
    expected = weights_of(plan) @ weights_of(plan).T
    assert drawn.cov().numpy() == pytest.approx(expected, abs=0.04 * expected.max())
    assert plan.noise_variance == pytest.approx(expected.diagonal()[6:].mean())
