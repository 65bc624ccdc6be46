"""The trainers that are compared. All take the same model, optimizer and Poisson batches."""

import contextlib
import importlib
import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.engine import numerics
from dpkfc.engine.batches import Batch, Fetch, LossFn, device_of, even_slices, fetched, forward
from dpkfc.extras import require
from dpkfc.training.refresh import FromProbes
from dpkfc.training.steps import Training

PEERS = ("opacus_ghost", "opacus_hooks", "fastdp")


@dataclass
class Trainer:
    """Holds the calls that are timed: a step and, with a preconditioner, one refresh."""

    step: Callable[[], None]
    refresh: Callable[[], object] | None = None
    refreshes_a_step: float = 0.0


def our_trainer(training: Training, fetch: Fetch) -> Trainer:
    """Wrap one of our own methods."""
    batches = training.batches()

    def step() -> None:
        next(batches)
        training.step_with(fetch)

    if not isinstance(own := getattr(training.gradient, "preconditioning", None), FromProbes):
        return Trainer(step)
    arguments = training.model, own.engine.loss_fn, 0, own.batch_limit
    return Trainer(step, partial(own.preconditioner.estimate, *arguments), 1 / own.period)


@dataclass
class _Loss:
    """In the form that Opacus's ghost clipping asks for; it sets `reduction` to "none" itself."""

    loss_fn: LossFn
    reduction: str = "mean"

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        losses = self.loss_fn(outputs, targets)
        return losses if self.reduction == "none" else losses.mean()


def opacus_trainer(
    plain: Training,
    fetch: Fetch,
    loss_fn: LossFn,
    autocast: torch.dtype | None,
    clip: float,
    ghost: bool,
) -> Trainer:
    """Train `plain`'s model, with its optimizer and on its batches, through Opacus."""
    require("opacus", "opacus")
    from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    model, loss = plain.model, _Loss(loss_fn)
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        plain.optimizer,
        noise_multiplier=1.0,
        max_grad_norm=clip,
        expected_batch_size=plain.schedule.batch_size,
    )
    if ghost:
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=clip, strict=False)
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped = GradSampleModule(model, strict=False)
    sampler, numbers = plain.schedule.sampler(plain.gradient.streams), itertools.count()

    def step() -> None:
        indices = sampler.draw(next(numbers))
        for rows in even_slices(len(indices), plain.physical_batch_size):
            inputs, targets = fetch(indices[rows])
            assert isinstance(targets, Tensor)
            optimizer.zero_grad(set_to_none=True)
            with warnings.catch_warnings(action="ignore"):
                with numerics.autocast(device_of(model), autocast):
                    value = loss(forward(wrapped, _with_positions(inputs)), targets)
                value.backward()
            optimizer.signal_skip_step(do_skip=rows.stop < len(indices))
            optimizer.step()

    return Trainer(step)


def fastdp_trainer(
    plain: Training, fetch: Fetch, loss_fn: LossFn, autocast: torch.dtype | None, clip: float
) -> Trainer:
    """Train `plain`'s model through fastDP (Bu et al., arXiv 2210.00038), in its fastest mode.

    It leaves out the parameters of layers that it does not know, which favours it.
    """
    # It still calls torch.jit.script, which torch has dropped.
    with numerics.replaced(torch.jit, "script", lambda function: function):
        fastdp = importlib.import_module("fastDP")
    model, schedule = plain.model, plain.schedule
    layers = [(n, x) for n, x in model.named_modules() if isinstance(x, nn.Embedding | nn.Conv2d)]
    first = [n for n, x in layers if isinstance(x, nn.Embedding)] or [n for n, _ in layers[:1]]
    # It saves the other layers' plain gradients if it is told where the backward pass ends.
    origins = [f"{name}.weight" for name in first if model.get_submodule(name).weight.requires_grad]
    with (
        contextlib.redirect_stdout(None),
        numerics.replaced(fastdp.transformers_support, "forward_swapper", lambda module: None),
    ):
        engine = fastdp.PrivacyEngine(
            model,
            batch_size=schedule.batch_size,
            sample_size=schedule.dataset_size,
            epochs=1,
            noise_multiplier=1.0,
            max_grad_norm=clip,
            clipping_mode="MixOpt",
            clipping_fn="Abadi",
            origin_params=origins or None,
        )
    for name, parameter in model.named_parameters():  # it matches names by any part of them
        parameter.requires_grad_(name in origins if origins else parameter.requires_grad)
    engine.attach(plain.optimizer)
    sampler, numbers = schedule.sampler(plain.gradient.streams), itertools.count()

    def step() -> None:
        rows = sampler.draw(next(numbers))
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            for inputs, targets in fetched(fetch, rows, plain.physical_batch_size):
                with numerics.autocast(device_of(model), autocast):
                    loss = loss_fn(forward(model, _with_positions(inputs)), targets).mean()
                torch.autograd.backward(loss)
            plain.optimizer.step()
        plain.optimizer.zero_grad()

    return Trainer(step)


def _with_positions(inputs: Batch) -> Batch:
    """The peers need position ids for each example."""
    if not isinstance(inputs, Mapping):
        return inputs
    ids = inputs["input_ids"]
    positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    return {**inputs, "position_ids": positions}
