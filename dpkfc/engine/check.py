"""Compare an engine's gradients with plain autograd's, one example at a time."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from more_itertools import divide
from torch import nn

from dpkfc.engine.batches import (
    Batch,
    LossFn,
    device_of,
    example_losses,
    is_sharded,
    local_part,
    trainable_parameters,
)
from dpkfc.engine.independence import describe, tolerance
from dpkfc.engine.numerics import alike
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.slow import gradients_of
from dpkfc.engine.terms import Term
from dpkfc.errors import UnsupportedModelError


class WrongGradientsError(UnsupportedModelError):
    """Some parameters' per-example gradients differ from autograd's."""

    names: Collection[str] = ()


@contextlib.contextmanager
def awakened(model: nn.Module) -> Iterator[None]:
    """Give trainable parameters that are near zero random values inside this block.

    Zeros, such as those that LoRA starts with, would hide the gradients of the layers before them.
    """
    own = (local_part(p) for p in model.parameters() if p.requires_grad)
    dormant = [(p, p.detach().clone()) for p in own if p.norm() < 1e-3]
    with torch.no_grad(), alike(device_of(model)):
        for parameter, _ in dormant:
            parameter.normal_(std=0.05)
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, values in dormant:
                parameter.copy_(values)


def check_gradients(
    model: nn.Module,
    loss_fn: LossFn,
    inputs: Batch,
    targets: Batch,
    compute: Callable[[], dict[str, Term]],
    skip: Collection[str] = (),
) -> None:
    """Raise unless the per-example gradients from `compute` match autograd's.

    Both passes start from one seed, so that they draw the same dropout masks.
    """
    device, allowed = device_of(model), tolerance(model)
    parameters = {n: p for n, p in trainable_parameters(model).items() if n not in skip}
    with alike(device):
        terms = compute()
    with alike(device):
        losses = example_losses(model, loss_fn, inputs, targets)
    norms = {name: term.squared_norms().sqrt() for name, term in terms.items()}
    wrong: dict[str, float] = {}
    # A sharded model's whole gradient would not fit one device.
    parts = Ranks.current().size if is_sharded(model) else 1
    shares = [[*names] for names in divide(parts, [*parameters])]
    for index, selector in enumerate(torch.eye(len(losses), device=device)):
        sizes, errors = {}, {}
        for names in shares:
            expected = gradients_of(
                losses[index], {n: parameters[n] for n in names}, retain_graph=True
            )
            for name in names:
                errors[name] = sizes[name] = (gradient := expected.pop(name)).square().sum().sqrt()
                if name in terms:
                    found = terms[name].weighted_sum(selector, torch.nan_to_num)
                    # A Gram norm carries a margin, so only one that is too small is a fault.
                    understated = sizes[name] - norms[name][index]
                    errors[name] = torch.maximum((found - gradient).norm(), understated)
        floor = 0.01 * sum(size.square() for size in sizes.values()) ** 0.5 + 1e-12
        for name in reversed(errors):
            if not errors[name] <= allowed * (sizes[name] + floor):
                wrong.setdefault(name, float(errors[name] / (sizes[name] + floor)))
    if wrong:
        name = next(iter(wrong))
        fault = WrongGradientsError(
            f"the per-example gradient of '{name}' in {describe(model, name.rpartition('.')[0])} "
            f"differs from autograd's by {wrong[name]:.1%}. Correct its rule, and keep the batch "
            "axis first in the result, or freeze the parameter."
        )
        fault.names = wrong.keys()
        raise fault
