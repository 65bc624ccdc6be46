"""The private step: precondition, clip, sum, add noise, divide."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dpkfc.engine.batches import Batch, device_of
from dpkfc.engine.clipping import ClippedSum
from dpkfc.engine.core import Engine
from dpkfc.engine.uses import Transform
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.training.steps import Training


class PrivateTraining(Training):
    """Made by `make_private`."""

    def __init__(
        self,
        engine: Engine[Any],
        optimizer: torch.optim.Optimizer,
        plan: PrivacyPlan,
        preconditioner: Preconditioner | None,
        seed: int | None,
        physical_batch_size: int,
    ) -> None:
        super().__init__(engine.model, optimizer, plan.schedule, seed, physical_batch_size)
        if any(other != plan for other in self._ranks.gather(plan)):
            raise UsageError(
                "the ranks were given different privacy settings. Pass the same arguments on each; "
                "dataset_size and batch_size count all ranks together."
            )
        self._engine, self._plan, self._noise = engine, plan, plan.noise(self._streams)
        self._preconditioner = preconditioner
        self._estimate: Any = None
        self._estimated_in: int | None = None  # the refresh period that the estimate belongs to
        self._transforms: list[Transform] = []

    @property
    def plan(self) -> PrivacyPlan:
        return self._plan

    @property
    def noise_multiplier(self) -> float:
        return self._plan.noise_multiplier

    @property
    def has_guarantee(self) -> bool:
        sources = self._preconditioner.sources if self._preconditioner else ()
        return self.noise_multiplier > 0 and not any(
            getattr(s, "is_private", False) for s in sources
        )

    def epsilon(self) -> float:
        return self._plan.spent(self._steps_taken).epsilon if self.has_guarantee else math.inf

    def unprotected_sum(self, batches: Iterable[tuple[Batch, Batch]]) -> ClippedSum:
        """What a step would add its noise to, as a diagnostic. The guarantee does not cover it."""
        return self._engine.clipped_sum(batches, self._plan.clipping, self._transforms)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"estimate": self._estimate, "period": self._estimated_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["period"] is not None:
            device = device_of(self.model)
            self._adopt(
                tree_map_only(Tensor, lambda x: x.to(device), state["estimate"]), state["period"]
            )

    def _settings(self) -> dict[str, Any]:
        kind = self._preconditioner and type(self._preconditioner).__name__
        return asdict(self._plan) | {"preconditioner": kind}

    def _gradients(self, batches: Iterator[tuple[Batch, Batch]]) -> dict[str, Tensor]:
        self._refresh_if_due()
        sums = self.unprotected_sum(batches).gradients
        self._ranks.add_up(sums.values())
        # All ranks hold one key, so each adds the same single draw to the same total.
        self._noise.add_to(list(sums.values()), self._steps_taken)
        # By the expected batch size: the size of the batch in hand is private.
        torch._foreach_div_(list(sums.values()), self._schedule.batch_size)
        return sums

    def _refresh_if_due(self) -> None:
        if self._preconditioner is None:
            return
        epochs = self._preconditioner.refresh_epochs
        period = 0 if epochs is None else self._steps_taken // self._schedule.steps_in(epochs)
        if period != self._estimated_in:
            self._estimate, self._estimated_in, self._transforms = None, None, []  # frees memory
            seed, limit = self._streams.seed("probes", period), self._physical_batch_size
            estimate = partial(
                self._preconditioner.estimate, self.model, self._engine.loss_fn, seed, limit
            )
            self._adopt(self._ranks.from_leader(estimate, device_of(self.model)), period)

    def _adopt(self, estimate: Any, period: int) -> None:
        assert self._preconditioner is not None
        self._estimate, self._estimated_in = estimate, period
        self._transforms = self._preconditioner.transforms(estimate)
