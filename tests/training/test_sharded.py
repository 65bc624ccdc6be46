"""FSDP2, and Opacus's interface inside DistributedDataParallel, on two CPU ranks."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import dpkfc
from dpkfc.integrations.opacus import PrivacyEngine
from tests.oracle import cross_entropy, loop, transforms_of
from tests.processes import spawn


def problem():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), nn.Tanh())
    model = nn.Sequential(nn.Linear(4, 5), block, copy.deepcopy(block), nn.Linear(5, 3))
    return model, torch.randn(7, 4), torch.arange(7) % 3


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for part in (*(x for x in model if isinstance(x, nn.Sequential)), model):
        fully_shard(part, mesh=mesh)
    return model


def one_step(model, x, y, **options):
    """Returns the sum that it has left in `.grad`."""
    stated = {"dataset_size": len(x), "batch_size": len(x), "epochs": 2, "noise_multiplier": 0.0}
    optimizer = torch.optim.SGD(sharded(model).parameters(), 0.0)
    private = dpkfc.make_private(model, optimizer, cross_entropy, **stated | options)
    for rows in private.batches():
        private.step(x[rows], y[rows])
    assert all(p.grad.to_local().shape == p.to_local().shape for p in model.parameters())
    return {name: len(x) * p.grad.full_tensor() for name, p in model.named_parameters()}


def fsdp_matches_the_loop():
    for count, limit, has_kfac in ((7, 3, False), (1, 3, False), (7, 320, True)):  # uneven ranks
        model, x, y = problem()
        kfac = dpkfc.Kfac(dpkfc.PublicData(x, y), refresh_epochs=None) if has_kfac else None
        sums, _, clip = loop(
            model,
            cross_entropy,
            x[:count],
            y[:count],
            0.3,
            transforms_of(kfac, model, cross_entropy),
        )
        found = one_step(
            model, x[:count], y[:count], clip=clip, physical_batch_size=limit, preconditioner=kfac
        )
        torch.testing.assert_close(
            found, {k: x.float() for k, x in sums.items()}, atol=1e-4, rtol=1e-3
        )


def each_shard_gets_noise_of_its_own():
    model = nn.Sequential(nn.Linear(2000, 2, bias=False))
    (noise,) = one_step(
        model, torch.zeros(2, 2000), torch.arange(2), clip=2.0, noise_multiplier=1.5
    ).values()
    assert noise.std(1).tolist() == pytest.approx([3, 3], rel=0.1)
    assert torch.corrcoef(noise)[0, 1].abs() < 0.12


def the_slow_path_is_refused_under_fsdp():
    model = nn.Sequential(nn.Unflatten(1, (4,)), nn.GRUCell(4, 3))
    with pytest.raises(dpkfc.UnsupportedModelError, match="needs the slow path"):
        one_step(model, *problem()[1:], clip=1.0)


def opacus_matches_the_loop_inside_ddp():
    model, x, y = problem()
    sums, _, clip = loop(model, cross_entropy, x, y)
    wrapped, optimizer, loader = PrivacyEngine().make_private(
        module=nn.parallel.DistributedDataParallel(model),
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=data.DataLoader(data.TensorDataset(x, y), 7),
        noise_multiplier=1e-6,
        max_grad_norm=clip,
    )
    for inputs, targets in loader:
        assert len(inputs) == 4 - dist.get_rank()
        cross_entropy(wrapped(inputs), targets).mean().backward()
        optimizer.step()
    torch.testing.assert_close(
        [7 * p.grad for p in model.parameters()],
        [x.float() for x in sums.values()],
        atol=1e-4,
        rtol=0,
    )


def as_rank(rank, home, checks):
    dist.init_process_group("gloo", f"file://{home}/store", datetime.timedelta(seconds=90), 2, rank)
    for check in checks:
        check()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    "checks",
    [
        [
            fsdp_matches_the_loop,
            each_shard_gets_noise_of_its_own,
            the_slow_path_is_refused_under_fsdp,
        ],
        [opacus_matches_the_loop_inside_ddp],
    ],
    ids=["fsdp", "ddp"],
)
def test_two_ranks(tmp_path, checks):
    ranks = [spawn(as_rank, rank, tmp_path, checks) for rank in (0, 1)]
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]
