"""Banded noise with sampling, against dense matrices."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats

import dpkfc
from dpkfc.engine.clipping import Clipping
from dpkfc.privacy.mechanisms import POISSON
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.strategy import Workload
from dpkfc.privacy.streams import Streams


def plan_of(schedule, bands, workload=None, epsilon=None, noise=None):
    return PrivacyPlan.create(
        Schedule(*schedule),
        Clipping(1.0),
        epsilon=epsilon,
        noise_multiplier=noise,
        delta=1e-5,
        mechanism=dpkfc.Banded(bands),
        workload=workload,
    )


def dense(coefficients, steps):
    column = np.pad(coefficients, (0, steps))[:steps]
    return linalg.toeplitz(column, np.zeros(steps))


def noise_of(noise, steps):
    sums = {step: [torch.zeros(5, 4), torch.zeros(7)] for step in steps}
    for step, parts in sums.items():
        noise.add_to(parts, step)
    return np.stack([torch.cat([x.flatten() for x in parts]) for parts in sums.values()])


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("bands", [2, 5])
def test_the_noise_is_the_inverse_matrix_times_independent_draws(bands, secure):
    plan, streams = plan_of((100, 10, 17), bands, noise=2.0), Streams(b"key", secure)
    draws = noise_of(POISSON.noise(2.0, plan.schedule, streams), range(17))
    inverse = np.linalg.inv(dense(plan.mechanism.coefficients, 17))
    noise = plan.noise(streams)
    np.testing.assert_allclose(noise_of(noise, range(17)), inverse @ draws, atol=1e-4)
    # A run that resumes, or goes back, finds the same.
    np.testing.assert_allclose(noise_of(noise, [9, 3]), (inverse @ draws)[[9, 3]], atol=1e-4)
    rates = np.linspace(1, 0, 17)
    assert noise.of_sum(rates) == pytest.approx(2 * np.linalg.norm(rates @ inverse))
    assert noise.variance(range(7, 17)) == pytest.approx(4 * (inverse[7:] ** 2).sum(1).mean())
    assert [*noise.mixture(6).values()] == pytest.approx(inverse[6, :7])


def test_epsilon_agrees_with_the_dense_privacy_loss_of_the_worst_part():
    """Two turns: the outputs are a mixture of four Gaussians, whose means span a plane."""
    plan = plan_of((40, 4, 6), 3, noise=1.3)
    first, second = dense(plan.mechanism.coefficients, 6)[:, [0, 3]].T
    basis = np.linalg.qr(np.stack([first, second], 1))[0]
    axis = np.linspace(-14, 14, 1401)
    grid = np.stack(np.meshgrid(axis, axis), -1)

    def density(mean):
        return stats.multivariate_normal(mean @ basis, 1.3**2).pdf(grid) * (axis[1] - axis[0]) ** 2

    chances = {0: 0.7, 1: 0.3}
    present = sum(
        p * q * density(a * first + b * second)
        for a, p in chances.items()
        for b, q in chances.items()
    )
    absent, odds = density(np.zeros(6)), math.exp(plan.spent(6).epsilon)
    delta = max((x - odds * y).clip(min=0).sum() for x, y in [(present, absent), (absent, present)])
    assert 0.98e-5 < delta <= 1.001e-5


@settings(max_examples=10, deadline=None)
@given(st.integers(2, 12), st.integers(12, 40), st.sampled_from([0.0, 0.5, 0.9]))
def test_the_strategy_has_the_dense_error_and_beats_the_square_root(bands, steps, momentum):
    workload = Workload(momentum, lambda done: min(1, 2 * (1 - done)))
    rates = [workload.lr_schedule(step / steps) for step in range(steps)]
    moves = np.tri(steps) @ np.diag(rates) @ dense(momentum ** np.arange(steps), steps)

    def error(c):
        return ((moves @ np.linalg.inv(dense(c / np.linalg.norm(c), steps))) ** 2).sum() / steps

    best = workload.strategy(bands, steps)
    assert np.linalg.norm(best.coefficients) == pytest.approx(1, abs=1e-12)
    assert best.error == pytest.approx(error(np.array(best.coefficients)))
    assert best.error <= error(np.array([math.comb(2 * n, n) / 4**n for n in range(bands)]))


def test_a_unit_keeps_to_one_part_and_is_drawn_at_the_rate():
    sampler = plan_of((600, 30, 400), 4, noise=1.0).sampler(Streams.create(0))
    drawn = torch.zeros(400, 600)
    for step in range(400):
        drawn[step, sampler.draw(step)] = 1
    assert (drawn.view(100, 4, 600).any(0).sum(0) == 1).all()
    assert drawn.sum(1).mean() == pytest.approx(30, abs=0.8)


def test_auto_takes_bands_where_they_win_and_fit():
    short = (40_000, 128, 240)
    assert plan_of(short, "auto", epsilon=8).mechanism.parts >= 32
    assert plan_of(short, "auto", Workload(weights=2**27 // 3), epsilon=8).mechanism.parts == 4
    assert plan_of((60_000, 4096, 600), "auto", epsilon=1).mechanism == POISSON
    with pytest.raises(dpkfc.UsageError, match="at most 10 bands"):
        plan_of((100, 10, 50), 11, epsilon=1)
    with pytest.raises(dpkfc.UsageError, match="needs an epsilon"):
        plan_of(short, "auto", noise=1.0)


@pytest.mark.parametrize("seed", [0, None])
def test_a_run_resumes_exactly_with_its_seed_and_else_at_the_next_turn(seed):
    x, y = torch.randn(64, 3), torch.randint(2, (64,))

    def started():
        model = torch.nn.Linear(3, 2)
        torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
        optimizer, loss = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.nn.CrossEntropyLoss(reduction="none"),
        )
        sizes = {"dataset_size": 64, "batch_size": 8, "epochs": 2, "clip": 1.0}
        return dpkfc.make_private(
            model,
            optimizer,
            loss,
            **sizes,
            noise_multiplier=1.0,
            mechanism=dpkfc.Banded(4),
            seed=seed,
        )

    whole, resumed = started(), started()
    for batch in whole.batches():
        whole.step(x[batch], y[batch])
        if whole.steps_taken == 5:
            resumed.model.load_state_dict(whole.model.state_dict())
            resumed.load_state_dict(whole.state_dict())
    assert resumed.steps_taken == (8 if seed is None else 5)
    for batch in resumed.batches():
        resumed.step(x[batch], y[batch])
    assert resumed.epsilon() == whole.epsilon()
    assert torch.equal(resumed.model.weight, whole.model.weight) == (seed is not None)
