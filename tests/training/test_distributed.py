"""Two real processes on gloo."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dpkfc
from tests.commands import (
    PLUGINS,
    QUICK,
    ROOT,
    assert_same_run,
    finish,
    folders,
    result_of,
    start,
    train,
    weights_of,
)
from tests.layers import small_cnn, small_images
from tests.oracle import cross_entropy

pytestmark = pytest.mark.slow


def training(rank, size, batch_size, model=small_cnn, loss_fn=cross_entropy, **options):
    torch.manual_seed(0)
    x, y = small_images(size)
    torch.manual_seed(rank)  # the ranks start from different weights
    net = model().double()
    private = dpkfc.make_private(
        net,
        torch.optim.SGD(net.parameters(), 1),
        loss_fn,
        dataset_size=size,
        batch_size=batch_size,
        clip=0.5,
        **options,
    )
    before, batches = torch.nn.utils.parameters_to_vector(net.parameters()).detach(), []
    for batch in private.batches():
        private.step_with(lambda rows: (x[rows].double(), y[rows]))
        batches.append(batch.tolist())
    moved = torch.nn.utils.parameters_to_vector(net.parameters()).detach() - before
    return {
        "moved": moved,
        "batches": batches,
        "estimate": private.state_dict().get("estimate"),
        "epsilon": private.epsilon(),
    }


def scenarios(rank):
    kfac = dpkfc.Kfac(dpkfc.PinkNoise((1, 8, 8)), probes=32)
    wide = {
        "model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 500)),
        "loss_fn": lambda y, _: 0 * y.sum(1),
    }
    return {
        "noiseless": training(
            rank, 40, 10, epochs=2, noise_multiplier=0, seed=0, preconditioner=kfac
        ),
        "filter": training(
            rank, 9, 9, epochs=4, noise_multiplier=0, mechanism=dpkfc.Individual(0.4)
        ),
        "tree": training(
            rank, 40, 10, epochs=2, noise_multiplier=1, seed=0, mechanism=dpkfc.Tree()
        ),
        "private factor": training(
            rank,
            40,
            10,
            epochs=2,
            noise_multiplier=0.3,
            seed=0,
            preconditioner=dpkfc.PrivateKfac(kfac.source, probes=32),
        ),
        "fitted probes": training(
            rank,
            40,
            10,
            epochs=1,
            noise_multiplier=0.3,
            seed=0,
            preconditioner=dpkfc.FittedKfac(kfac.source, probes=32),
        ),
        "noisy": training(rank, 40, 10, epochs=2, noise_multiplier=1, seed=0),
        "sparse": training(rank, 20, 1, epochs=1, noise_multiplier=1, seed=0),
        "secure": training(rank, 40, 10, epochs=1, noise_multiplier=3, preconditioner=kfac, **wide),
    }


def rank_main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    results = scenarios(rank)
    with pytest.raises(dpkfc.UsageError, match="different privacy settings"):
        training(rank, 40 + rank, 10, epochs=1, noise_multiplier=1)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_are_one_run(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    alone = scenarios(0)
    for name, expected in alone.items():
        one, other = first[name], second[name]
        assert torch.equal(one["moved"], other["moved"])
        assert one["epsilon"] == other["epsilon"] == expected["epsilon"]
        for a, b in zip(one["estimate"] or (), other["estimate"] or (), strict=True):
            torch.testing.assert_close(a["inputs"], b["inputs"], rtol=0, atol=0)
        shards = list(zip(one["batches"], other["batches"], strict=True))
        assert not any(set(a) & set(b) for a, b in shards)
        if name != "secure":
            assert [sorted(a + b) for a, b in shards] == expected["batches"]
            torch.testing.assert_close(one["moved"], expected["moved"])
    sizes = {
        (len(a), len(b))
        for a, b in zip(first["sparse"]["batches"], second["sparse"]["batches"], strict=True)
    }
    assert sizes >= {(0, 0), (1, 0)}
    assert float(first["secure"]["moved"].std()) == pytest.approx(4**0.5 * 3 * 0.5 / 10, rel=0.025)


def torchrun(output_root, *parts, **options):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
        ROOT / "launch.py",
    ]
    return start(output_root, *parts, command=command, **options)


def test_torchrun_has_one_writer_and_matches_one_process(tmp_path):
    output = finish(torchrun(tmp_path / "two", QUICK))
    assert output.count("training: ") == output.count("folder  ") == 1
    (two,), one = folders(tmp_path / "two"), train(tmp_path / "one", QUICK)
    torch.testing.assert_close(weights_of(two), weights_of(one))
    assert result_of(two)["test_accuracy"] == result_of(one)["test_accuracy"]


def test_two_ranks_stop_together_and_resume_exactly(tmp_path):
    command = (["-cd", PLUGINS], QUICK, "model=scripted")
    finish(torchrun(tmp_path / "parts", *command, env={"SIGNAL_AT": "4"}), code=1)
    assert "resuming at step 4" in finish(torchrun(tmp_path / "parts", *command))
    finish(torchrun(tmp_path / "whole", *command))
    assert_same_run(folders(tmp_path / "parts")[0], folders(tmp_path / "whole")[0])
