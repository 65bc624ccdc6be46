"""Optimizers, views and averaging, each against its equations written out."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.views import View
from dpkfc.errors import SlowPathWarning
from dpkfc.privacy.schedule import Schedule
from dpkfc.releases.sgd.pretraining import pretrain
from dpkfc.training.gradient import PlainGradient
from dpkfc.training.physical import Limit
from dpkfc.training.steps import Training
from tests.engine.test_layers import CASES
from tests.layers import Custom, random_targets, small_cnn, small_images
from tests.oracle import (
    PRECONDITIONERS,
    cross_entropy,
    double,
    example_gradients,
    matrix_of,
    precondition,
    squared_error,
    transforms_of,
)
from tests.training.test_api import flat, pink, private_for, run


def clipped_over(passes, loss_fn, targets, clip, transforms=()):
    """`passes` are (weight, model, inputs)."""
    each = [list(example_gradients(model, loss_fn, x, targets)) for _, model, x in passes]
    total = 0
    for gradients in zip(*each, strict=True):
        mixed = {
            n: sum(p[0] * g[n] for p, g in zip(passes, gradients, strict=True))
            for n in gradients[0]
        }
        for transform in transforms:
            precondition(mixed, transform)
        vector = torch.cat([gradient.flatten() for gradient in mixed.values()])
        total = total + vector * min(1, clip / vector.norm())
    return total


def assert_views_match(model, inputs, kind):
    model, inputs = model.double(), double(inputs)
    targets, moved = random_targets(model, inputs), copy.deepcopy(model)
    shifts = {p: 0.1 * torch.randn_like(p) for p in model.parameters() if p.requires_grad}
    for ours, theirs in zip(model.parameters(), moved.parameters(), strict=True):
        theirs.data += shifts.get(ours, 0)
    preconditioner = PRECONDITIONERS[kind](dpkfc.PublicData(inputs, targets))
    transforms, before = transforms_of(preconditioner, model, squared_error), flat(model)
    views = View(1.5, shifts=shifts), View(-0.75), View(0.25, shifts=shifts)
    engine = OnePassEngine(model, squared_error)
    found = engine.clipped_sum([(inputs, targets)], Clipping(0.01), transforms, views).gradients
    passes = [(1.75, moved, inputs), (-0.75, model, inputs)]
    expected = clipped_over(passes, squared_error, targets, 0.01, transforms)
    torch.testing.assert_close(
        torch.cat([g.flatten() for g in found.values()]), expected, rtol=0, atol=1e-10
    )
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize("case", CASES)
def test_views_are_added_before_clipping(case, kind):
    assert_views_match(*CASES[case](), kind)


def test_views_of_a_batch_that_goes_one_example_at_a_time():
    def route(m, x):
        y, large = m.usual(x), x[:, 0] > 10
        return y.index_put((large,), m.rare(x[large])) if large.any() else y

    model = Custom(route, usual=nn.Linear(4, 3), rare=nn.Linear(4, 3))
    with pytest.warns(SlowPathWarning):
        assert_views_match(model, torch.randn(6, 4).index_fill(0, torch.tensor([0, 3]), 11), "kfac")


def make(model, optimizer, **options):
    plan = {"dataset_size": 60, "batch_size": 12, "epochs": 1, "clip": 0.5, "noise_multiplier": 0}
    return dpkfc.make_private(model, optimizer, cross_entropy, seed=0, **plan | options)


@pytest.mark.parametrize("engine", ["one_pass", "opacus", "plain"])
@pytest.mark.parametrize(("kappa", "gamma"), [(0.7, 0.5), (0.4, None), (1, 0.5)])
def test_disk(kappa, gamma, engine):
    model, (x, y) = small_cnn().double(), small_images(60)
    here, ahead, x = copy.deepcopy(model), copy.deepcopy(model), x.double()
    optimizer = dpkfc.DiSK(torch.optim.SGD(model.parameters(), 0.3), kappa, gamma)
    if engine == "plain":
        clip, training = (
            1e9,
            Training(
                PlainGradient(model, cross_entropy, Schedule(60, 12, 5), 0), optimizer, Limit(7)
            ),
        )
    else:
        clip, training = 0.5, make(model, optimizer, engine=engine)
    gamma = gamma or (1 - kappa) / kappa
    a, d, m = (1 - kappa) / (kappa * gamma), 0, None
    for batch in run(training, x, y):
        nn.utils.vector_to_parameters(flat(here) + gamma * d, ahead.parameters())
        passes = [(a, ahead, x[batch]), (1 - a, here, x[batch])]
        g = clipped_over(passes, cross_entropy, y[batch], clip) / 12
        m = g if m is None else (1 - kappa) * m + kappa * g
        d = -0.3 * m
        nn.utils.vector_to_parameters(flat(here) + d, here.parameters())
    torch.testing.assert_close(flat(model), flat(here))


@pytest.mark.parametrize("kappa", [None, 0.5])
def test_adambc_subtracts_the_variance_that_it_receives(kappa):
    model, (x, y) = small_cnn().double(), small_images(60)
    optimizer, expected = dpkfc.AdamBC(model.parameters(), 0.01, floor=0.2), flat(model)
    private = make(model, dpkfc.DiSK(optimizer, kappa) if kappa else optimizer, noise_multiplier=2)
    variance, m, v = (2 * 0.5 / 12) ** 2 / (3 if kappa else 1), 0, 0
    for step, batch in enumerate(private.batches(), 1):
        private.step(x[batch].double(), y[batch])
        g = torch.cat([p.grad.flatten() for p in model.parameters()])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        spread = (v / (1 - 0.999**step) - variance).clamp(min=0.2 * variance)
        expected = expected - 0.01 * m / (1 - 0.9**step) / spread.sqrt()
    torch.testing.assert_close(flat(model), expected)


def test_repeating_the_transform_is_training_on_whitened_inputs():
    x, y = (torch.randn(60, 4) * torch.arange(1, 5)).double(), torch.randint(3, (60,))
    model, other = (nn.Linear(4, 3, bias=False).double() for _ in range(2))
    for layer in (model, other):
        nn.init.zeros_(layer.weight)
    kfac = dpkfc.Kfac(dpkfc.PublicData(x), refresh_epochs=None, repeat=True)
    whitening = matrix_of(transforms_of(kfac, model, cross_entropy)[0].inputs)
    run(
        make(
            model,
            torch.optim.Adam(model.parameters(), 0.1),
            noise_multiplier=1,
            preconditioner=kfac,
        ),
        x,
        y,
    )
    run(
        make(other, torch.optim.Adam(other.parameters(), 0.1), noise_multiplier=1), x @ whitening, y
    )
    torch.testing.assert_close(model(x), other(x @ whitening))


def test_a_diagonal_can_be_repeated_too():
    model, (x, y) = small_cnn().double(), small_images(60)
    start, moves = flat(model), []
    for repeat in (False, True):
        private = private_for(
            copy.deepcopy(model), preconditioner=replace(pink("adadps"), repeat=repeat)
        )
        run(private, x.double(), y, 1)
        moves.append(flat(private.model) - start)
    gains = torch.cat([g.flatten() for g in private.state_dict()["estimate"].values()])
    torch.testing.assert_close(moves[1], moves[0] * gains)


@pytest.mark.parametrize(("share", "count"), [(0.25, 3), (1, 10), (0.01, 1)])
def test_the_model_ends_at_the_mean_of_its_last_weights(share, count):
    model, (x, y), path = small_cnn(), small_images(60), []
    plain = private_for(copy.deepcopy(model))
    while run(plain, x, y, 1):
        path.append(flat(plain.model))
    run(private_for(model, averaging=share), x, y)
    torch.testing.assert_close(flat(model), torch.stack(path[-count:]).mean(0))


@given(shift=st.integers(0, 3), flip=st.booleans())
def test_a_view_is_a_window_of_its_own_image(shift, flip):
    images = torch.randn(40, 2, 5, 6)
    padded, kinds = nn.functional.pad(images, [shift] * 4, mode="reflect"), set()
    for view, own in zip(dpkfc.Augment(shift=shift, flip=flip)(images), padded, strict=True):
        places = torch.cartesian_prod(*[torch.arange(2 * shift + 1)] * 2).tolist()
        windows = [own[:, top : top + 5, left : left + 6] for top, left in places]
        windows += [window.flip(2) for window in windows] * flip
        kinds.add([torch.equal(view, window) for window in windows].index(True))
    assert len(kinds) >= min(len(windows), 8)


def test_augmentation_clips_the_mean_over_views():
    seen = []

    class Watched(dpkfc.Augment):
        def __call__(self, images):
            seen.append(super().__call__(images))
            return seen[-1]

    model, (x, y) = small_cnn().double(), small_images(60)
    before, private = (
        copy.deepcopy(model),
        private_for(model, noise_multiplier=0, augment=Watched(3)),
    )
    (batch,) = run(private, x.double(), y, 1)
    total = clipped_over([(1 / 3, before, view) for view in seen], cross_entropy, y[batch], 0.5)
    assert not torch.equal(*seen[:2])
    torch.testing.assert_close(flat(model), flat(before) - total / 12)


def test_pretraining_learns_and_leaves_the_head_alone():
    model = small_cnn()
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    before = flat(head)
    losses = pretrain(model, head, (1, 8, 8), lambda pixels: 2 * pixels - 1, 40, seed=0)
    assert losses[-1] < losses[0] - 0.3
    assert torch.equal(flat(head), before)
