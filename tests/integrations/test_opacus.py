"""Opacus's interface, against Opacus itself and against the loop over examples."""

import copy
import io
import itertools
import math
import warnings

import opacus
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import data

import dpkfc
from dpkfc.integrations import opacus as ours
from dpkfc.integrations.opacus import BatchMemoryManager, ModuleValidator, PrivacyEngine
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Ledger
from tests.layers import Custom, small_cnn, small_images
from tests.oracle import cross_entropy, loop, transforms_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal order"
)


def private(model=None, rows=None, batch_size=8, engine=None, lr=0.1, loader=(), **options):
    """Returns the engine, and what its make_private does."""
    model, engine = model or small_cnn(), engine or PrivacyEngine(accountant="rdp")
    dataset = data.TensorDataset(*rows or small_images(32))
    make = engine.make_private_with_epsilon if "epochs" in options else engine.make_private
    return engine, *make(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr, momentum=0.5),
        data_loader=data.DataLoader(dataset, batch_size, **dict(loader)),
        **{"max_grad_norm": 1.0}
        | ({} if "epochs" in options else {"noise_multiplier": 1.0})
        | options,
    )


def epoch(model, optimizer, loader, criterion=functional.cross_entropy):
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()


def gradient(model, criterion, rows, batch_size=None, **options):
    """Of one step without noise on these rows, from a loader whose batches have `batch_size`."""
    filler = [x[torch.arange(batch_size or len(x)) % len(x)] for x in rows]
    _, wrapped, optimizer, _ = private(
        model, filler, len(filler[0]), lr=0, noise_multiplier=0, **options
    )
    epoch(wrapped, optimizer, [rows], criterion)
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("options", "reduction"),
    [
        ({}, "mean"),
        ({"loss_reduction": "sum"}, "sum"),
        ({"clipping": "per_layer", "max_grad_norm": [0.1, 0.2, 0.3] * 2}, "mean"),
    ],
)
def test_weights_agree_with_opacus_after_50_steps(options, reduction):
    model, (x, y) = small_cnn(), small_images(32)
    batches = [(x[rows], y[rows]) for rows in (torch.rand(50, 32) < 0.25)]
    criterion, weights = nn.CrossEntropyLoss(reduction=reduction), []
    for engine in (opacus.PrivacyEngine(), PrivacyEngine()):
        _, wrapped, optimizer, _ = private(
            copy.deepcopy(model), engine=engine, lr=0.02, noise_multiplier=0, **options
        )
        epoch(wrapped, optimizer, batches, criterion)
        weights.append(wrapped.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert not torch.allclose(weights[1]["_module.0.weight"], model[0].weight, atol=1e-2)


@pytest.mark.parametrize("accountant", ["rdp", "prv"])
def test_epsilons_agree_with_opacus_under_its_schedulers(accountant):
    epsilons = []
    for engine in (
        opacus.PrivacyEngine(accountant=accountant),
        PrivacyEngine(accountant=accountant),
    ):
        _, model, optimizer, loader = private(
            None, small_images(100), 24, engine, noise_multiplier=3.0
        )
        rate = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(2):
            schedulers = (
                ours.ExponentialNoise(optimizer, gamma=0.7),
                ours.ExponentialGradClip(optimizer, gamma=0.5),
                rate,
            )
            epoch(model, optimizer, loader)
            for scheduler in schedulers:
                scheduler.step()
        assert (optimizer.max_grad_norm, optimizer.param_groups[0]["lr"]) == (0.25, 0.025)
        epsilons.append(engine.get_epsilon(1e-5))
    assert engine.accountant.history == [(3.0, 0.2, 5), (pytest.approx(2.1), 0.2, 5)]
    assert epsilons[1] == pytest.approx(epsilons[0], rel=2e-3)


@pytest.mark.parametrize("attempt", range(12))  # the last batch is empty in a third of them
def test_the_noise_follows_its_schedule_and_a_skipped_empty_batch_gets_it_too(attempt):
    rows = torch.zeros(40, 4000), torch.zeros(40)
    engine, model, optimizer, loader = private(
        nn.Linear(4000, 1, bias=False), rows, 1, noise_multiplier=2.0
    )
    optimizer.max_grad_norm, skipped = 3.0, 0
    for x, _ in loader:
        if not len(x):
            skipped += 1
            continue
        model(x).mean().backward()
        optimizer.step()
        assert model.weight.grad.std() == pytest.approx(6, rel=0.1)
    assert skipped
    assert len(engine.accountant) == 40


TOKENS = torch.tensor([[0, 1, 2], [1, -100, -100], [2, 2, -100], [-100] * 3, [0, 0, 1]])
WEIGHTS = torch.tensor([1.0, 5.0, 0.5])
LOSSES = {  # as a script has it, and one example's own
    "mean": (lambda z, y: functional.cross_entropy(z[:, :, 0], y[:, 0].abs() % 3), None),
    "summed": (lambda z, y: z.square().sum() / 8, lambda z, y: z.square().sum()),
    "by hand": (lambda z, y: z.square().sum() / len(z), None),
    "two terms": (lambda z, y: 0.3 * functional.mse_loss(z, z.detach() + 1) - z.abs().mean(), None),
    "smoothed": (lambda z, y: functional.cross_entropy(z, y.abs() % 3, label_smoothing=0.1), None),
    "ignored": (lambda z, y: functional.cross_entropy(z.mT.reshape(-1, 3), y.view(-1)), None),
    "weighted": (
        lambda z, y: functional.cross_entropy(z, y, WEIGHTS),
        lambda z, y: (
            functional.cross_entropy(z, y, WEIGHTS.to(z), reduction="sum")
            / (y >= 0).sum().clamp(min=1)
        ),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_example_gets_its_own_loss_whatever_the_others_are(name):
    criterion, own = LOSSES[name]
    model, x = nn.Sequential(nn.Linear(4, 9), nn.Unflatten(1, (3, 3))), torch.randn(5, 4)
    sums, _, clip = loop(model, lambda z, y: (own or criterion)(z, y)[None], x, TOKENS)
    found = gradient(model, criterion, (x, TOKENS), 8, max_grad_norm=clip)
    torch.testing.assert_close(found, {name: total.float() / 8 for name, total in sums.items()})


@pytest.mark.parametrize(
    ("criterion", "reason"),
    [
        (lambda z, y: functional.cross_entropy(z @ z.T, torch.arange(len(z))), "compares examples"),
        (lambda z, y: (z - z.mean(0)).square().mean(), "compares examples"),
        (lambda z, y: (z / z.max()).mean(), "statistic of the whole batch"),
        (lambda z, y: z.square().mean().sqrt(), "not a sum or a mean"),
        (lambda z, y: z[1:, 0].mean(), "some of the rows"),
        (lambda z, y: z.sum() / (y + torch.rand(len(y))).sum(), "changes with the batch"),
        (lambda z, y: z.mean() + nn.Parameter(torch.ones(2)).sum(), "weight_decay"),
    ],
)
def test_a_loss_that_ties_examples_together_is_refused(criterion, reason):
    _, model, optimizer, loader = private(batch_size=32)
    with pytest.raises(dpkfc.UsageError, match=reason):
        epoch(model, optimizer, itertools.chain(loader, loader), criterion)


def test_two_passes_of_one_batch_are_clipped_as_one_gradient():
    model, (x, y) = small_cnn(), small_images(6)
    both = Custom(lambda m, x: m.net(x) - 2 * m.net(x.flip(3)), net=model)
    sums, _, clip = loop(both, cross_entropy, x, y)
    _, wrapped, optimizer, loader = private(
        model, (x, y), 6, noise_multiplier=1e-6, max_grad_norm=clip
    )
    epoch(lambda x: wrapped(x) - 2 * wrapped(x.flip(3)), optimizer, loader)
    torch.testing.assert_close(
        [6 * p.grad for p in model.parameters()],
        [x.float() for x in sums.values()],
        atol=1e-4,
        rtol=0,
    )


def test_one_argument_turns_on_dp_kfac():
    model, (x, y) = small_cnn(), small_images(6)
    kfac = dpkfc.Kfac(dpkfc.PublicData(x, y), side="both", rank=64)
    sums, _, clip = loop(
        model, cross_entropy, x, y, None, transforms_of(kfac, model, cross_entropy)
    )
    found = gradient(
        model, functional.cross_entropy, (x, y), max_grad_norm=clip, preconditioner=kfac
    )
    torch.testing.assert_close(
        found, {name: total.float() / 6 for name, total in sums.items()}, atol=1e-4, rtol=1e-3
    )


@pytest.mark.filterwarnings("ignore::dpkfc.errors.SlowPathWarning")
def test_a_recurrent_model_with_keywords_and_a_constant_argument():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 3)

        def forward(self, x, last=-1):
            states, final = self.lstm(x)
            return {"logits": self.head(states[:, last]), "final": final}

    model, x, y = Recurrent(), torch.randn(6, 5, 3), torch.arange(6) % 3
    sums, _, clip = loop(Custom(lambda m, x: m.net(x, 2)["logits"], net=model), cross_entropy, x, y)
    _, wrapped, optimizer, loader = private(
        model, (x, y), 6, noise_multiplier=0, max_grad_norm=clip
    )
    epoch(lambda x: wrapped(last=2, x=x)["logits"], optimizer, loader)
    torch.testing.assert_close(
        [6 * p.grad for p in model.parameters()], [x.float() for x in sums.values()]
    )


@pytest.mark.filterwarnings("ignore:with a noise_generator")
def test_ghost_mode_workers_and_small_parts_change_nothing():
    model, rows, weights = small_cnn(), small_images(32), []
    for mode, limit, workers in (("hooks", 32, 0), ("ghost", 3, 2)):
        seeded = {"noise_generator": torch.Generator().manual_seed(0), "grad_sample_mode": mode}
        engine, net, optimizer, *criterion, loader = private(
            copy.deepcopy(model), rows, loader={"num_workers": workers}, **seeded
        )
        assert len(criterion) == (mode == "ghost")
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer
        ) as parts:
            epoch(net, optimizer, parts, *criterion)
        assert len(engine.accountant) == 4
        weights.append(net.state_dict())
    torch.testing.assert_close(*weights)


def test_empty_batches_are_steps_and_losses_behave_as_tensors():
    engine, model, optimizer, loader = private(None, small_images(40), 1)
    sizes = set()
    for x, y in loader:
        (loss := functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        sizes.add(len(x))
        assert float(f"{loss:.3f}") == pytest.approx(loss.item(), abs=1e-3, nan_ok=True)
    torch.save([loss, copy.deepcopy(model)], io.BytesIO())
    assert 0 in sizes
    assert len(engine.accountant) == 40
    assert all(p.isfinite().all() for p in model.parameters())


def twice(model, optimizer, loader):
    x, y = next(iter(loader))
    for _ in range(2):
        functional.cross_entropy(model(x), y).backward()


def accumulating(model, optimizer, loader):
    for x, y in loader:
        functional.cross_entropy(model(x), y).backward()


def skipping(model, optimizer, loader):
    epoch(model, optimizer, (batch for number, batch in enumerate(loader) if number))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (twice, "has had its backward"),
        (accumulating, "use BatchMemoryManager"),
        (skipping, "skipped for what it holds"),
        (
            lambda model, optimizer, _: epoch(model, optimizer, [small_images(8)]),
            "fresh batch from the loader",
        ),
        (
            lambda model, optimizer, loader: epoch(model.eval(), optimizer, loader),
            r"in train\(\) mode",
        ),
    ],
)
def test_a_loop_that_cannot_be_accounted_is_refused(script, reason):
    engine, *parts = private(None, small_images(64), 32)
    with pytest.raises(dpkfc.UsageError, match=reason):
        script(*parts)
    assert engine.get_epsilon(1e-5) == 0


def test_peeking_and_scoring_on_the_loader_cost_nothing():
    engine, model, optimizer, loader = private(None, small_images(64), 32)
    peeked, _ = next(iter(loader))
    with torch.no_grad():
        assert [len(model(x)) for x, _ in loader][0] == len(peeked)  # noqa: RUF015
    epoch(model, optimizer, loader)
    assert len(engine.accountant) == 2


def test_a_raw_step_makes_epsilon_infinite():
    engine, model, optimizer, _ = private()
    with pytest.warns(UserWarning, match="neither clipped nor noised"):
        epoch(model._module, optimizer.original_optimizer, [small_images(4)])
    assert engine.get_epsilon(1e-5) == math.inf


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"loader": {"sampler": data.WeightedRandomSampler([1.0] * 32, 32)}},
            "WeightedRandomSampler",
        ),
        ({"loader": {"sampler": data.SubsetRandomSampler(range(9))}}, "Subset"),
        ({"loader": {"sampler": data.RandomSampler(range(32), num_samples=64)}}, "each row once"),
        ({"clipping": "adaptive"}, "does not account"),
        ({"batch_first": False}, "Transpose"),
        ({"max_grad_norm": [1.0], "clipping": "per_layer"}, "1 norms for 6"),
        ({"model": nn.Sequential(nn.BatchNorm2d(1))}, "mixes examples"),
    ],
)
def test_settings_that_cannot_be_accounted_are_refused(options, reason):
    with pytest.raises(dpkfc.UsageError, match=reason):
        private(**options)


def test_shuffled_batches_are_charged_an_epoch_at_a_time():
    with pytest.warns(UserWarning, match="no credit for sampling"):
        engine, *parts = private(
            poisson_sampling=False, loader={"shuffle": True}, noise_multiplier=5.0
        )
    for _ in range(3):
        epoch(*parts)
    assert engine.accountant.history == [(5.0, 1.0, 3)]


@pytest.mark.slow
def test_a_budget_survives_a_checkpoint_is_charged_once_and_then_ends(tmp_path):
    def start():
        engine = PrivacyEngine(accountant="rdp", ledger="visits", budget=2.5)
        return private(engine=engine, target_epsilon=2.0, target_delta=1e-5, epochs=2)

    engine, model, optimizer, loader = start()
    epoch(model, optimizer, loader)
    engine.save_checkpoint(
        path=tmp_path / "c", module=model, optimizer=optimizer, checkpoint_dict={"epoch": 1}
    )
    engine, model, optimizer, loader = start()
    assert (
        engine.load_checkpoint(path=tmp_path / "c", module=model, optimizer=optimizer)["epoch"] == 1
    )
    epoch(model, optimizer, loader)
    engine.load_checkpoint(path=tmp_path / "c", module=model)  # the best weights, say
    (account,) = Ledger(ledger_root()).accounts()
    assert (engine.get_epsilon(1e-5), len(account.entries)) == (pytest.approx(2, abs=1e-3), 1)
    with pytest.raises(dpkfc.UsageError, match="budget is spent"):
        epoch(model, optimizer, loader)
    with pytest.raises(dpkfc.UsageError, match="budget"):
        epoch(*start()[1:])

    def run_from_the_checkpoint():
        engine, model, optimizer, loader = start()
        engine.load_checkpoint(path=tmp_path / "c", module=model, optimizer=optimizer)
        epoch(model, optimizer, loader)

    run_from_the_checkpoint()  # its epoch is a third one, which just fits
    (account,) = Ledger(ledger_root()).accounts()
    assert [x.releases[0].count for x in account.entries] == [2 * len(loader), len(loader)]
    with pytest.raises(dpkfc.UsageError, match="past its budget"):
        run_from_the_checkpoint()


@pytest.mark.parametrize(
    ("saved", "whole"),
    [
        ([(8.0, 0.1, 3)], [(8.0, 0.1, 8)]),
        ([(8.0, 0.1, 9)], [(8.0, 0.1, 9)]),
        ([(8.0, 0.1, 2), (0.5, 0.1, 4)], [(8.0, 0.1, 8), (0.5, 0.1, 4)]),
    ],
)
def test_a_loaded_history_loses_no_step_of_either_run(saved, whole):
    accountant = PrivacyEngine().accountant
    accountant.history = [(8.0, 0.1, 8)]
    accountant.load_state_dict({"history": saved})
    assert accountant.history == whole


def test_a_checkpoint_from_opacus_loads(tmp_path):
    theirs, model, optimizer, loader = private(engine=opacus.PrivacyEngine(accountant="rdp"))
    epoch(model, optimizer, loader)
    theirs.save_checkpoint(path=tmp_path / "c", module=model, optimizer=optimizer)
    engine, model, optimizer, _ = private()
    engine.load_checkpoint(path=tmp_path / "c", module=model, optimizer=optimizer)
    assert engine.accountant.history == theirs.accountant.history


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm1d(16), (16,)),
        (nn.BatchNorm1d(2), (2,)),
        (nn.BatchNorm2d(32), (32, 1, 1)),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (3, 5)),
    ],
)
def test_a_fixed_model_keeps_its_input_and_its_examples_apart(norm, shape):
    model, x = nn.Sequential(norm, nn.Flatten()), torch.randn(50, *shape)
    assert not ModuleValidator.is_valid(model)
    fixed = ModuleValidator.fix_and_validate(model)
    assert torch.corrcoef(torch.stack([fixed(x).flatten(), x.flatten()]))[0, 1] > 0.7
    with warnings.catch_warnings(action="error"):
        assert dpkfc.clipped_sum(
            fixed, cross_entropy, x, torch.arange(50) % 2, clip=1.0
        ).norms.all()
