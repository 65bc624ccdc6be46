"""DP-FedAvg (McMahan et al., arXiv 1710.06963): a user's update takes their gradient's place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from more_itertools import peekable
from torch import Tensor
from torch.utils._pytree import tree_map

from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    Batch,
    count_examples,
    device_of,
    even_slices,
    example_losses,
    take,
    to_device,
    trainable_parameters,
)
from dpkfc.engine.clipping import ClippedSum, Clipping, clip_and_sum
from dpkfc.engine.terms import Dense
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.privacy.mechanisms import POISSON
from dpkfc.releases.federated.options import LocalSteps
from dpkfc.releases.federated.stacked import can_stack, stacked_updates
from dpkfc.training.gradient import Batches
from dpkfc.training.private import PrivateGradient
from dpkfc.training.unaccounted import permitted

_HELD_VALUES = 2**20  # of the updates that are clipped at once
_STACKED_ROWS = 2048  # with their padding
_COUNT_NOISE, _CLIP_RATE = 1 / 20, 0.2  # Andrew et al., arXiv 1905.03871


class FedAvgGradient(PrivateGradient):
    """Leaves the noisy mean of the users' clipped updates in `.grad`, as a direction of ascent.

    Each user starts from the run's weights with a new optimizer, so local steps cost no privacy.
    A preconditioner acts on each local gradient.
    """

    def __init__(self, *parts: Any, local: LocalSteps, limit: int) -> None:
        super().__init__(*parts)
        self.local, self._limit, self.clip = local, limit, self.plan.clipping.norm
        self._uncut = torch.zeros(1)
        if self.plan.mechanism.group > 1:
            raise UsageError("dp_fedavg clips each user's update. Set privacy.sampling=users.")
        if local.quantile and self.plan.mechanism != POISSON:
            raise UsageError("fedavg.quantile needs privacy=gaussian. Leave one of them out.")
        # Of the squared sensitivity, the count of uncut updates takes (z / 2s)^2.
        noise, spread = self.plan.noise_multiplier, _COUNT_NOISE * self.schedule.batch_size
        self._count_share = (noise / (2 * spread)) ** 2 or 0.01
        if local.quantile and self._count_share >= 1:
            raise UsageError(
                f"fedavg.quantile needs more than {math.ceil(noise / 2 / _COUNT_NOISE)} users a "
                "round at this noise, or its count would take the whole budget. Draw more users, "
                "or leave it out."
            )

    def notes(self) -> dict[str, float]:
        return {"clip": self.clip} if self.local.quantile else {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"clip": self.clip}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.clip = state["clip"]

    @numerics.plain_autograd()
    def clipped_sum(
        self,
        batches: Batches,
        views: Sequence[View],
        clipping: Clipping,
        sizes: Tensor | None = None,
    ) -> ClippedSum:
        clipping = replace(clipping, norm=self.clip) if self.local.quantile else clipping
        parameters, device = trainable_parameters(self.model), device_of(self.model)
        start = [p.detach().clone() for p in parameters.values()]
        widths, totals = [x.numel() for x in start], dict[str, Tensor]()
        held = numerics.precise(start[0]).new_empty(
            max(1, _HELD_VALUES // sum(widths)), sum(widths)
        )
        users, norms = peekable(_by_user(batches, sizes, device)), [torch.zeros(0, device=device)]
        try:
            while users:
                count = 0
                if group := self._next_stack(users, len(held)):
                    parts = self.engine, self.local, self.preconditioning, group
                    held[: (count := len(group))] = stacked_updates(*parts)
                for update, rows in zip(() if group else held, users, strict=False):
                    pieces = zip(update.zero_().split(widths), start, strict=True)
                    self._train(parameters, start, [x.view(p.shape) for x, p in pieces], *rows)
                    count += 1
                zeros = torch.zeros(count, device=device)
                norms.append(clip_and_sum({"": Dense(held[:count])}, clipping, zeros, totals))
        finally:
            _move(parameters, start, None)
        self._uncut = ((torch.cat(norms) <= self.clip).float() - 0.5).sum()[None]
        sums = totals.get("", held[0].zero_()).split(widths)
        named = {
            n: x.view(p.shape).clone() for (n, p), x in zip(parameters.items(), sums, strict=True)
        }
        return ClippedSum(named, torch.cat(norms))

    def _next_stack(self, users: Any, most: int) -> list[tuple[Batch, Batch]]:
        """Take the next users, if they can be trained side by side."""
        group: list[tuple[Batch, Batch]] = []
        longest, is_able = 0, can_stack(self.engine, self.local, self.preconditioning)
        while is_able and users and len(group) < most:
            longest = max(longest, count_examples(users.peek()[0]))
            if longest * (len(group) + 1) > _STACKED_ROWS:
                break
            group.append(next(users))
        return group

    def _train(
        self,
        parameters: dict[str, Any],
        start: list[Tensor],
        update: list[Tensor],
        inputs: Batch,
        targets: Batch,
    ) -> None:
        """Add up one user's local steps in `update`."""
        local, count, moved = self.local, count_examples(inputs), None
        size = local.batch_size or count
        adam = (
            torch.optim.Adam(update, local.lr, maximize=True) if local.optimizer == "adam" else None
        )
        with self.engine.checked_for(inputs, targets):
            for rows in (x for _ in range(local.epochs) for x in torch.randperm(count).split(size)):
                if moved is not None and self.preconditioning.repeats:
                    moved = [
                        *self.preconditioning.apply(
                            dict(zip(parameters, moved, strict=True))
                        ).values()
                    ]
                _move(parameters, start, moved)
                direction = self._direction(parameters, take(inputs, rows), take(targets, rows))
                if adam is None:
                    torch._foreach_add_(update, direction, alpha=local.lr)
                else:
                    for part, gradient in zip(update, direction, strict=True):
                        part.grad = gradient.to(part)
                    with permitted():
                        adam.step()
                moved = update

    def _direction(self, parameters: dict[str, Any], inputs: Batch, targets: Batch) -> list[Tensor]:
        """The preconditioned gradient of a local batch's mean loss."""
        count, total, engine = count_examples(inputs), list[Tensor](), self.engine
        for rows in even_slices(count, self._limit):
            batch = (
                (inputs, targets)
                if count <= self._limit
                else (take(inputs, rows), take(targets, rows))
            )
            with numerics.autocast(device_of(self.model), engine.autocast):
                loss = example_losses(self.model, engine.loss_fn, *batch).sum() / count
            found = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
            total = [*map(torch.add, total, found)] if total else [*found]
        return [*self.preconditioning.apply(dict(zip(parameters, total, strict=True))).values()]

    def _noised(self, sums: list[Tensor]) -> list[Tensor]:
        """With a quantile, updates and count make one vector that the plan's clip norm bounds."""
        if not self.local.quantile:
            return super()._noised(sums)
        bound, share = self.plan.clipping.norm, self._count_share
        scales = [bound / self.clip * math.sqrt(1 - share)] * len(sums) + [2 * bound * share**0.5]
        torch._foreach_mul_(both := [*sums, self._uncut.to(sums[0])], scales)
        torch._foreach_div_(super()._noised(both), scales)
        uncut = 0.5 + float(both[-1]) / self.schedule.batch_size
        self.clip *= math.exp(-_CLIP_RATE * (uncut - self.local.quantile))
        return sums


@torch.no_grad()
def _move(parameters: dict[str, Any], start: list[Tensor], update: list[Tensor] | None) -> None:
    torch._foreach_copy_(weights := [*parameters.values()], start)
    if update is not None:
        torch._foreach_sub_(weights, update)


def _by_user(
    batches: Batches, sizes: Tensor | None, device: torch.device
) -> Iterator[tuple[Batch, Batch]]:
    """Cut physical batches into each user's rows."""
    lengths, pieces, missing = itertools.repeat(1) if sizes is None else iter(sizes.tolist()), [], 0
    for batch in batches:
        inputs, targets = (to_device(part, device) for part in batch)
        start, count = 0, count_examples(inputs)
        while start < count:
            missing = missing or next(lengths)
            rows = slice(start, start := min(count, start + missing))
            pieces.append((take(inputs, rows), take(targets, rows)))
            if not (missing := missing - (rows.stop - rows.start)):
                yield tree_map(lambda *x: torch.cat(x), *pieces) if pieces[1:] else pieces[0]
                pieces = []
