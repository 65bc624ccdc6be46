"""The private gradient: precondition, clip, sum, add noise, divide."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpkfc.engine.batches import (
    Batch,
    Fetch,
    batch_like,
    device_of,
    example_losses,
    is_sharded,
    local_part,
    tensors_of,
    to_device,
)
from dpkfc.engine.clipping import ClippedSum, Clipping
from dpkfc.engine.core import Engine
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import autocast
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.guarantee import NoisySum
from dpkfc.privacy.ledger.named import Charges
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Seed
from dpkfc.training.class_weights import has_class_weights, warning_if_cancelled
from dpkfc.training.factor_releases import preconditioning
from dpkfc.training.gradient import Batches, Gradient
from dpkfc.training.padding import PaddingCheck
from dpkfc.training.physical import in_memory
from dpkfc.training.refresh import Preconditioning
from dpkfc.training.spending import warn_of_lost_steps
from dpkfc.training.unaccounted import StepWatch, permitted


class PrivateGradient(Gradient):
    """Leaves (sum_i clip(P g_i) + noise) / batch_size in `.grad`, and charges the plan for it.

    If the plan protects users, `owners` has the number of each row's user.

    Attributes:
        after_noise: functions that change the noised gradient in place, which costs no privacy.
        charges: keeps the steps on record, unless the caller does.
    """

    plan: PrivacyPlan
    charges: Charges | None = None

    def __init__(
        self,
        engine: Engine[Any],
        plan: PrivacyPlan,
        preconditioner: Preconditioner | None,
        seed: Seed,
        batch_limit: int,
        owners: Tensor | None = None,
    ) -> None:
        super().__init__(engine.model, plan.schedule, seed)
        self.engine, self.watch = engine, StepWatch(self.model)
        self._padding = PaddingCheck()
        self._follow(plan)
        if plan.users:
            assert owners is not None
            self.roster = plan.users.roster(owners, self.streams)
        if any(other != plan.settings() for other in self.ranks.gather(plan.settings())):
            raise UsageError(
                "the ranks were given different privacy settings. Pass the same arguments on each; "
                "dataset_size and batch_size count all ranks together."
            )
        self.preconditioning: Preconditioning = preconditioning(
            preconditioner, engine, plan, self.streams, batch_limit, self.roster
        )
        self.after_noise: list[Callable[[list[Tensor], Sequence[View]], None]] = []
        self._kind = preconditioner and type(preconditioner).__name__
        self._is_oracle = bool(preconditioner and preconditioner.reads_private_data)
        # Tells one seed from another. A secret key leaves no trace.
        self._mark = None if self.streams.secure else self.streams.seed("mark")

    @property
    def has_guarantee(self) -> bool:
        return super().has_guarantee and not self.is_void

    @property
    def is_void(self) -> bool:
        """Whether private data has reached the weights by another way than the noised sums."""
        return self._is_oracle or self.watch.tripped

    @property
    def made_release(self) -> bool:
        return self.preconditioning.releases_at(self.steps_taken - 1)

    def clipped_sum(
        self,
        batches: Batches,
        views: Sequence[View],
        clipping: Clipping,
        sizes: Tensor | None = None,
    ) -> ClippedSum:
        """Sum the preconditioned and clipped gradients. Without its noise, this is not private."""
        transforms = self.preconditioning.transforms
        return self.engine.clipped_sum(batches, clipping, transforms, views, sizes)

    @contextmanager
    def updating(self) -> Iterator[None]:
        with permitted(), self.preconditioning.updating():
            yield
        self.watch.trust_gradients()

    def forfeit_until(self, step: int) -> None:
        if step > self.steps_taken:
            self._go_on_from(step, self._mark)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | self.preconditioning.state_dict() | {"streams": self._mark}
        if self.charges:
            state["reservation"] = self.charges.reservation
            self.charges.give_back()
        if self.watch.tripped:
            state["unaccounted_steps"] = True
        if self.filter.spent is not None and not self.streams.secure:
            state["unprotected_spending"] = self.filter.spent
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        before = self.steps_taken
        super().load_state_dict(state)
        self.watch.tripped |= state.get("unaccounted_steps", False)
        self.preconditioning.load_state_dict(state)
        if (step := state["steps"]) > before:
            self._go_on_from(step, state.get("streams"), state.get("unprotected_spending"))
        if self.charges and "reservation" in state:
            self.forfeit_until(self.charges.resume(state["reservation"]))
            warn_of_lost_steps(self.steps_taken - step)

    def _follow(self, plan: PrivacyPlan) -> None:
        self.plan, self._sum = plan, plan.gradient_sum(self.streams)
        self._sampler = self._sum.sampler
        self.variance = plan.noise_variance / plan.divisor**2
        self.filter = plan.mechanism.filter(plan.clipping, plan.schedule, device_of(self.model))

    def _go_on_from(self, step: int, mark: int | None, spent: Tensor | None = None) -> None:
        """Continue where another process has taken the steps before `step`."""
        if mark is None or mark != self._mark:  # it had another key
            self.steps_taken = self.schedule.steps  # so that a refusal leaves no step to take
            step = self.plan.mechanism.fresh_start(self.schedule, step)
        self.steps_taken = step
        self.filter.restore(step, spent)

    def _settings(self) -> dict[str, Any]:
        return self.plan.settings() | {"preconditioner": self._kind}

    def _gradients(
        self, batches: Batches, views: Sequence[View], fetch: Fetch | None, sizes: Tensor | None
    ) -> dict[str, Tensor]:
        if self.charges:
            self.ranks.from_leader(partial(self.charges.before_step, self.steps_taken))
        self.preconditioning.before(self.steps_taken, fetch)
        work = partial(self._filtered_sum, batches, views, sizes)
        gradients = work() if is_sharded(self.model) else in_memory(batches, work)
        self.engine.advance_buffers()
        sums = self._noised([*gradients.values()])
        # By the expected batch size: the size of the batch in hand is private.
        torch._foreach_div_(sums, self.plan.divisor)
        for change in self.after_noise:
            change(sums, views)
        return gradients

    def _filtered_sum(
        self, batches: Batches, views: Sequence[View], sizes: Tensor | None
    ) -> dict[str, Tensor]:
        if not self.steps_taken and has_class_weights(self.engine.loss_fn):
            transforms = self.preconditioning.transforms
            batches = warning_if_cancelled(batches, self.engine, self.plan.clipping, transforms)
        if not is_sharded(self.model):  # whose ranks must all make the same calls
            batches = map(self._checked_for_padding, batches)
        with self.filter.step(self.ranks) as clipping:
            return self.clipped_sum(batches, views, clipping, sizes).gradients

    def _checked_for_padding(self, batch: tuple[Batch, Batch]) -> tuple[Batch, Batch]:
        inputs, targets = batch
        count, device = len(tensors_of(inputs)), device_of(self.model)

        def losses(tensors: list[Tensor]) -> Tensor:
            parts = batch_like(inputs, tensors[:count]), batch_like(targets, tensors[count:])
            with evaluating(self.model):
                moved = (to_device(part, device) for part in parts)
                return example_losses(self.model, self.engine.loss_fn, *moved)

        with autocast(device, self.engine.autocast):
            self._padding.see(tensors_of(inputs, targets), losses)
        return batch

    def _noised(self, sums: list[Tensor]) -> list[Tensor]:
        self.ranks.add_up(sums)
        # All ranks hold one key, so each adds the same single draw to the same total.
        self._sum.add_noise(sums, self.steps_taken)
        return sums


class ShardedGradient(PrivateGradient):
    """The private gradient of a model under FSDP2, whose engine has added up the ranks' sums."""

    _own_sum: NoisySum | None = None

    def _noised(self, sums: list[Any]) -> list[Tensor]:
        # Each shard has a stream of its own, and the copies of one shard share theirs.
        places = zip(sums[0].device_mesh.get_coordinate(), sums[0].placements, strict=True)
        shard = [place for place, placement in places if not placement.is_replicate()]
        own = [*map(local_part, sums)]
        self._own_sum = self._own_sum or self.plan.gradient_sum(
            self.streams.branch(f"shard/{shard}")
        )
        self._own_sum.add_noise(own, self.steps_taken)
        return own
