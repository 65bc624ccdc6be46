"""Private steps inside a loop that calls the model, the loss and `backward()` itself."""

import contextlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils import _pytree as pytree

from dpkfc.engine.batches import device_of, trainable_parameters
from dpkfc.engine.clipping import ClippedSum, Clipping, with_zeros
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.independence import evaluating
from dpkfc.engine.two_phases import OpenPass, TwoPhaseEngine, has_examples
from dpkfc.engine.views import View
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.dropout import keyed
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Seed
from dpkfc.training.gradient import Batches
from dpkfc.training.loader import Draw
from dpkfc.training.loss_graph import LossReader, edge_of, ends_reached
from dpkfc.training.padding import Padding, PaddingCheck, require_unscored
from dpkfc.training.penalty import penalty_of
from dpkfc.training.private import PrivateGradient

_WAITING: "weakref.WeakSet[LoopGradient]" = weakref.WeakSet()  # for a backward()
_SCALER = torch.amp.GradScaler.__module__


class _Call(nn.Module):
    """Calls a model in any way, from the dict of batched tensors that the engine knows."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self.arguments: Arguments | None = None

    def forward(self, *probes: Tensor, **tensors: Tensor) -> Any:
        if self.arguments is None or tensors.keys() != self.arguments.places.keys():
            return self._module(*probes, **tensors)
        return self.arguments.call(self._module, tensors)


class Arguments:
    """One call's arguments.

    The tensors with `count` rows are the batch, and all else is constant. A recurrent layer's first
    state, which is zeros of shape [layers, count, width], belongs to the batch too.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], count: int) -> None:
        paths, self._spec = pytree.tree_flatten_with_path((args, kwargs))
        self._leaves = [leaf for _, leaf in paths]
        self._states = {n for n, x in enumerate(self._leaves) if n and _is_state(x, count)}
        self.places = {
            pytree.keystr(path[1:]).strip("[]'"): place
            for place, (path, leaf) in enumerate(paths)
            if place in self._states or (isinstance(leaf, Tensor) and leaf.shape[:1] == (count,))
        }
        self.batch = {
            key: _widened(self._turned(place, self._leaves[place]))
            for key, place in self.places.items()
        }
        self.switches = repr([x for x in self._leaves if isinstance(x, bool | str | None)])

    def call(self, module: nn.Module, batch: Any) -> Any:
        """Call a module in the same way on another batch."""
        leaves = [*self._leaves]
        for key, place in self.places.items():
            leaves[place] = self._turned(place, batch[key])
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        return module(*args, **kwargs)

    def _turned(self, place: int, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous() if place in self._states else tensor


def _is_state(leaf: Any, count: int) -> bool:
    is_shaped = isinstance(leaf, Tensor) and leaf.ndim == 3 and leaf.shape[1] == count
    return is_shaped and leaf.is_floating_point() and not leaf.any()


def _widened(tensor: Tensor) -> Tensor:
    """Fabric hands over inputs in autocast's type, and the self-check runs without autocast."""
    kind = tensor.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return tensor.float() if is_cast and tensor.dtype == torch.get_autocast_dtype(kind) else tensor


@dataclass
class _Pass:
    """`ends` are the edges that a loss may start from, each with its place among the outputs."""

    arguments: Arguments
    opened: OpenPass
    ends: list[tuple[int, GradientEdge]]
    paddings: Sequence[Padding] = ()


class LoopGradient(PrivateGradient):
    """Follows a user's forward and backward passes on the batches that a loader hands over.

    `call` stands for the model, `backward()` on its outputs clips, and `finish` adds the noise.
    Each of those runs inside `scope()`.
    """

    engine: TwoPhaseEngine

    def __init__(
        self,
        module: nn.Module,
        plan: PrivacyPlan,
        preconditioner: Preconditioner | None,
        seed: Seed,
        is_mean: bool = True,
        scope: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        if preconditioner and preconditioner.releases(1):
            raise UsageError(
                "a private factor reads rows of its own. Use dpkfc.make_private for it."
            )
        self._call, size = _Call(module), plan.schedule.batch_size
        super().__init__(TwoPhaseEngine(self._call), plan, preconditioner, seed, size)
        self._reader, self._scope = LossReader(size, is_mean), scope
        if not is_mean:
            self.after_noise.append(self._undivide)
        self.draw: Draw | None = None  # that the loop holds, until its backward()
        self._parts = 0, 1  # of this step's batch: those that are summed, and all
        self._passes: list[_Pass] = []
        self._totals: dict[str, Tensor] = {}
        self._pull: dict[Tensor, Tensor] = {}
        self._paddings = defaultdict[tuple[str, ...], PaddingCheck](PaddingCheck)

    @property
    def is_ready(self) -> bool:
        """Whether the whole of this step's batch has had its backward pass."""
        return self._parts[0] == self._parts[1]

    @property
    def has_begun(self) -> bool:
        """Whether any of this step's batch has."""
        return self._parts[0] > 0

    @property
    def has_pass(self) -> bool:
        """Whether the model has been called on the batch in hand."""
        return bool(self._passes)

    def replan(self, noise_multiplier: float, clipping: Clipping) -> None:
        """Take the coming steps with another noise or clip norm. The caller accounts for them."""
        if (noise_multiplier, clipping) != (self.plan.noise_multiplier, self.plan.clipping):
            assert not self.has_begun
            self._follow(replace(self.plan, noise_multiplier=noise_multiplier, clipping=clipping))

    def hand_over(self, draw: Draw) -> None:
        """Note that the loop now holds this batch."""
        self.draw, self._passes = draw, []
        if (draw.step, draw.part) == (self.steps_taken, 0):  # it may be the same one again
            self._parts, self._totals = (0, draw.parts), {}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on the batch in hand, and return outputs whose `backward()` clips."""
        assert self.draw
        count, module = len(self.draw.rows), self._call._module
        arguments = Arguments(args, kwargs, count)
        if not arguments.batch:
            reason = f"none of the model's arguments has the {count} rows of the loader's batch"
            return _watched(module(*args, **kwargs), reason)
        if any(x.grad_fn for x in arguments.batch.values()):
            reason = "the model's input comes from a trainable layer outside it. Move that inside"
            return _watched(module(*args, **kwargs), reason)
        _WAITING.add(self)
        if not count:
            return self._on_nothing(arguments)
        paddings = self._check_padding(arguments)
        with self._as_called(arguments, f"forward/{len(self._passes)}"):
            self.preconditioning.before(self.steps_taken, None)
            opened = self.engine.forward(arguments.batch, self.preconditioning.transforms)
        leaves, spec = pytree.tree_flatten(opened.outputs)
        own = [(n, x) for n, x in enumerate(leaves) if has_examples(x, count) and x.requires_grad]
        cut = [(place, x.detach().requires_grad_()) for place, x in own]
        for place, leaf in cut:
            leaves[place] = leaf
        ends = [(place, edge_of(x)) for place, x in cut + own]  # the model's own loss uses `own`
        self._passes.append(_Pass(arguments, opened, ends, paddings))
        return _watched(pytree.tree_unflatten(leaves, spec))

    def refused(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on a batch that has had its backward pass, and may not have another."""
        return _watched(self._call._module(*args, **kwargs))

    def take_backward(self, loss: Tensor) -> bool:
        """Clip and sum the batch in hand, unless this loss is not of its outputs."""
        ends = [(each, place, x) for each in self._passes for place, x in each.ends]
        reached, nodes = ends_reached(loss, [x for *_, x in ends])
        if not reached:
            return False
        assert self.draw
        self._require_turn(self.draw)
        edges = [ends[n][2] for n in reached]
        self._pull = self._pull_of(loss, penalty := penalty_of(nodes, edges), edges)
        if count := len(self.draw.rows):
            found = self._reader.gradients(loss, edges, nodes, count, penalty)
            self._add([(*ends[n][:2], x) for n, x in zip(reached, found, strict=True)])
        self.skip()
        if isinstance(loss, _Scaled):  # a GradScaler must find a gradient, and that one finite
            first = next(iter(trainable_parameters(self.model).values()))
            first.grad = torch.zeros_like(first)
        return True

    def _pull_of(
        self, loss: Tensor, penalty: set[Any], edges: list[GradientEdge]
    ) -> dict[Tensor, Tensor]:
        """Differentiate a loss's penalty on the weights, which needs neither clipping nor noise."""
        if not (read := {x.variable for x in penalty if hasattr(x, "variable")}):
            return {}
        weights = [x for x in self.model.parameters() if x in read]  # and not a copy's
        if not (weights and all(hasattr(x.node, "variable") for x in edges)):
            raise UsageError(
                "a penalty must read this model's weights, and be added to a loss that is computed "
                "from its outputs, outside it. Otherwise use the optimizer's weight_decay."
            )
        return dict(
            zip(weights, torch.autograd.grad(loss, weights, retain_graph=True), strict=True)
        )

    def skip(self) -> None:
        """Count the batch in hand as summed. That is right only if it is, or if it is empty."""
        assert self.draw
        self._parts, self.draw, self._passes = (self.draw.part + 1, self.draw.parts), None, []

    def finish(self) -> None:
        """Leave the noised gradient in `.grad`, and count the step."""
        assert self.is_ready
        with self._scope():
            self.backward(())
        for weight, pull in self._pull.items():
            if weight.grad is not None:
                weight.grad += pull
        self._parts, self._totals = (0, 1), {}

    def clipped_sum(
        self,
        batches: Batches,
        views: Sequence[View],
        clipping: Clipping,
        sizes: Tensor | None = None,
    ) -> ClippedSum:
        sums = with_zeros(self._totals, trainable_parameters(self.model).items())
        return ClippedSum(sums, torch.zeros(0))

    def _undivide(self, sums: list[Tensor], views: Sequence[View]) -> None:
        torch._foreach_mul_(sums, self.schedule.batch_size)

    def _require_turn(self, draw: Draw) -> None:
        if (draw.step, draw.part) != (self.steps_taken, self._parts[0]):
            raise UsageError(
                "an earlier batch from this loader got no step of the private optimizer. A step on "
                "two sampled batches, or a batch that is skipped for what it holds, cannot be "
                "accounted. Step once for each batch, and use BatchMemoryManager to accumulate."
            )

    def _add(self, found: list[tuple[_Pass, int, Tensor]]) -> None:
        passes: list[Any] = []
        for each in self._passes:
            gradients: dict[int, Tensor] = {}
            for place, gradient in ((place, x) for owner, place, x in found if owner is each):
                gradients[place] = gradients.get(place, 0) + gradient
            if gradients:
                require_unscored(each.paddings, gradients.values())
                with self._as_called(each.arguments, f"backward/{len(passes)}"):
                    passes.append(self.engine.terms(each.opened, gradients))
        self.engine.add_clipped(passes, self.plan.clipping, self._totals)

    @contextlib.contextmanager
    def _as_called(self, arguments: Arguments, purpose: str) -> Iterator[None]:
        assert self.draw
        self._call.arguments, self.engine.variant = arguments, arguments.switches
        purpose += f"/{self.ranks.rank}/{self.draw.part}"
        with self._scope(), keyed(self.streams, purpose, self.steps_taken, device_of(self.model)):
            yield

    def _on_nothing(self, arguments: Arguments) -> Any:
        """Many models cannot run on no rows, so synthetic ones give the outputs' shapes."""
        anchor = torch.zeros((), requires_grad=True)
        batch, _ = synthetic_like(arguments.batch, {}, varied=False)
        with self._as_called(arguments, "nothing"):
            opened = self.engine.forward(batch, ())
        self._passes.append(_Pass(arguments, opened, [(0, edge_of(anchor))]))

        def emptied(x: Tensor) -> Tensor:
            x = x.detach()[:0] if x.ndim else x.detach() * torch.nan
            return x + anchor if x.is_floating_point() else x

        return _watched(pytree.tree_map_only(Tensor, emptied, opened.outputs))

    def _check_padding(self, arguments: Arguments) -> list[Padding]:
        module, keys = self._call._module, tuple(arguments.batch)

        def run(tensors: list[Tensor]) -> Any:
            with evaluating(module):
                return arguments.call(module, dict(zip(keys, tensors, strict=True)))

        found = self._paddings[keys].see([*arguments.batch.values()], run)
        self._reader.has_padding |= bool(found)
        return found


class _Output(Tensor):
    """A model's output, or anything computed from it. Its `backward()` is ours."""

    refusal = (
        "this batch has had its backward(), or the loss does not come from outputs of the "
        "model that "
        "have a row for each example. Each batch allows one, so add its losses up first"
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.backward:
                return cls._backward(args[0], kwargs or {})
            if func is Tensor.mul and sys._getframe(1).f_globals["__name__"] == _SCALER:
                # Each example's gradient is taken at its own size, and clipping must see that.
                return args[0].as_subclass(_Scaled)
            if func in (
                Tensor.__format__,
                Tensor.__repr__,
                Tensor.__reduce_ex__,
                Tensor.__deepcopy__,
            ):
                return func(args[0].detach(), *args[1:], **kwargs or {})
            return pytree.tree_map_only(Tensor, cls._marked, func(*args, **kwargs or {}))

    @classmethod
    def _marked(cls, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.grad_fn is not None:
            tensor.__class__ = cls
        return tensor

    @classmethod
    def _backward(cls, loss: Tensor, options: dict[str, Any]) -> None:
        if loss.numel() != 1 or options.get("gradient") is not None or options.get("create_graph"):
            raise UsageError("call backward() on one number, the mean or the sum of the losses")
        if not any(gradient.take_backward(loss) for gradient in [*_WAITING]):
            raise UsageError(f"this backward() cannot be made private: {cls.refusal}.")


class _Scaled(_Output):
    """A loss that a `GradScaler` takes to be scaled."""


def _watched(outputs: Any, refusal: str | None = None) -> Any:
    kind: Any = type("_Output", (_Output,), {"refusal": refusal}) if refusal else _Output

    def copied(output: Tensor) -> Tensor:  # the user may change it in place
        return kind._marked(output.clone()) if output.requires_grad else output

    return pytree.tree_map_only(Tensor, copied, outputs)
