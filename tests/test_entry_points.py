"""The contract that all five entry points keep: one plan, one rule for auto, and one ledger."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import TrainingArguments

import dpkfc
from dpkfc.experiment.assembly import discovery
from dpkfc.integrations.opacus import PrivacyEngine
from dpkfc.integrations.sklearn import PrivateClassifier
from dpkfc.integrations.transformers import PrivateTrainer
from dpkfc.privacy.accounting import Releases, calibrate
from dpkfc.privacy.counting import count_release
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.privacy.ledger.store import Ledger
from dpkfc.training import planning
from dpkfc.training.private import PrivateGradient
from dpkfc.training.spending import Spending
from tests.commands import folders, result_of, train
from tests.user_programs import FRAME, WithLoss, X, Y

ROWS, BATCH, EPOCHS, STEPS, EPSILON = 200, 20, 2, 20, 2.0
KEYS = {"batch_size": BATCH, "epochs": EPOCHS, "lr_schedule": "constant", "wandb.mode": "disabled"}
KEYS |= {"method": "dp_kfac_pink", "privacy.accountant": "rdp", "kfac.probes": 32}
ROLES = {"ledger": "people", "ranges": {name: [0, 1] for name in FRAME}}


class Outcome(NamedTuple):
    epsilon: float
    clip: float
    lr: float


def outcome_of(folder):
    return Outcome(*map(result_of(folder).get, Outcome._fields))


def launcher(home, budget=None, as_table=False):
    keys = KEYS | {"epsilon": EPSILON, "dataset.ledger": "people", "dataset.test_share": 0}
    keys |= {"dataset.classes": "[0,1]", "dataset.budget": budget or "null"}
    if as_table:
        FRAME.assign(y=Y).to_csv(path := home / "rows.csv", index=False)
        keys |= {"dataset": "csv", "dataset.label": "y"}
        keys |= {f"dataset.ranges.{name}": "[0,1]" for name in FRAME}
    else:
        np.savez(path := home / "rows.npz", x=X, y=Y)
        keys |= {"dataset": "npz", "model": "logreg", "calibrate": "false"}  # which no loop has
    arguments = [f"{key}={value}" for key, value in (keys | {"dataset.path": path}).items()]
    return outcome_of(train(home / "out", arguments))


def estimator(home, budget=None):
    roles = ROLES | ({"budget": budget} if budget else {})
    options = KEYS | {"output_root": str(home / "out")}
    fitted = PrivateClassifier(EPSILON, classes=[0, 1], roles=roles, options=options).fit(FRAME, Y)
    return outcome_of(folders(home / "out")[0])._replace(epsilon=fitted.epsilon_)


def parts():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    return model, optimizer, dpkfc.Kfac(dpkfc.PinkNoise((4,)), probes=32)


def made_private(model, optimizer, ledger="people", **options):
    return dpkfc.make_private(
        model,
        optimizer,
        nn.CrossEntropyLoss(reduction="none"),
        dataset_size=ROWS,
        batch_size=BATCH,
        epochs=EPOCHS,
        epsilon=EPSILON,
        accountant="rdp",
        ledger=ledger,
        **options,
    )


def own_loop(home, budget=None):
    model, optimizer, preconditioner = parts()
    private = made_private(
        model, optimizer, clip="auto", lr="auto", preconditioner=preconditioner, budget=budget
    )
    if (path := home / "state.pt").exists():
        private.load_state_dict(torch.load(path))
    for batch in private.batches():
        private.step(X[batch], Y[batch])
        torch.save(private.state_dict(), path)
    return Outcome(private.epsilon(), private.plan.clipping.norm, optimizer.param_groups[0]["lr"])


def opacus(home, budget=None):
    model, optimizer, preconditioner = parts()
    engine = PrivacyEngine(accountant="rdp", ledger="people", budget=budget)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        preconditioner=preconditioner,
        data_loader=DataLoader(TensorDataset(X, Y), BATCH),
        epochs=EPOCHS,
        target_epsilon=EPSILON,
        target_delta=1e-5,
        max_grad_norm="auto",
        lr="auto",
    )
    if (path := home / "state.pt").exists():
        engine.load_checkpoint(path=path, module=model)
    while len(engine.accountant) < STEPS:
        x, y = next(iter(loader))
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        engine.save_checkpoint(path=path, module=model)
    lr = optimizer.param_groups[0]["lr"]
    return Outcome(engine.get_epsilon(1e-5), optimizer.max_grad_norm, lr)


def trainer(home, budget=None):
    model, optimizer, preconditioner = parts()
    arguments = TrainingArguments(
        home,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        save_steps=1,
        lr_scheduler_type="constant",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    made = PrivateTrainer(
        WithLoss(model),
        arguments,
        train_dataset=[{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)],
        optimizers=(optimizer, None),
        preconditioner=preconditioner,
        epsilon=EPSILON,
        clip="auto",
        lr="auto",
        accountant="rdp",
        ledger="people",
        budget=budget,
    )
    made.train(any(home.glob("checkpoint-*")) or None)
    return Outcome(made.epsilon(), made.plan.clipping.norm, made.args.learning_rate)


each = pytest.mark.parametrize("enter", [launcher, estimator, own_loop, opacus, trainer])


COUNTING = launcher, estimator, trainer


@pytest.fixture(autouse=True)
def _count_too_high(monkeypatch):
    """A second draw gives another count, as real noise would."""

    def drawn(exact, release, streams):
        return (exact[0] + 20 + len(entries()),)

    for module in (discovery, planning):
        monkeypatch.setattr(module, "noisy_counts", drawn)


def entries():
    return [entry for account in Ledger(ledger_root()).accounts() for entry in account.entries]


@pytest.fixture
def noised(monkeypatch):
    """Lists the noise of each step that is taken."""
    steps, original = [], PrivateGradient._noised

    def listed(self, sums):
        steps.append(self.plan.noise_multiplier)
        return original(self, sums)

    monkeypatch.setattr(PrivateGradient, "_noised", listed)
    return steps


@each
@pytest.mark.parametrize("stop", [None, 3])
def test_one_plan_is_run_and_charged_once(enter, stop, noised, tmp_path, monkeypatch):
    def rows(self, step=None, original=Spending.rows):
        if len(noised) == stop:
            raise ConnectionAbortedError
        return original(self, step)

    if stop:
        with monkeypatch.context() as patch:
            patch.setattr(Spending, "rows", rows)
            with pytest.raises(ConnectionAbortedError):
                enter(tmp_path)
    outcome, (entry,) = enter(tmp_path), entries()
    # A script states its size to the other two.
    count = (count_release(EPSILON),) if enter in COUNTING else ()
    rows = round(BATCH / entry.releases[0].rate)
    assert rows == ROWS + 20 * bool(count)
    steps = EPOCHS * rows // BATCH
    noise = calibrate(EPSILON, BATCH / rows, steps, 1e-5, "rdp", count)
    assert noised == [noise] * steps
    assert (entry.releases, entry.delta) == ((Releases(noise, BATCH / rows, steps), *count), 1e-5)
    assert EPSILON - 0.01 < outcome.epsilon == entry.epsilon <= EPSILON


@each
def test_a_run_past_the_budget_takes_no_step(enter, noised, tmp_path, capsys):
    with pytest.raises((dpkfc.UsageError, SystemExit)) as caught:
        enter(tmp_path, budget=1)
    assert "past its budget of 1" in f"{caught.value}{capsys.readouterr().err}"
    assert not noised + entries()


@pytest.mark.parametrize("enter", [estimator, own_loop, opacus, trainer])
def test_auto_chooses_as_the_launcher_does(enter, tmp_path, monkeypatch):
    """The rule knows more of a table than of arrays, and only the estimator has one."""
    (tmp_path / "launched").mkdir()
    outcome = enter(tmp_path)
    monkeypatch.setenv("DPKFC_LEDGERS", str(tmp_path / "another"))
    monkeypatch.setitem(KEYS, "release", enter in COUNTING)
    assert outcome == launcher(tmp_path / "launched", as_table=enter is estimator)


def test_steps_after_a_saved_state_stay_spent(noised, tmp_path):
    def private():
        model, optimizer, _ = parts()
        return made_private(model, optimizer, clip=1.0)

    def step(run):
        batch = next(run.batches())
        run.step(X[batch], Y[batch])

    step(first := private())
    state = first.state_dict()
    step(first)
    with pytest.warns(UserWarning, match="1 steps were lost"):
        (second := private()).load_state_dict(state)
    step(second)
    with pytest.raises(dpkfc.UsageError, match="another process has taken step 3"):
        step(first)
    assert (second.steps_taken, len(noised), len(entries())) == (3, 3, 1)


def test_a_run_that_resumes_under_another_account_is_charged_to_it():
    first, second = (made_private(*parts()[:2], name, clip=1.0) for name in ("one", "other"))
    batch = next(first.batches())
    first.step(X[batch], Y[batch])
    second.load_state_dict(first.state_dict())
    accounts = Ledger(ledger_root()).accounts()
    assert {x.name: len(x.entries) for x in accounts} == {"one": 1, "other": 1}
