import copy
import json
import signal

import pytest
import torch

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.reading import read
from tests.commands import assert_same_run, config_of, result_of, run, train, weights_of
from tests.oracle import cross_entropy
from tests.tables import STAYS, stays, write_table

SEEDED = f"{STAYS} release=false privacy.accountant=rdp kfac.probes=64 dataset.test_share=0"


def assembled(tmp_path, options, rows=None):
    config = config_of(
        SEEDED, write_table(tmp_path / f"{len(rows or ())}.csv", rows or stays(30)), options
    )
    assembly = assemble(config, read(config), torch.device("cpu"))
    return (
        assembly.training,
        assembly.data.fetcher(assembly.data.train, torch.device("cpu")),
        assembly.data,
    )


def first_gradient(training, fetch):
    next(training.batches())
    training.backward_with(fetch)
    return torch.cat([p.grad.flatten() for p in training.model.parameters()])


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("limit", [2, 320])
def test_a_round_is_that_of_a_plain_loop(tmp_path, optimizer, limit):
    local = f"fedavg.epochs=3 fedavg.batch_size=null fedavg.lr=0.1 fedavg.optimizer={optimizer}"
    options = f"method=dp_fedavg model=mlp model.hidden=[5] epsilon=inf batch_size=30 {local}"
    clip = {"sgd": 0.2, "adam": 1.5}[optimizer]
    training, fetch, data = assembled(
        tmp_path, f"{options} clip={clip} physical_batch_size={limit}"
    )
    start, total, cut = copy.deepcopy(training.model).double(), 0, 0
    for user in data.train.owners.unique():
        model, (x, y) = copy.deepcopy(start), fetch((data.train.owners == user).nonzero()[:, 0])
        steps = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](
            model.parameters(), 0.1
        )
        for _ in range(3):
            steps.zero_grad()
            cross_entropy(model(x.double()), y).mean().backward()
            steps.step()
        update = torch.cat(
            [
                (a - b).detach().flatten()
                for a, b in zip(start.parameters(), model.parameters(), strict=True)
            ]
        )
        total, cut = total + update * min(1, clip / update.norm()), cut + (update.norm() > clip)
    assert 0 < cut < 30
    torch.testing.assert_close(
        first_gradient(training, fetch).double(), total / 30, rtol=1e-3, atol=1e-5
    )
    torch.testing.assert_close(
        training.model.state_dict(), start.float().state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("methods", [("dp_sgd", "dp_fedavg"), ("dp_kfac_pink", "dp_fedavg_kfac")])
def test_one_full_local_step_at_rate_one_is_user_level_dp_sgd(tmp_path, methods):
    options = (
        "lr=0.5 clip=0.3 batch_size=10 epochs=2 kfac.repeat=true fedavg.lr=1 fedavg.batch_size=null"
    )
    options += " kfac.refresh_epochs=1 dataset.weigh=users"
    table = write_table(tmp_path / "a.csv", stays(30))
    plain, local = (train(tmp_path / x, SEEDED, table, options, f"method={x}") for x in methods)
    torch.testing.assert_close(weights_of(local), weights_of(plain))
    assert result_of(local)["epsilon"] == result_of(plain)["epsilon"]


def test_the_clip_norm_finds_its_quantile_and_shares_the_noise(tmp_path):
    options = (
        "method=dp_fedavg model=mlp model.hidden=[2000] batch_size=100 epochs=50 "
        "noise_multiplier=3 clip=0.01"
    )
    training, fetch, _ = assembled(tmp_path, f"{options} fedavg.quantile=0.3", stays(100))
    gradient = training.gradient
    rows = gradient.rows()
    norms = training.unprotected_sum([fetch(rows)], gradient.roster.sizes(rows)).norms
    clips, spreads = [], []
    for _ in range(400):
        gradient._uncut = ((norms <= (clip := gradient.clip)).float() - 0.5).sum()[None]
        spreads.append(float(gradient._noised([torch.zeros(3000)])[0].std()) / clip)
        clips.append(gradient.clip)
        gradient._sum = gradient.plan.gradient_sum(gradient.streams.branch(str(len(clips))))
    assert float((norms <= torch.tensor(clips[200:])[:, None]).float().mean()) == pytest.approx(
        0.3, abs=0.03
    )
    assert sum(spreads) / 400 == pytest.approx((3**-2 - (2 * 5) ** -2) ** -0.5, rel=0.01)
    moves = (
        torch.tensor(clips).log().diff() / -0.2
        + 0.3
        - (norms <= torch.tensor(clips[:-1])[:, None]).float().mean(1)
    )
    assert float(moves.std()) * 100 == pytest.approx(5, rel=0.12)


@pytest.mark.parametrize(
    "options", ["batch_size=100 epochs=10", "sites.count=2 sites.rounds=20 sites.bits=8"]
)
def test_a_stopped_run_resumes_exactly_with_its_clip_norm(tmp_path, monkeypatch, options):
    table = write_table(tmp_path / "a.csv", stays(400))
    command = (
        SEEDED,
        table,
        "method=dp_fedavg_kfac optimizer=adam fedavg.quantile=0.5 noise_multiplier=2",
        options,
    )
    command = (*command, "sites.rate=0.25") if "sites" in options else command
    reference = train(tmp_path / "whole", *command)
    with monkeypatch.context() as patch:
        patch.setattr("dpkfc.experiment.runs.folder.RunFolder.add_round", stop_at(7))
        with pytest.raises(SystemExit):
            run(tmp_path / "cut", *command)
    assert_same_run(train(tmp_path / "cut", *command), reference)
    assert len({json.dumps(x) for x in (reference / "rounds.jsonl").read_text().splitlines()}) >= 20


def stop_at(step):
    return lambda folder, row: row["step"] == step and signal.raise_signal(signal.SIGTERM)


def test_too_few_users_for_a_quantile_are_refused(tmp_path):
    with pytest.raises(UsageError, match="more than 30 users a round"):
        assembled(tmp_path, "method=dp_fedavg fedavg.quantile=0.5 noise_multiplier=3 batch_size=30")
