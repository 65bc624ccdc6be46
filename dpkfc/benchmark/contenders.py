"""The trainers that are compared. All take the same model, optimizer and Poisson batches."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.config.schema import Config, Method
from dpkfc.data import Data
from dpkfc.engine import numerics
from dpkfc.engine.batches import Batch, device_of, even_slices, forward
from dpkfc.parts.assemble import autocast_of, batch_size_of, build_optimizer, build_training
from dpkfc.parts.methods import build_preconditioner
from dpkfc.privacy.schedule import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.training.losses import cross_entropy
from dpkfc.training.refresh import refresh_batch_size


@dataclass
class Contender:
    step: Callable[[], None]
    refresh: Callable[[], object] | None = None
    refreshes_a_step: float = 0.0


def _ours(method: Method, release: bool, config: Config, data: Data, model: nn.Module) -> Contender:
    # A learning rate near zero keeps the weights, and so the work, the same for every contender.
    changes = {"epsilon": None, "noise_multiplier": 1.0, "epochs": 1e6, "lr": 1e-9, "fast": False}
    run = config.model_copy(update=changes | {"method": method, "release": release})
    device = device_of(model)
    training, fetch = build_training(run, data, model, device), data.fetcher(data.train, device)
    batches = training.batches()

    def step() -> None:
        next(batches)
        training.step_with(fetch)

    preconditioner, schedule = build_preconditioner(run, data), training.schedule
    if preconditioner is None:
        return Contender(step)
    limit = refresh_batch_size(schedule, config.physical_batch_size)
    refresh = partial(preconditioner.estimate, model, cross_entropy, 0, limit)
    return Contender(
        step, refresh, 1 / schedule.steps_in(preconditioner.refresh_epochs or config.epochs)
    )


class _Loss:
    """In the form that Opacus's ghost clipping asks for; it sets `reduction` to "none" itself."""

    reduction = "mean"

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        losses = cross_entropy(outputs, targets)
        return losses if self.reduction == "none" else losses.mean()


def _opacus(ghost: bool, config: Config, data: Data, model: nn.Module) -> Contender:
    from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    device, loss = device_of(model), _Loss()
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        build_optimizer(config.model_copy(update={"lr": 1e-9}), model),
        noise_multiplier=1.0,
        max_grad_norm=config.clip,
        expected_batch_size=batch_size_of(config, len(data.train)),
    )
    if ghost:
        wrapped = GradSampleModuleFastGradientClipping(
            model, max_grad_norm=config.clip, strict=False
        )
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped = GradSampleModule(model, strict=False)
    sampler = Schedule(len(data.train), batch_size_of(config, len(data.train)), 1).sampler(
        Streams.create(config.seed)
    )
    fetch, numbers = data.fetcher(data.train, device), itertools.count()

    def step() -> None:
        indices = sampler.draw(next(numbers))
        for rows in even_slices(len(indices), config.physical_batch_size):
            inputs, targets = fetch(indices[rows])
            assert isinstance(targets, Tensor)
            optimizer.zero_grad(set_to_none=True)
            with warnings.catch_warnings(action="ignore"):
                with numerics.autocast(device, autocast_of(config)):
                    value = loss(forward(wrapped, _with_positions(inputs)), targets)
                value.backward()
            optimizer.signal_skip_step(do_skip=rows.stop < len(indices))
            optimizer.step()

    return Contender(step)


def _with_positions(inputs: Batch) -> Batch:
    """Opacus needs position ids for each example."""
    if not isinstance(inputs, Mapping):
        return inputs
    ids = inputs["input_ids"]
    return {
        **inputs,
        "position_ids": torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1),
    }


def _method(name: str, preconditioner: str | None = None, probes: str | None = None) -> Method:
    return Method(
        name=name, private=name != "nonprivate", preconditioner=preconditioner, probes=probes
    )


CONTENDERS: dict[str, Callable[[Config, Data, nn.Module], Contender]] = {
    "nonprivate": partial(_ours, _method("nonprivate"), False),
    "dp_sgd": partial(_ours, _method("dp_sgd"), False),
    "dp_kfac_pink": partial(_ours, _method("dp_kfac_pink", "kfac", "pink"), False),
    "dp_kfac_pink_release": partial(_ours, _method("dp_kfac_pink", "kfac", "pink"), True),
    "dp_kfac_noise": partial(_ours, _method("dp_kfac_noise", "kfac", "white"), False),
    "dp_kfac_public": partial(_ours, _method("dp_kfac_public", "kfac", "public"), False),
    "adadps": partial(_ours, _method("adadps", "diagonal", "public"), False),
    "opacus_ghost": partial(_opacus, True),
    "opacus_hooks": partial(_opacus, False),
}
