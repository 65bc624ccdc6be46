"""One `make_private` call's run: which batch is due, and what each step costs."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from dpkfc.checks import require_number
from dpkfc.engine.clipping import Clipping, LayerClipping
from dpkfc.errors import UsageError
from dpkfc.integrations.opacus.accountant import Accountant
from dpkfc.integrations.opacus.hook import Hook
from dpkfc.integrations.opacus.lending import Lent
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.ledger.account import Entry
from dpkfc.privacy.ledger.named import NamedAccount, journal_in_ledger
from dpkfc.privacy.streams import Streams
from dpkfc.training.loader import Draw
from dpkfc.training.optimizers import announce_noise
from dpkfc.training.user_loop import LoopGradient


def clipping_for(module: nn.Module, optimizer: torch.optim.Optimizer, norm: Any) -> Clipping:
    """Make the clipping for one norm, or for a list with one for each trained parameter."""
    if not isinstance(norm, Sequence):
        return Clipping(norm)
    names = {p: f"_module.{name}" for name, p in module.named_parameters()}
    held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if len(norm) != len(held):
        raise UsageError(
            f"max_grad_norm has {len(norm)} norms for {len(held)} trainable parameters"
        )
    limits = {names[p]: Clipping(limit).norm for p, limit in zip(held, norm, strict=True)}
    return LayerClipping(math.hypot(*norm), "per_layer", limits=limits)


@dataclass(eq=False)
class Steps:
    """Draws a loader's batches, and charges each step before it is taken.

    Attributes:
        length: the steps in an epoch.
        fixed_batches: the user's own batch sampler, if batches are not Poisson samples. Each epoch
            of those is one noisy sum over all rows.
        is_enabled: false while the script says that its rows are public.
        allowance: the length of the accountant's history at which the budget is spent.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    gradient: LoopGradient
    accountant: Accountant
    noise_multiplier: float
    max_grad_norm: Any
    length: int
    fixed_batches: Any
    account: NamedAccount | None
    hook: Hook
    allowance: int | None = None
    is_enabled: bool = True

    def __post_init__(self) -> None:
        self._epoch_noise = math.inf  # the least that this epoch of fixed batches is charged at
        self.lent, self._first, self._cause = Lent(), 0, ""

    @property
    def streams(self) -> Streams:
        """The run's random streams."""
        return self.gradient.streams

    def draws(self) -> Iterator[Draw]:
        """Draw an epoch of batches, from the next step on."""
        if self.gradient.is_ready:
            warnings.warn(
                "the last batch had its backward() and no step, so it trained nothing. Step the "
                "optimizer that make_private returned.",
                stacklevel=2,
            )
        self._take_lent(1, may_match=False)
        self._settle_empty_batch()
        gradient, self._epoch_noise, self.lent = self.gradient, math.inf, Lent()
        # After a checkpoint is loaded, a seed must not give the same noise again.
        spent = len(self.accountant) * (self.length if self.fixed_batches else 1)
        self._first = first = gradient.steps_taken = max(gradient.steps_taken, spent)
        if self.fixed_batches is not None:
            return map(Draw, itertools.count(first), map(torch.tensor, self.fixed_batches))
        return (Draw(step, gradient.rows(step)) for step in range(first, first + self.length))

    def lend(self) -> Iterator[list[int]]:
        """Yield an epoch's rows to another library's loader."""
        draws, self.gradient.draw = self.draws(), None
        try:
            yield from self.lent.lend(draws)
        except GeneratorExit:
            self.warn_of_untaken()
            raise

    def warn_of_untaken(self) -> None:
        """Warn if a loop that trains has left its epoch early."""
        if 0 < (taken := self.gradient.steps_taken - self._first) < self.length:
            warnings.warn(
                f"the loop left the loader after {taken} of an epoch's {self.length} steps. If a "
                "framework did that, because the batches come in parts, use BatchMemoryManager "
                "from dpkfc.integrations.opacus, whose length is exact.",
                stacklevel=2,
            )

    def hand_over(self, draw: Draw) -> None:
        """Note that the loop now holds this batch."""
        self._settle_empty_batch()
        self.gradient.hand_over(draw)

    def end_pass(self) -> None:
        """Give the last batch its noise, if it was empty and the loop has skipped it."""
        self._settle_empty_batch()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, privately if it is training on a batch of the loader's."""
        with self.hook.open():
            tensors = [
                x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim
            ]
            return self._route(tensors)(*args, **kwargs)

    def _route(self, tensors: list[torch.Tensor]) -> Callable[..., Any]:
        gradient, sizes = self.gradient, [len(x) for x in tensors]
        if not (self.module.training and torch.is_grad_enabled() and tensors):
            return self.module
        if not self.is_enabled:  # but the batch in hand is private, whatever the script says
            gradient.watch.is_public = not (gradient.draw and len(gradient.draw.rows) in sizes)
            return self.module
        gradient.watch.is_public = False
        if any(x.grad_fn for x in tensors):  # as when a GAN's generator steps
            self._cause = (
                " The model's input came from a trainable layer outside it. Move that layer "
                "inside, or detach() its output."
            )
            return self.module
        self._take_lent(sizes[0])
        if not gradient.has_begun:
            self._replan()
        is_other = gradient.draw is None or len(gradient.draw.rows) != sizes[0]
        if is_other and not self.noise_multiplier:  # with no guarantee to keep, any batch will do
            gradient.hand_over(Draw(gradient.steps_taken, torch.arange(sizes[0])))
        if gradient.draw is None:
            return gradient.refused if gradient.has_begun else self.module
        return gradient.call

    def _take_lent(self, count: int, may_match: bool = True) -> None:
        """Find a batch of `count` rows among those lent, after any empty ones that were skipped."""
        while self.gradient.draw is None and count and (empty := self.lent.take(0)):
            self.hand_over(empty)
            self._settle_empty_batch()
        if self.gradient.draw is None and may_match and (draw := self.lent.take(count)):
            self.hand_over(draw)

    def step(self) -> bool:
        """Take the private step, unless more of its batch is to come, and say whether it did."""
        gradient = self.gradient
        if not self.is_enabled or gradient.watch.is_public:
            self.optimizer.step()
            return False
        if not gradient.has_begun:
            self._take_lent(0)
        if (
            gradient.draw
            and not len(gradient.draw.rows)
            and gradient.draw.step == gradient.steps_taken
        ):
            gradient.skip()
        if gradient.draw or not gradient.has_begun:
            if gradient.draw and self.module.training and not gradient.has_pass:
                self._cause = self._cause or (
                    " The model's forward was not called. If the script calls its layers, make "
                    "those one module, and that one private."
                )
            raise UsageError(
                "optimizer.step() needs one loss.backward() on a fresh batch from the loader that "
                "make_private returned, through the model's forward, in train() mode. The "
                f"guarantee rests on that loader's sampling.{self._cause}"
            )
        if not gradient.is_ready:
            return False
        self._charge(gradient.plan.noise_multiplier)
        gradient.finish()
        announce_noise(self.optimizer, gradient.variance)
        with gradient.updating():
            self.optimizer.step()
        self._cause = ""
        return True

    def _replan(self) -> None:
        require_number("noise_multiplier", self.noise_multiplier, zero_allowed=True)
        clipping = clipping_for(self.module, self.optimizer, self.max_grad_norm)
        self.gradient.replan(float(self.noise_multiplier), clipping)

    def _settle_empty_batch(self) -> None:
        """A loop that passes over an empty batch would show that it was, so it gets its noise."""
        draw, gradient = self.gradient.draw, self.gradient
        if (
            draw
            and not len(draw.rows)
            and draw.step == gradient.steps_taken
            and self.module.training
        ):
            self._replan()
            self.step()

    def _charge(self, noise: float) -> None:
        accountant, rate = self.accountant, self.gradient.schedule.rate
        if self.fixed_batches is not None:
            if noise >= self._epoch_noise:
                return
            rate = 1.0
        left = None if self.allowance is None else self.allowance - len(accountant)
        if left is not None and left <= 0:
            raise UsageError(
                "all the epochs that make_private_with_epsilon planned are taken, and the "
                "budget is spent"
            )
        if self.account:
            ahead = Releases(noise, rate, left or (1 if rate == 1 else self.length))
            pay = partial(self._pay_step, self.account, ahead)
            accountant.prepaid = self.gradient.ranks.from_leader(pay)
        accountant.step(noise_multiplier=noise, sample_rate=rate)
        self._epoch_noise = noise

    def _pay_step(self, account: NamedAccount, ahead: Releases) -> tuple[float, float, int, str]:
        """Use one prepaid step or, if none is left, pay for those `ahead`."""
        noise, rate, count, credit = (accountant := self.accountant).prepaid
        is_alike = count and ahead.noise_multiplier >= noise and ahead.rate == rate
        if is_alike and journal_in_ledger(credit).begin_step(most=count - 1):
            return self.accountant.prepaid
        delta, is_fixed = self.gradient.plan.delta, self.fixed_batches is not None
        entry = Entry.of("PrivacyEngine", [ahead], delta, accountant.mechanism(), zero_out=is_fixed)
        account.reserve(entry)
        journal_in_ledger(entry.reservation).begin_step(most=0)
        return ahead.noise_multiplier, ahead.rate, int(ahead.count), entry.reservation
