"""The paid calibration: its sensitivity, what it finds, and a default run's probabilities."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.evaluation.noisy import in_words
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.streams import Streams
from dpkfc.training.heads import last_layer
from dpkfc.training.recalibration import ROUNDS, recalibration
from tests.commands import result_of, train, weights_of
from tests.training.test_api import private_for


def calibrated(logits, labels, deviation, seen=lambda terms: None):
    noise = GaussianNoise(deviation, Streams.create(0))

    def ask(question):
        seen(terms := question.terms(logits, labels))
        noise.add_to([total := terms.sum(0)], question.number)
        return total, deviation

    return recalibration(ask, *logits.shape[1:])


@settings(max_examples=25, deadline=None)
@given(st.integers(1, 3), st.integers(2, 6), st.sampled_from([0.01, 1, 30, 1e30]))
def test_no_row_adds_more_than_one_to_a_release(tasks, classes, spread):
    logits, labels = spread * torch.randn(40, tasks, classes), torch.randint(classes, (40, tasks))
    logits[0], logits[1, 0, 0], labels[2] = torch.nan, torch.inf, -100
    seen = []
    scale, shift = calibrated(logits, labels, 3.0, lambda x: seen.append(x.flatten(1).norm(dim=1)))
    assert len(seen) == ROUNDS
    assert torch.stack(seen).max() <= 1 + 1e-12
    assert not torch.stack(seen)[:, [0, 2]].any()
    assert torch.cat([scale, shift.flatten()]).isfinite().all()


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (4, -8), (0.3, 2)])
@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.6, 0.3, 0.1]])
def test_it_undoes_a_scale_and_a_shift(shares, factor, offset):
    torch.manual_seed(0)
    shares = torch.tensor(shares)
    labels = shares.multinomial(20_000, True)
    true = torch.randn(20_000, len(shares)) + torch.eye(len(shares))[labels] + shares.log()
    given = factor * true + offset * torch.eye(len(shares))[-1]
    scale, shift = calibrated(given[:, None], labels[:, None], 20.0)
    assert ((scale * given + shift).softmax(1) - true.softmax(1)).abs().mean() < 0.01


def test_only_a_layer_that_gives_the_logits_is_changed():
    layer, x = nn.Linear(3, 2), torch.ones(2, 3)
    assert last_layer(nn.Sequential(nn.Linear(3, 3), layer), x) is layer
    for after in (nn.LogSoftmax(1), nn.ReLU(inplace=True)):
        assert last_layer(nn.Sequential(layer, after), x) is None
    assert last_layer(nn.Linear(3, 2, bias=False), x) is None


def rare(path, shape, rows=6000, **others):
    chance = np.random.default_rng(0)
    y = chance.random(rows) < 0.1
    x = (
        chance.normal(size=(rows, *shape))
        + 2 * y.reshape(-1, *[1] * len(shape)) / np.prod(shape) ** 0.5
    )
    np.savez(path, x=x.astype("float32"), y=y.astype(int), **others)
    return f"dataset=npz dataset.path={path} wandb.mode=disabled privacy.accountant=rdp", x, y


@pytest.mark.parametrize(
    "options",
    [
        "model.hidden=[16] epochs=3",
        "model=logreg dataset.user=who",
        "model.hidden=[16] sites.count=3 sites.rounds=15 dataset.classes=[0,1]",
    ],
)
def test_a_release_expects_as_many_rare_events_as_there_are(tmp_path, options):
    others = {"who": np.arange(6000) // 2} if "who" in options else {}
    command, x, y = rare(tmp_path / "rows.npz", (8,), **others)
    folder = train(tmp_path, command, options)
    assert dpkfc.load(folder).predict_proba(x)[:, 1].sum() == pytest.approx(y.sum(), rel=0.1)
    shared = in_words(result_of(folder)["noisy_scores"])["accuracy"]
    assert float(shared.partition("a constant has about ")[2]) == pytest.approx(0.9, abs=0.04)
    assert "calibrate its probabilities" in (folder / "privacy.md").read_text()
    assert result_of(folder)["epsilon"] <= 3
    before = weights_of(folder)
    (folder / "result.json").unlink()  # so that it resumes from its last checkpoint
    after = weights_of(train(tmp_path, command, options))
    assert all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("outputs", [1, 2])
def test_your_own_loop_is_calibrated_once_by_the_process_that_ends_it(tmp_path, outputs):
    _, x, y = rare(tmp_path / "rows.npz", (8,))
    x, y = torch.tensor(x).float(), torch.tensor(y).long()

    def chances(logits):
        return logits.sigmoid()[:, 0] if outputs == 1 else logits.softmax(1)[:, 1]

    def made(**options):
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))
        loss = lambda logits, y: nn.BCELoss(reduction="none")(chances(logits), y.float())  # noqa: E731
        sizes = {"dataset_size": 6000, "batch_size": 600, "epochs": 3, "accountant": "rdp"}
        return private_for(model, loss, epsilon=3.0, clip=0.1, **sizes | options)

    def fetch(rows):
        return x[rows], y[rows]

    private, copy = made(calibrate=True), made(calibrate=True)
    with pytest.raises(dpkfc.UsageError, match="after the last step"):
        private.calibrate(fetch)
    for _ in private.batches():
        private.step_with(fetch)
    copy.load_state_dict(private.state_dict())
    private.calibrate(fetch)
    assert chances(private.model(x)).sum().item() == pytest.approx(y.sum().item(), rel=0.1)
    assert private.epsilon() <= 3
    assert private.noise_multiplier > made().noise_multiplier
    for spent in (private, copy):
        with pytest.raises(dpkfc.UsageError, match="works once"):
            spent.calibrate(fetch)
    with pytest.raises(dpkfc.UsageError, match="must be paid for"):
        made().calibrate(fetch)
    with pytest.raises(dpkfc.UsageError, match="straight from"):
        private_for(nn.Sequential(nn.Linear(8, 2), nn.LogSoftmax(1)), calibrate=True)
