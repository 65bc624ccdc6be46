"""Fitted probes: the profile's sensitivity, what it finds, its cost, and the brake."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.precondition import profile
from tests.layers import small_cnn, small_images
from tests.oracle import cross_entropy
from tests.precondition.test_private import trained
from tests.training.test_api import flat, private_for

SHAPES = st.sampled_from([(9,), (2, 7), (1, 4, 5), (3, 6, 6), (2, 3, 4, 5)])


def fitted(shape=(1, 8, 8), **options):
    return dpkfc.FittedKfac(dpkfc.PinkNoise(shape), probes=64, **options)


def released(x, **options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 2))
    options = {"dataset_size": len(x), "epochs": 1, "preconditioner": fitted(x.shape[1:])} | options
    private = trained(private_for(model, **options), x, torch.zeros(len(x), dtype=torch.int64), 1)
    return private.gradient.preconditioning.found


def draws(source, count=2000):
    return torch.cat([x for x, _ in source.draw(count, torch.manual_seed(0))])


@given(SHAPES, st.sampled_from([0, 0.1, 1, 50, 1e30]), st.sampled_from([0, 1, 1e3]))
def test_an_example_adds_its_own_term_of_norm_at_most_one(shape, size, offset):
    x, mean = size * torch.randn(5, *shape).double(), offset * torch.randn(shape).double()
    x[0].view(-1)[0], x[1].view(-1)[-1] = math.nan, math.inf

    def total(rows):
        sums = profile.sum_of_inputs(rows), *profile.sums_of_deviations(rows, mean)
        return torch.cat([part.flatten() for part in sums])

    terms = torch.stack([total(row[None]) for row in x])
    assert terms.norm(dim=1).max() <= 1
    assert not terms[:2].any()
    torch.testing.assert_close(total(x), terms.sum(0))


@pytest.mark.parametrize("shape", [(2, 32), (1, 8, 8), (1, 4, 4, 4)])
def test_probes_have_the_mean_the_spread_and_the_correlations_of_the_data(shape):
    torch.manual_seed(0)
    ramp = torch.linspace(0.5, 1, shape[-1])
    x = ramp * draws(dpkfc.PinkNoise(shape, alpha=0.5, deviation=0.7), 6000) + (0.9 - ramp)
    probes = draws(released(x, epsilon=8.0, batch_size=600))
    assert (probes.mean(0) - x.mean(0)).abs().max() < 0.1
    assert (probes.std(0) / x.std(0) - 1).abs().max() < 0.2
    ours, theirs, pink = (z.flatten(1).T.cov() for z in (probes, x, draws(dpkfc.PinkNoise(shape))))
    assert (ours - theirs).norm() < 0.5 * (pink - theirs).norm()


def test_where_noise_hides_the_data_the_probes_stay_pink():
    found = released(torch.randn(12, 1, 16, 16), epsilon=0.1)
    assert found.mean.abs().max() == 0
    assert draws(found).std() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize(("size", "most"), [(600, 1.04), (600_000, 1.005)])
def test_it_is_one_release_within_the_budget(size, most):
    options = {"dataset_size": size, "batch_size": size // 10, "epsilon": 1.0, "accountant": "rdp"}
    private = private_for(small_cnn(), preconditioner=fitted(), **options)
    assert private.plan.factor.count == 1
    assert private.plan.spent(private.steps).epsilon <= 1
    assert (
        1 < private.noise_multiplier / private_for(small_cnn(), **options).noise_multiplier < most
    )
    assert any("mean, spread and spectrum" in words for words in private.plan.whole.releases)


def test_a_resumed_run_keeps_its_profile_and_a_lost_one_is_not_made_again():
    model, (x, y) = small_cnn(), small_images(60)
    whole, first, second, lost = (
        private_for(copy.deepcopy(model), preconditioner=fitted()) for _ in range(4)
    )
    trained(whole, x, y)
    torch.save(trained(first, x, y, 3).state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.model.load_state_dict(first.model.state_dict())
    assert torch.equal(flat(trained(second, x, y).model), flat(whole.model))
    lost.forfeit_until(1)
    with pytest.warns(UserWarning, match="stays charged"):
        trained(lost, x, y)
    assert lost.gradient.preconditioning.found is None


@pytest.mark.parametrize("rank", [2, 64])
def test_the_brake_multiplies_the_update_by_a_power_of_the_factor(rank):
    model, x, y = nn.Linear(16, 3, bias=False).double(), torch.randn(60, 16), torch.zeros(60).long()
    moves = []
    for brake in (0, 0.5):
        chosen = dpkfc.Kfac(dpkfc.PinkNoise((16,)), rank=rank, brake=brake)
        private = private_for(copy.deepcopy(model), cross_entropy, preconditioner=chosen)
        moves.append(trained(private, x.double(), y, 1).model.weight - model.weight)
    (transform,) = private.gradient.preconditioning.transforms
    gains, vectors = torch.linalg.eigh(transform.inputs.apply(torch.eye(16).double())[0])
    expected = moves[0] @ (vectors * (gains / gains.max()).sqrt()) @ vectors.T
    torch.testing.assert_close(moves[1], expected)
    assert moves[1].norm() < moves[0].norm()


def test_bad_input():
    x, y = small_images(60)
    with pytest.raises(dpkfc.UsageError, match="images, signals and volumes"):
        dpkfc.FittedKfac(dpkfc.WhiteNoise((4,)))
    with pytest.raises(dpkfc.UsageError, match="brake=0"):
        fitted(repeat=True)
    with pytest.raises(dpkfc.UsageError, match="shape of an example"):
        trained(private_for(small_cnn(), preconditioner=fitted((1, 4, 4))), x, y)
    private = private_for(small_cnn(), preconditioner=fitted())
    batch = next(private.batches())
    with pytest.raises(dpkfc.UsageError, match="step_with"):
        private.step(x[batch], y[batch])
