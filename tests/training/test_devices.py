"""The meta device has no values, so it exposes a stray CPU tensor or a wait for the device."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dpkfc
from dpkfc.engine.batches import take, to_device
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import devices
from dpkfc.experiment.assembly.assemble import build_model
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.benchmark.cost import LAUNCH_SECONDS, estimates
from dpkfc.experiment.benchmark.meters import Operations
from tests.commands import config_of, data_of
from tests.engine.test_layers import CASES
from tests.layers import random_targets
from tests.oracle import PRECONDITIONERS, cross_entropy, squared_error

# Their own forward makes a CPU tensor.
PORTABLE = [case for case in CASES if not case.startswith("shared_positions")]


class OneDevice(TorchDispatchMode):
    """Meta kernels accept some mixtures that CUDA's refuse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        assert len({x.device for x in tensors}) <= 1, func
        return func(*args, **(kwargs or {}))


def private_for(model, loss_fn, size, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return dpkfc.make_private(
        model,
        optimizer,
        loss_fn,
        dataset_size=size,
        batch_size=size,
        epochs=9,
        clip=1,
        noise_multiplier=1,
        **options,
    )


def move_to_meta(private):
    """Also draws the next batch."""
    for p in private.model.parameters():
        p.grad = None
        torch.utils.swap_tensors(p, nn.Parameter(p.detach().to("meta"), p.requires_grad))
    private.model.to("meta")
    private.load_state_dict(private.state_dict())
    next(private.batches())


@pytest.mark.parametrize(
    ("name", "has_kfac", "most"),
    [
        ("mlp", False, 61),
        ("mlp", True, 79),
        ("cnn", False, 74),
        ("cnn", True, 92),
        ("tiny_vit", False, 299),
        ("tiny_vit", True, 326),
    ],
)
def test_a_step_launches_few_kernels_and_never_waits(name, has_kfac, most):
    config = config_of(f"dataset=random_images dataset.size=8 model={name}")
    model = build_model(config, data_of(config), torch.device("cpu"), channels_last=False)
    kfac = dpkfc.Kfac(dpkfc.PinkNoise((1, 28, 28)), probes=8, refresh_epochs=None)
    private = private_for(model, cross_entropy, 8, preconditioner=kfac if has_kfac else None)
    x, y = torch.randn(8, 1, 28, 28), torch.zeros(8).long()
    next(private.batches())
    private.step(x, y)
    move_to_meta(private)
    x, y = x.to(meta := torch.device("meta")), y.to(meta)
    with Operations(meta) as step:
        private.step(x, y)
    assert step.waits == 0
    assert step.launches <= most


def test_the_cost_of_a_product_and_of_a_copy():
    a, b = (torch.empty(size, dtype=torch.bfloat16, device="meta") for size in ((4096, 4096),) * 2)
    with Operations(a.device) as counted:
        a.copy_(a @ b)
    product, copy = counted.work
    assert (product.flops, product.traffic) == (2 * 4096**3, 3 * 2 * 4096**2)
    assert (copy.flops, copy.traffic) == (0, 2 * 2 * 4096**2)
    found = estimates(counted.work)["H100"]
    assert found.seconds == pytest.approx(2 * 4096**3 / 989e12 + 4 * 4096**2 / 3.35e12)
    assert found.host == 2 * LAUNCH_SECONDS


def test_the_meter_counts_launches_and_waits():
    x = torch.ones(4)
    with Operations(x.device) as counted:
        (x.view(2, 2).T + 1).sum().item()
        x[x > 0]
    assert (counted.launches, counted.waits) == (5, 2)


@pytest.mark.parametrize("case", PORTABLE)
def test_a_step_neither_mixes_devices_nor_reads_a_value(case, kind):
    model, inputs = CASES[case]()
    targets, meta = random_targets(model, inputs), torch.device("meta")
    preconditioner = PRECONDITIONERS[kind](dpkfc.PublicData(inputs, targets))
    once = preconditioner and replace(preconditioner, refresh_epochs=None)
    private = private_for(
        model, squared_error, len(inputs), physical_batch_size=3, preconditioner=once
    )
    batch = next(private.batches())
    private.step(take(inputs, batch), targets[batch])  # the self-check and the refresh need values

    move_to_meta(private)
    with OneDevice():
        private.step(to_device(inputs, meta), targets)
    assert all(p.grad.is_meta for p in model.parameters() if p.requires_grad)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use a GPU here")
@pytest.mark.parametrize(
    "given",
    [
        {"SLURM_JOB_GPUS": "0"},
        {"SLURM_GPUS_ON_NODE": "2"},
        {"PBS_JOBID": "7", "CUDA_VISIBLE_DEVICES": "1"},
    ],
)
def test_a_job_whose_gpu_torch_cannot_use_stops_and_says_why(monkeypatch, given):
    for variable in given.items():
        monkeypatch.setenv(*variable)
    with pytest.raises(
        UsageError, match=r"was given a GPU, but torch .*(without|cannot start) CUDA"
    ):
        choose_device(config_of())
    assert choose_device(config_of("device=cpu")).type == "cpu"


@pytest.mark.parametrize(
    ("reason", "cuda", "is_advised"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040). Please", "13.2", True),
        ("CUDA error: no kernel image is available for execution on the device\nSee", "13.0", True),
        ("CUDA error: no kernel image is available for execution on the device", "12.6", False),
        ("Found no NVIDIA driver on your system. Please check", "13.2", False),
    ],
)
def test_an_older_driver_or_card_is_told_which_torch_to_install(
    monkeypatch, reason, cuda, is_advised
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    message = devices._cannot("start CUDA", RuntimeError(reason))
    assert ("--torch-backend=cu126" in message) == is_advised
    assert reason[:30] in message
