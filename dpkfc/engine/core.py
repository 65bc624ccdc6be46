"""What all engines share: the self-check, and the way from a batch to its clipped sum."""

import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    GATHERED,
    Batch,
    LossFn,
    count_examples,
    device_of,
    even_slices,
    forward,
    is_sharded,
    send,
    take,
    tensors_of,
    to_device,
    trainable_parameters,
)
from dpkfc.engine.buffers import find_drifting, holding
from dpkfc.engine.check import awakened
from dpkfc.engine.clipping import ClippedSum, Clipping, clip_and_sum, with_zeros
from dpkfc.engine.devices import as_strict_as_the_cpu, drop_hub_kernels
from dpkfc.engine.examples import CHECK_EXAMPLES, signature, synthetic_like
from dpkfc.engine.independence import NotFiniteError, check_independence, refuse_known_layers
from dpkfc.engine.lengths import CHECK_LENGTH, by_length, is_causal, resized
from dpkfc.engine.reach import find_unreached
from dpkfc.engine.rows import join
from dpkfc.engine.selection import find_selections
from dpkfc.engine.terms import Term
from dpkfc.engine.users import ByUser, Part
from dpkfc.engine.uses import Transform, Use, combine
from dpkfc.engine.views import PLAIN, View
from dpkfc.errors import NoGradientWarning, UnsupportedModelError, UsageError

_Setup = TypeVar("_Setup")


class Engine(ABC, Generic[_Setup]):
    """Computes sums of clipped gradients. It checks itself on the model before any private batch.

    It checks again whenever the shape of the inputs, the trainable parameters or the layers'
    train and eval modes change. The check runs on `example` if that has the right shape, and
    otherwise on synthetic examples.
    """

    _has_slow_path = False  # without one, a model that selects rows by their values is refused

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        *,
        example: tuple[Batch, Batch] | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        if not trainable_parameters(model):
            raise UsageError("the model has no trainable parameter; unfreeze at least one")
        if example is not None and 0 < count_examples(*example) < CHECK_EXAMPLES:
            raise UsageError(f"example must hold at least {CHECK_EXAMPLES} different examples")
        if is_sharded(model) and model not in GATHERED:
            raise UsageError(
                "a model under FSDP2 trains with dpkfc.make_private and its default engine"
            )
        refuse_known_layers(model)
        drop_hub_kernels(model)
        self.model, self.loss_fn, self.autocast = model, loss_fn, autocast
        self.example = example
        self._setups: dict[object, _Setup] = {}
        self._unreached: set[str] = set()
        self._drifting: dict[str, Batch] = {}  # such buffers, and inputs that advance them
        self.variant: Hashable = None  # anything else that a new check should follow
        if example is not None:
            with numerics.plain_autograd():
                self._setup_for(*(to_device(batch, device_of(model)) for batch in example))

    @numerics.plain_autograd()
    def clipped_sum(
        self,
        batches: Iterable[tuple[Batch, Batch]],
        clipping: Clipping,
        transforms: Sequence[Transform] = (),
        views: Sequence[View] = PLAIN,
        sizes: Tensor | None = None,
    ) -> ClippedSum:
        """Precondition, clip and sum the gradients of any number of physical batches, even none.

        With `sizes`, so many adjacent rows are one user's, whose mean gradient is clipped once.
        """
        device = device_of(self.model)
        by_user = None if sizes is None else ByUser(sizes, device, clipping.weighed_rows)
        totals: dict[str, Tensor] = {}
        norms: list[Tensor] = []
        order: list[int] = []  # of the rows, where they were sorted
        for inputs, targets in self._cut(batches, sizes, clipping.needs_order, order):
            batch = to_device(inputs, device), to_device(targets, device)
            setup = self._setup_for(*batch)
            with holding(self.model, self._drifting):
                parts = (
                    self._terms(setup, *batch, transforms)
                    if tuple(views) == PLAIN
                    else self._over_views(setup, *batch, transforms, views)
                )
                del inputs, targets, batch  # a preconditioned first layer has no more use for them
                norms += self._add_clipped(by_user(parts) if by_user else parts, clipping, totals)
        gradients = with_zeros(totals, trainable_parameters(self.model).items())
        whole = join(norms or [torch.zeros(0, device=device)])
        if order != sorted(order):
            whole = whole[send(torch.tensor(order).argsort(), device)]
        return ClippedSum(gradients, whole)

    def _cut(
        self,
        batches: Iterable[tuple[Batch, Batch]],
        sizes: Tensor | None,
        keeps_order: bool,
        order: list[int],
    ) -> Iterator[tuple[Batch, Batch]]:
        """Skip empty batches, and cut those of texts by length. It notes the rows' `order`."""
        ends = [] if sizes is None else sizes.cumsum(0).tolist()
        for batch in batches:
            done, count = len(order), count_examples(*batch)
            starts = range(count) if keeps_order else None
            own = starts if sizes is None else [n - done for n in ends if 0 < n - done < count]
            parts = [*by_length(self.model, self.loss_fn, *batch, own)][::-1] if count else []
            del batch
            while parts:
                order += [done + row for row in parts[-1][0] or range(count)]
                yield parts.pop()[1:]

    @numerics.plain_autograd()
    def unprotected_pass(self, inputs: Batch, targets: Batch) -> tuple[Tensor, Any]:
        """Compute a batch's losses and outputs, and leave no trace of it in the model."""
        device = device_of(self.model)
        inputs, targets = to_device(inputs, device), to_device(targets, device)
        with self.checked_for(inputs, targets), numerics.autocast(device, self.autocast):
            outputs = forward(self.model, inputs)
            return tree_map_only(Tensor, Tensor.detach, (self.loss_fn(outputs, targets), outputs))

    def checked_for(self, inputs: Batch, targets: Batch) -> AbstractContextManager[None]:
        """Check the model for such a batch. Passes inside the block leave its buffers alone."""
        self._setup_for(inputs, targets)
        return holding(self.model, self._drifting)

    @numerics.plain_autograd()
    def advance_buffers(self) -> None:
        """Let the buffers that follow from the weights move on by one pass, on public inputs."""
        for inputs in [*self._drifting.values()][-1:]:
            with numerics.alike(device_of(self.model)):
                forward(self.model, inputs)

    def _add_clipped(
        self,
        parts: Iterable[tuple[int, dict[str, Term]] | Part],
        clipping: Clipping,
        totals: dict[str, Tensor],
    ) -> list[Tensor]:
        device, norms = device_of(self.model), []
        for count, terms, size in itertools.starmap(Part, parts):
            with numerics.full_precision(device):
                zeros = torch.zeros(count, device=device)
                norms.append(clip_and_sum(terms, clipping, zeros, totals, size))
        return norms

    @abstractmethod
    def _set_up(self, inputs: Batch, targets: Batch) -> _Setup:
        """Prepare for inputs like these, and raise unless the gradients are autograd's."""

    @abstractmethod
    def _terms(
        self, setup: _Setup, inputs: Batch, targets: Batch, transforms: Sequence[Transform]
    ) -> Iterator[tuple[int, dict[str, Term]]]:
        """The batch's gradients, in one part or several, each with its number of examples."""

    def _over_views(
        self,
        setup: _Setup,
        inputs: Batch,
        targets: Batch,
        transforms: Sequence[Transform],
        views: Sequence[View],
    ) -> Iterator[tuple[int, dict[str, Term]]]:
        """The transforms are linear, so each pass can go through them before all are added."""
        count, loss_fn, total = count_examples(inputs), self.loss_fn, dict[str, Term]()
        for view in views:
            self.loss_fn = view.weighted(loss_fn)
            try:
                with view.shifted():
                    taken, terms = next(self._terms(setup, view.alter(inputs), targets, transforms))
            finally:
                self.loss_fn = loss_fn
            if taken < count:  # this pass went one example at a time, so all must
                for row in even_slices(count, 1):
                    one = take(inputs, row), take(targets, row)
                    yield from self._over_views(setup, *one, transforms, views)
                return
            with numerics.full_precision(device_of(self.model)):
                total = {n: term.compact() for n, term in combine([Use(total), Use(terms)]).items()}
        yield count, total

    def _setup_for(self, inputs: Batch, targets: Batch) -> _Setup:
        if not is_causal(self.model, self.loss_fn, inputs, targets):
            return self._setup_at_this_shape(inputs, targets)
        short = (resized(take(x, slice(0)), CHECK_LENGTH) for x in (inputs, targets))
        return self._stretched(self._setup_at_this_shape(*short), tensors_of(targets)[0].shape[1])

    def _stretched(self, setup: _Setup, length: int) -> _Setup:
        """Adapt what the check on short texts has found to texts of this length."""
        return setup

    def _setup_at_this_shape(self, inputs: Batch, targets: Batch) -> _Setup:
        shapes = signature(inputs), signature(targets)
        modes = tuple(layer.training for layer in self.model.modules())
        key = shapes, modes, tuple(trainable_parameters(self.model)), self.variant
        if key not in self._setups:
            refuse_known_layers(self.model)
            self._setups[key] = self._first_setup(inputs, targets)
        return self._setups[key]

    def _first_setup(self, inputs: Batch, targets: Batch) -> _Setup:
        example, shapes = self.example, (signature(inputs), signature(targets))
        if example and count_examples(*example) and tuple(map(signature, example)) == shapes:
            return self._checked_setup(*example)
        # The more varied the examples, the more faults they show, but a model may not take them.
        for ignores in (True, False):
            try:
                varied = synthetic_like(inputs, targets, varied=True, ignores=ignores)
                return self._checked_setup(*varied)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, UsageError) and not isinstance(error, NotFiniteError):
                    raise
        return self._checked_setup(*synthetic_like(inputs, targets, varied=False))

    def _checked_setup(self, inputs: Batch, targets: Batch) -> _Setup:
        device, autocast = device_of(self.model), self.autocast
        inputs, targets = (
            to_device(take(x, slice(CHECK_EXAMPLES)), device) for x in (inputs, targets)
        )
        self.autocast = None
        try:
            with (
                as_strict_as_the_cpu(device),
                numerics.full_precision(device),
                numerics.without_autocast(),
                awakened(self.model),
            ):
                drifting = find_drifting(self.model, self.loss_fn, inputs, targets)
                self._drifting |= dict.fromkeys(drifting, inputs)
                with holding(self.model, drifting):
                    check_independence(self.model, self.loss_fn, inputs, targets)
                    unreached = find_unreached(self.model, self.loss_fn, inputs, targets)
                    if not self._has_slow_path:
                        self._refuse_selections(inputs, targets)
                    setup = self._set_up(inputs, targets)
        except (RuntimeError, IndexError, TypeError) as error:
            error.add_note(
                "This happened in dpkfc's self-check, on public or synthetic examples. If the "
                "model needs particular values, pass a few as example=(inputs, targets)."
            )
            raise
        finally:
            self.autocast = autocast
        self._warn_of_unreached(unreached)
        return setup

    def _refuse_selections(self, inputs: Batch, targets: Batch) -> None:
        found = find_selections(self.model, self.loss_fn, inputs, targets)
        if found.names:
            raise UnsupportedModelError(
                f"{found.cause} before it uses '{found.names[0]}', and this engine cannot tell "
                "whose they are. Use engine=one_pass."
            )

    def _warn_of_unreached(self, names: Sequence[str]) -> None:
        if fresh := [name for name in names if name not in self._unreached]:
            self._unreached.update(fresh)
            message = (
                f"no gradient reaches {', '.join(fresh)} in the self-check. Unless real examples "
                "reach them, they receive noise alone. Freeze them with requires_grad_(False), or "
                "look for a detach() or no_grad() between them and the loss."
            )
            warnings.warn(message, NoGradientWarning, stacklevel=2)
