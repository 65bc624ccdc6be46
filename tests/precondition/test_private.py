import copy

import dp_accounting as dp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.precondition.private import denoised
from dpkfc.privacy.accounting import Releases, compose, epsilon_bound
from tests.commands import QUICK, result_of, run, train
from tests.engine.test_layers import CASES
from tests.layers import Custom, random_targets, small_cnn, small_images
from tests.oracle import cross_entropy, matrix_of, squared_error
from tests.training.test_api import flat, private_for


def sums_of(preconditioner, model, loss_fn):
    """(inputs, targets) -> all layers' sums as one vector."""
    engine, estimate = OnePassEngine(model, loss_fn), preconditioner.estimate(model, loss_fn, 0, 99)
    return lambda *batches: torch.cat(
        [total.flatten() for total in preconditioner.moment_sums(engine, estimate, batches)]
    )


def pink(**options):
    return dpkfc.PrivateKfac(dpkfc.PinkNoise((1, 8, 8)), probes=64, **options)


def trained(private, x, y, steps=None):
    for _ in private.batches():
        private.step_with(lambda rows: (x[rows], y[rows]))
        if private.steps_taken == steps:
            break
    return private


@pytest.mark.parametrize("directions", [3, 600])
@given(
    scale=st.sampled_from([0, 1e-30, 1, 1e3, 1e19, 1e38, float("inf"), float("nan")]),
    seed=st.integers(0, 3),
)
def test_one_example_moves_the_sums_by_at_most_one(directions, scale, seed):
    torch.manual_seed(seed)
    sums, (x, y) = sums_of(pink(directions=directions), small_cnn(), cross_entropy), small_images(6)
    x[2] *= scale
    others = [0, 1, 3, 4, 5]
    alone = sums((x[2:3], y[2:3]))
    assert alone.norm() <= 1
    torch.testing.assert_close(
        sums((x, y)), sums((x[others], y[others])) + alone, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("case", CASES)
def test_on_any_layer_the_sums_are_of_single_examples(case):
    model, inputs = CASES[case]()
    targets = random_targets(model, inputs)
    sums = sums_of(dpkfc.PrivateKfac(dpkfc.PublicData(inputs, targets)), model, squared_error)
    each = torch.stack([sums(pair) for pair in zip(inputs.split(1), targets.split(1), strict=True)])
    assert 0 < each.norm(dim=1).max() <= 1
    torch.testing.assert_close(sums((inputs, targets)), each.sum(0), rtol=0, atol=1e-4)


def test_padding_is_in_no_moment():
    model = Custom(lambda m, x: (m.fc(x) * (x[:, :, :1] != 9)).sum(1), fc=nn.Linear(4, 3))
    x, y = torch.randn(5, 3, 4), torch.randint(3, (5,))
    sums = sums_of(dpkfc.PrivateKfac(dpkfc.PublicData(x)), model, cross_entropy)
    torch.testing.assert_close(sums((nn.functional.pad(x, (0, 0, 0, 2), value=9), y)), sums((x, y)))


def test_without_noise_it_is_whitening_twice():
    probes, x = torch.randn(50, 5).double(), (torch.randn(60, 5) * torch.arange(1, 6) + 2).double()
    model, y = nn.Linear(5, 3).double(), torch.randint(3, (60,))
    preconditioner = dpkfc.PrivateKfac(dpkfc.PublicData(probes), private_damping=0.2)
    private = private_for(model, noise_multiplier=0, preconditioner=preconditioner)
    (transform,) = preconditioner.transforms(trained(private, x, y, 1).state_dict()["estimate"])

    def whitening(rows, damping):
        values, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
        gains = (values + damping * values.mean()).rsqrt()
        return vectors * gains * (values.sum() / (values * gains**2).sum()).sqrt() @ vectors.T

    probes, x = (nn.functional.pad(rows, (0, 1), value=1) for rows in (probes, x))
    first = whitening(probes, 0.3)
    both = first @ whitening(nn.functional.normalize(x @ first), 0.2)
    found = matrix_of(transform.inputs)
    torch.testing.assert_close(found @ found, both @ both.T)


def test_a_wide_factor_stays_small_and_shrinks_what_the_probes_missed():
    direction = nn.functional.normalize(torch.randn(40), dim=0)
    x, y = torch.randn(4000, 40) + 9 * torch.randn(4000, 1) * direction, torch.randint(2, (4000,))
    preconditioner = dpkfc.PrivateKfac(dpkfc.WhiteNoise((40,)), rank=2, refresh_epochs=None)
    options = {"dataset_size": 4000, "batch_size": 400, "epsilon": 2, "accountant": "rdp"}
    private = private_for(nn.Linear(40, 2, bias=False), preconditioner=preconditioner, **options)
    factor = preconditioner.transforms(trained(private, x, y, 1).state_dict()["estimate"])[0].inputs
    assert factor.vectors.shape == (40, 2)
    assert (matrix_of(factor).float() @ direction).norm() < 0.35 * factor.scale


def test_noise_alone_leaves_no_direction_and_a_spike_keeps_its_size():
    noise, spike = 1e-3 * torch.randn(400, 400).double(), torch.zeros(400).double()
    assert denoised(noise, 1e-3, 500).vectors.shape[1] == 0
    spike[0] = 0.03  # the noise lifts it to 0.037
    values = denoised(noise + spike.diag(), 1e-3, 500).values
    assert (float(values[0]), float(values.sum())) == pytest.approx((0.03, 1), abs=0.003)


@pytest.mark.slow
def test_the_release_has_the_planned_sample_and_noise(monkeypatch):
    seen, fetched, original = [], [], dpkfc.PrivateKfac.corrected

    def corrected(self, estimate, means, deviation):
        seen.append(means[0])
        return original(self, estimate, means, deviation)

    def fetch(rows):
        fetched.append(len(rows))
        return torch.zeros(len(rows), 100), torch.zeros(len(rows)).long()

    monkeypatch.setattr(dpkfc.PrivateKfac, "corrected", corrected)
    preconditioner = dpkfc.PrivateKfac(dpkfc.WhiteNoise((100,)), refresh_epochs=1e-4)
    options = {"dataset_size": 20_000, "batch_size": 1, "epochs": 2e-4, "epsilon": 1}
    private = private_for(nn.Linear(100, 2, bias=False), preconditioner=preconditioner, **options)
    for _ in private.batches():
        private.step_with(fetch)
    planned = private.plan.factor
    assert len(seen) == planned.count == 2
    assert planned.rate < 0.5
    assert sum(fetched) == pytest.approx(2 * planned.rate * 20_000, rel=0.04)
    for mean in seen:
        assert mean.std().item() == pytest.approx(
            planned.noise_multiplier / planned.rate / 20_000, rel=0.03
        )
    assert torch.corrcoef(torch.stack(seen).flatten(1))[0, 1].abs() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0.5, 8])
def test_both_kinds_of_release_fit_in_the_budget(epsilon):
    options = {"dataset_size": 60_000, "batch_size": 1000, "epochs": 3, "epsilon": epsilon}
    plan = private_for(small_cnn(), preconditioner=pink(), **options).plan
    accountant = dp.pld.PLDAccountant()
    for part in (Releases(plan.noise_multiplier, 1 / 60, 180), plan.factor):
        event = dp.PoissonSampledDpEvent(part.rate, dp.GaussianDpEvent(part.noise_multiplier))
        accountant.compose(event, part.count)
    assert plan.factor.count == 3
    assert accountant.get_epsilon(1e-5) == pytest.approx(epsilon, rel=0.003)
    assert plan.spent(180).epsilon <= epsilon
    assert 1 < plan.noise_multiplier / private_for(small_cnn(), **options).noise_multiplier < 1.09


@pytest.mark.parametrize("accountant", ["pld", "rdp", "prv"])
def test_gaussian_releases_compose_into_one(accountant):
    """9 / 5^2 + 4 / 2.5^2 = 1."""
    both = compose((Releases(5, 1, 9), Releases(2.5, 1, 4)), 1e-5, accountant).epsilon
    assert both == pytest.approx(epsilon_bound(1, 1, 1, 1e-5, accountant).epsilon, rel=0.003)


def test_a_lost_release_is_not_made_again():
    x, y = small_images(60)
    private, read = private_for(small_cnn(), preconditioner=pink()), []
    private.forfeit_until(4)

    def fetch(rows):
        read.append(len(rows))
        return x[rows], y[rows]

    next(private.batches())
    with pytest.warns(UserWarning, match="stays charged"):
        private.step_with(fetch)
    assert (len(read), private.gradient.made_release) == (1, False)
    next(private.batches())
    private.step_with(fetch)
    assert (read[1:6], private.gradient.made_release) == ([12] * 5, True)


def test_both_engines_agree():
    model, (x, y) = small_cnn().double(), small_images(60)
    ours, theirs = (
        trained(
            private_for(copy.deepcopy(model), preconditioner=pink(), engine=e), x.double(), y, 6
        )
        for e in ("one_pass", "opacus")
    )
    torch.testing.assert_close(flat(ours.model), flat(theirs.model))


def test_it_needs_a_budget_and_a_way_to_read_rows():
    (x, y), private = small_images(60), private_for(small_cnn(), preconditioner=pink())
    batch = next(private.batches())
    with pytest.raises(dpkfc.UsageError, match="step_with"):
        private.step(x[batch], y[batch])
    with pytest.raises(dpkfc.UsageError, match="needs a budget"):
        dpkfc.clipped_sum(small_cnn(), cross_entropy, x, y, clip=1, preconditioner=pink())


@pytest.mark.parametrize(("model", "count"), [("logreg", 1), ("cnn", 2)])
def test_the_statement_and_the_budget_task_name_the_release(tmp_path, capsys, model, count):
    options = QUICK, f"method=dp_kfac_private model={model}"
    folder = train(tmp_path, *options)
    sums = {1: "1 noisy sum", 2: "2 noisy sums"}[count]
    assert f"| {sums} of the layers' input moments" in (folder / "privacy.md").read_text()
    assert 2.99 < result_of(folder)["epsilon"] <= 3
    capsys.readouterr()
    run(tmp_path, *options, "task=budget")
    printed = capsys.readouterr().out
    assert str(result_of(folder)["noise_multiplier"]) in printed
    assert f"{count} x noise" in printed
