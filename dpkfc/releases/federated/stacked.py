"""Local SGD of several users at once, for perceptrons so small that a pass is all overhead."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dpkfc.engine.batches import trainable_parameters
from dpkfc.engine.core import Engine
from dpkfc.releases.federated.options import LocalSteps
from dpkfc.training.objectives import Objective
from dpkfc.training.refresh import Preconditioning

_LAYERS = (nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU)
_MOST_WEIGHTS = 2**16


def can_stack(engine: Engine[Any], local: LocalSteps, preconditioning: Preconditioning) -> bool:
    """Whether `stacked_updates` computes this run's local steps. An own loss may read weights."""
    return (
        all(type(layer) in _LAYERS for layer in engine.model.modules())
        and sum(p.numel() for p in engine.model.parameters()) <= _MOST_WEIGHTS
        and isinstance(getattr(engine.loss_fn, "__self__", None), Objective)
        and local.optimizer == "sgd"
        and not (preconditioning.repeats or engine.autocast)
    )


def stacked_updates(
    engine: Engine[Any],
    local: LocalSteps,
    preconditioning: Preconditioning,
    users: Sequence[tuple[Any, Any]],
) -> Tensor:
    """Train a copy of the weights for each user's (inputs, targets), and stack the updates."""
    inputs, targets = (torch.cat(parts) for parts in zip(*users, strict=True))
    start = {name: p.detach() for name, p in trainable_parameters(engine.model).items()}
    updates = {name: p.new_zeros(len(users), *p.shape) for name, p in start.items()}
    run = torch.vmap(lambda weights, x: torch.func.functional_call(engine.model, weights, x))
    places, all_shares = _places([len(x) for x, _ in users], local)
    like = next(iter(start.values()))
    with engine.checked_for(inputs, targets):
        for rows, shares in zip(places.to(like.device), all_shares.to(like), strict=True):
            weights = {name: (p - updates[name]).requires_grad_() for name, p in start.items()}
            x, y = (x.index_select(0, rows.flatten()) for x in (inputs, targets))
            losses = engine.loss_fn(run(weights, x.unflatten(0, rows.shape)).flatten(0, 1), y)
            found = torch.autograd.grad((losses * shares.flatten()).sum(), [*weights.values()])
            directions = preconditioning.apply_to_each(dict(zip(weights, found, strict=True)))
            for name, direction in directions.items():
                updates[name].add_(direction, alpha=local.lr)
    return torch.cat([x.flatten(1) for x in updates.values()], 1)


def _places(counts: Sequence[int], local: LocalSteps) -> tuple[Tensor, Tensor]:
    """Each local batch's rows, and their shares of its loss, as [steps, users, batch size].

    A user with fewer rows repeats their own first one with a share of 0, so that a row that is not
    finite reaches nobody else.
    """
    size, orders = min(local.batch_size or max(counts), max(counts)), []
    for count in counts:
        gap = torch.full((-count % size,), -1)
        orders.append(
            torch.cat([x for _ in range(local.epochs) for x in (torch.randperm(count), gap)])
        )
    order = pad_sequence(orders, True, -1).view(len(counts), -1, size).transpose(0, 1)
    is_real, lengths = order >= 0, torch.tensor(counts)
    shares = is_real.double() / is_real.sum(2, keepdim=True).clamp(min=1)
    return order.clamp(min=0) + (lengths.cumsum(0) - lengths)[:, None], shares
