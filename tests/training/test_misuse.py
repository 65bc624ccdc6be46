"""Loops that depart from `private.step`, and the secrecy of dropout."""

import gc
import warnings

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import dpkfc
from dpkfc.privacy.dropout import keyed
from dpkfc.privacy.streams import Streams
from tests.oracle import cross_entropy

X, Y = torch.linspace(-1, 1, 160).view(40, 4), torch.arange(40) % 2
CPU = torch.device("cpu")


def private_run(model, parameters=None, **options):
    optimizer = torch.optim.SGD(parameters or model.parameters(), 0.1)
    settings = {"dataset_size": 40, "batch_size": 20, "epochs": 2, "noise_multiplier": 2.0}
    return dpkfc.make_private(
        model, optimizer, cross_entropy, clip=0.1, **settings | {"seed": 0} | options
    )


def test_a_seed_is_warned_of():
    with pytest.warns(UserWarning, match="regenerate the noise"):
        private_run(nn.Linear(4, 2), seed=42)


def take(private, steps):
    for _, batch in zip(range(steps), private.batches(), strict=False):
        private.step(X[batch], Y[batch])


def backward(private):
    cross_entropy(private.model(X), Y).mean().backward()


LEFTOVERS = {
    "added to the private gradient": lambda p: (backward(p), p.optimizer.step()),
    "after zero_grad": lambda p: (p.optimizer.zero_grad(), backward(p), p.optimizer.step()),
    "in a closure": lambda p: p.optimizer.step(lambda: backward(p)),
    "by another optimizer": lambda p: (backward(p), torch.optim.Adam(p.model.parameters()).step()),
}


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_a_step_on_raw_gradients_ends_the_guarantee(leftover, before):
    take(private := private_run(nn.Linear(4, 2)), before)
    with pytest.warns(UserWarning, match="public_step"):
        LEFTOVERS[leftover](private)
    take(private, 1)
    (resumed := private_run(nn.Linear(4, 2))).load_state_dict(private.state_dict())
    assert private.epsilon() == resumed.epsilon() == float("inf")
    with pytest.raises(dpkfc.UsageError, match="no guarantee"):
        private.history()


def test_harmless_steps_keep_it():
    take(private := private_run(nn.Linear(4, 2)), 2)
    spent, other = private.epsilon(), nn.Linear(4, 2)
    with warnings.catch_warnings(action="error"):
        private.optimizer.step()  # the noised gradient again
        other(X).sum().backward()
        torch.optim.SGD(other.parameters(), 0.1).step()
        with private.public_step():
            LEFTOVERS["after zero_grad"](private)
        take(private_run(private.model, after=private.history(), seed=None), 2)
    assert private.epsilon() == spent < float("inf")


def test_the_watch_ends_with_the_run():
    gc.collect()
    before = len(_global_optimizer_pre_hooks)
    private_run(nn.Linear(4, 2))
    gc.collect()
    assert len(_global_optimizer_pre_hooks) == before


@pytest.mark.parametrize("engine", ["one_pass", "opacus"])
def test_parameters_outside_the_optimizer_count_as_frozen(engine):
    def head_after_training(freeze):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        model[0].requires_grad_(not freeze)
        options = {"engine": engine, "preconditioner": dpkfc.Kfac(dpkfc.WhiteNoise((4,)))}
        take(private_run(model, [*model[2].parameters()], **options), 4)
        assert (model[0].weight.requires_grad, model[0].weight.grad) == (not freeze, None)
        return model[2].weight

    with pytest.warns(UserWarning, match="lacks 2 trainable parameters, such as '0.weight'"):
        assert torch.equal(head_after_training(False), head_after_training(True))


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(4096), lambda: torch.dropout(torch.ones(4096), 0.5, True)]
)
@pytest.mark.parametrize("mkl", [False, True])
def test_a_release_keys_dropout_with_more_than_its_seed(monkeypatch, draw, mkl):
    def drawn(key):
        with keyed(Streams(key, secure=True), "model", 0, CPU):
            return draw()

    monkeypatch.setattr(Streams, "seed", lambda *arguments: 7)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: mkl)
    state = torch.get_rng_state()
    assert torch.equal(drawn(b"a"), drawn(b"a"))
    assert float((drawn(b"a") > 0.5).eq(drawn(b"b") > 0.5).float().mean()) == pytest.approx(
        0.5, abs=0.04
    )
    assert torch.equal(torch.get_rng_state(), state)
