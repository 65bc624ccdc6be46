import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import dpkfc
from dpkfc.privacy.accounting import epsilon_bound
from tests.layers import Custom, small_cnn, small_images
from tests.oracle import PRECONDITIONERS, cross_entropy, loop, transforms_of


def private_for(model, loss_fn=cross_entropy, lr=1.0, momentum=0.0, **options):
    budget = {} if "epsilon" in options else {"noise_multiplier": 1.0}
    defaults = {"dataset_size": 60, "batch_size": 12, "epochs": 2, "clip": 0.5, "seed": 0} | budget
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
    return dpkfc.make_private(model, optimizer, loss_fn, **defaults | options)


def run(private, x, y, steps=None):
    drawn = []
    for batch in private.batches():
        private.step(x[batch], y[batch])
        drawn.append(batch.tolist())
        if len(drawn) == steps:
            break
    return drawn


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def pink(kind="kfac"):
    preconditioner = PRECONDITIONERS[kind](dpkfc.PinkNoise((1, 8, 8)))
    return preconditioner and replace(preconditioner, probes=100)


def test_a_step_is_the_clipped_sum_over_the_expected_batch_size(kind):
    model, (x, y) = small_cnn(), small_images(60)
    before, private = (
        copy.deepcopy(model),
        private_for(model, noise_multiplier=0, preconditioner=pink(kind)),
    )
    (batch,) = run(private, x, y, 1)
    assert len(batch) != 12
    sums, _, _ = loop(
        before,
        cross_entropy,
        x[batch],
        y[batch],
        0.5,
        transforms_of(pink(kind), before, cross_entropy),
    )
    expected = flat(before) - torch.cat([s.flatten() for s in sums.values()]) / 12
    torch.testing.assert_close(flat(model), expected.float())
    assert private.epsilon() == math.inf


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize(("size", "batch_size"), [(20, 1), (50, 50), (51, 50)])
def test_noise_is_sigma_clip_over_batch_size_whatever_the_batch_holds(size, batch_size, seed):
    model = Custom(lambda m, x: m.used(x), used=nn.Linear(200, 200), unused=nn.Linear(200, 200))
    private = private_for(
        model,
        lambda y, _: 0 * y.sum(1),
        dataset_size=size,
        batch_size=batch_size,
        noise_multiplier=3,
        seed=seed,
    )
    x = torch.randn(size, 200)
    for batch in private.batches():
        before = flat(model)
        private.step(x[batch], x[batch])
        for half in (flat(model) - before).chunk(2):
            assert float(half.std()) == pytest.approx(3 * 0.5 / batch_size, rel=0.025)


def test_an_empty_batch_is_a_charged_step_of_noise():
    class Named(nn.Linear):
        def forward(self, features):
            return super().forward(features)

    model, x, y = Named(4, 3), torch.randn(20, 4), torch.randint(3, (20,))
    private, sizes = private_for(model, dataset_size=20, batch_size=1, epochs=1, seed=3), []
    for batch in private.batches():
        before = flat(model)
        private.step({"features": x[batch]}, y[batch])
        assert (flat(model) != before).all()
        sizes.append(len(batch))
    assert sizes[0] == 0
    assert len(sizes) == private.steps_taken == 20
    assert private.epsilon() == epsilon_bound(1.0, 1 / 20, 20, 1e-5).epsilon


def test_physical_batches_change_nothing(kind):
    model, (x, y), results = small_cnn().double(), small_images(60), []
    for size in (1, 7, 60):
        private = private_for(
            copy.deepcopy(model), epsilon=2, physical_batch_size=size, preconditioner=pink(kind)
        )
        run(private, x.double(), y)
        results.append((private.noise_multiplier, private.epsilon(), flat(private.model)))
        assert 1.98 <= private.epsilon() <= 2
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


def test_step_with_fetches_physical_batches():
    model, (x, y), sizes = small_cnn(), small_images(60), []
    given, fetching = (private_for(copy.deepcopy(model), physical_batch_size=5) for _ in range(2))
    run(given, x, y)
    for _ in fetching.batches():
        fetching.step_with(lambda rows: (sizes.append(len(rows)), (x[rows], y[rows]))[1])
    assert max(sizes) == 5
    assert torch.equal(flat(given.model), flat(fetching.model))


def test_each_draw_permits_exactly_one_step():
    private, (x, y) = private_for(small_cnn()), small_images(60)
    with pytest.raises(dpkfc.UsageError, match="DataLoader"):
        private.step(x[:12], y[:12])
    batches = private.batches()
    batch = next(batches)
    with pytest.raises(dpkfc.UsageError, match="drawn indices"):
        private.step(x, y)
    with pytest.raises(dpkfc.UsageError, match="Skipping"):
        next(private.batches())
    private.step(x[batch], y[batch])
    with pytest.raises(dpkfc.UsageError, match="fresh batch"):
        private.step(x[batch], y[batch])
    assert len(run(private, x, y)) == 9
    with pytest.raises(dpkfc.UsageError, match="budget is spent"):
        private.step(x[batch], y[batch])


def test_a_step_that_fails_draws_the_same_batch_again():
    private, (x, y) = private_for(small_cnn(), seed=None), small_images(60)
    before, batch = flat(private.model), next(private.batches())
    with pytest.raises(dpkfc.UsageError, match="drawn indices"):
        private.step_with(lambda rows: (x, y))
    assert torch.equal(flat(private.model), before)
    assert run(private, x, y, 1) == [batch.tolist()]


def test_methods_are_paired_by_seed_and_unseeded_runs_differ():
    model, batch = small_cnn(), small_images(60)

    def draws(**options):
        torch.manual_seed(0)
        return run(private_for(copy.deepcopy(model), **options), *batch)

    assert (
        draws()
        == draws(preconditioner=pink())
        == draws(preconditioner=dpkfc.Kfac(dpkfc.WhiteNoise((1, 8, 8)), probes=7))
    )
    assert draws() != draws(seed=1)
    assert draws(seed=None) != draws(seed=None)


@pytest.mark.parametrize(("epochs", "expected"), [(1.0, 2), (0.4, 5), (None, 1)])
def test_refresh_period(epochs, expected):
    class Counting(dpkfc.Kfac):
        def estimate(self, model, loss_fn, seed, batch_limit):
            seeds.append(seed)
            return super().estimate(model, loss_fn, seed, batch_limit)

    seeds, counting = [], Counting(dpkfc.WhiteNoise((1, 8, 8)), refresh_epochs=epochs)
    run(private_for(small_cnn(), preconditioner=counting), *small_images(60))
    assert len(seeds) == len(set(seeds)) == expected


def test_ten_steps_equal_four_then_six(kind, tmp_path):
    model, batch = nn.Sequential(nn.Dropout(0.2), small_cnn()), small_images(60)
    whole, first, second = (
        private_for(copy.deepcopy(model), momentum=0.9, preconditioner=pink(kind)) for _ in range(3)
    )
    run(whole, *batch)
    run(first, *batch, 4)
    torch.save(
        [part.state_dict() for part in (first, first.model, first.optimizer)], tmp_path / "state"
    )
    for part, state in zip(
        (second, second.model, second.optimizer), torch.load(tmp_path / "state"), strict=True
    ):
        part.load_state_dict(state)
    assert len(run(second, *batch)) == 6
    assert torch.equal(flat(second.model), flat(whole.model))
    assert second.epsilon() == whole.epsilon()
    with pytest.raises(dpkfc.UsageError, match="wound back"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "change", [{"noise_multiplier": 2}, {"batch_size": 10}, {"dataset_size": 61}, {"clip": 1}]
)
def test_resuming_under_another_plan_is_refused(change):
    with pytest.raises(dpkfc.UsageError, match="same data size"):
        private_for(small_cnn(), **change).load_state_dict(private_for(small_cnn()).state_dict())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("epsilon", value) for value in (0, -1, math.nan, math.inf, "1", True)],
        *[("delta", value) for value in (0, 1, math.nan)],
        *[("clip", value) for value in (0, math.inf)],
        *[("batch_size", value) for value in (0, 61, 1.5)],
        ("noise_multiplier", -1),
        ("epochs", 0),
        ("accountant", "gdp"),
        ("seed", -1),
        ("physical_batch_size", 0),
    ],
)
def test_bad_arguments_are_named(key, value):
    with pytest.raises(dpkfc.UsageError, match=key):
        private_for(small_cnn(), **{key: value})


def test_a_large_delta_warns():
    with pytest.warns(UserWarning, match="above 1/N"):
        private_for(small_cnn(), delta=0.02)


def test_a_parameter_outside_the_model_is_refused():
    model = small_cnn()
    optimizer = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], 1)
    with pytest.raises(dpkfc.UsageError, match="not the model's"):
        dpkfc.make_private(
            model,
            optimizer,
            cross_entropy,
            dataset_size=9,
            batch_size=3,
            epochs=1,
            clip=1,
            noise_multiplier=1,
        )


def test_a_stale_gradient_never_reaches_the_optimizer():
    model, (x, y) = small_cnn(), small_images(60)
    private = private_for(model)
    cross_entropy(model(x), y).sum().backward()
    frozen = model[0].weight.requires_grad_(False)
    before = frozen.clone()
    run(private, x, y, 1)
    assert torch.equal(frozen, before)


def test_numpy_arguments_give_a_state_that_loads_safely(tmp_path):
    private = private_for(
        small_cnn(), dataset_size=np.int64(60), clip=np.float32(0.5), delta=np.float64(1e-5)
    )
    torch.save(private.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state") == private_for(small_cnn()).state_dict()


def test_probes_come_in_batches_no_larger_than_a_steps():
    model, sizes = nn.Linear(4, 2), []
    private = dpkfc.make_private(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        nn.CrossEntropyLoss(reduction="none"),
        dataset_size=100,
        batch_size=16,
        epochs=1,
        noise_multiplier=1.0,
        clip=1.0,
        seed=0,
        preconditioner=dpkfc.Kfac(dpkfc.WhiteNoise((4,))),
    )
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    batch = next(private.batches())
    private.step(torch.randn(len(batch), 4), torch.zeros(len(batch)).long())
    assert max(sizes) == max(16, len(batch))
    assert sum(sizes) > 1024
