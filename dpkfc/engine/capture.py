"""The one pass: forward with the parameters detached, backward to the layers' outputs only."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpkfc.engine.checkpointing import Context, without_reentrancy
from dpkfc.engine.intercept import Call, Interceptor, Site, tap
from dpkfc.engine.layout import BatchAxis
from dpkfc.engine.numerics import exact_products, replaced
from dpkfc.engine.paths import BACKWARDS, NOTABLE, Path, note
from dpkfc.engine.reach import refuse_hidden_uses
from dpkfc.engine.rules.table import REWRITES, RULES
from dpkfc.engine.terms import Term
from dpkfc.engine.trace import Route
from dpkfc.engine.uses import Transform, Use, combine
from dpkfc.errors import UnsupportedModelError


class Collector:
    """Turns the uses of each parameter into its preconditioned per-example gradients.

    It does so as soon as all of a parameter's uses have arrived, to free memory early.
    """

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self._transforms = {name: each for each in transforms for name in each.names}
        self._awaited: Counter[str] = Counter()
        self._groups: dict[str, set[str]] = {}  # names that must be reduced together
        self._uses: list[Use] = []
        self._terms: dict[str, Term] = {}

    def expect(self, names: Sequence[str]) -> None:
        """Announce one use of these parameters, which `receive` will get later."""
        self._awaited.update(names)
        linked = [self._transforms[name].names for name in names if name in self._transforms]
        group = set(names).union(*linked)
        group = group.union(*(self._groups.get(name, ()) for name in group))
        self._groups.update(dict.fromkeys(group, group))

    def receive(self, use: Use) -> None:
        """Take a use, and reduce its parameters' gradients if no other use of them is awaited."""
        self._uses.append(use)
        self._awaited.subtract(use.terms.keys())
        group = self._groups[next(iter(use.terms))]
        if not any(self._awaited[name] for name in group):
            self._reduce([use for use in self._uses if group >= use.terms.keys()])
            self._uses = [use for use in self._uses if not group >= use.terms.keys()]

    def finish(self) -> dict[str, Term]:
        """Reduce the remaining uses, and return the per-example gradients by parameter name.

        Uses that never arrived did not reach the loss, and their gradient is zero.
        """
        self._reduce(self._uses)
        terms, self._terms, self._uses = self._terms, {}, []
        return terms

    def _reduce(self, uses: list[Use]) -> None:
        present = dict.fromkeys(name for use in uses for name in use.terms)
        terms = combine(_restrict(uses, [name for name in present if name not in self._transforms]))
        transforms = {id(t): t for name in present if (t := self._transforms.get(name))}
        for transform in transforms.values():
            terms |= transform.apply(_restrict(uses, transform.names))
        self._terms |= {name: term.compact() for name, term in terms.items()}


def _restrict(uses: list[Use], names: Sequence[str]) -> list[Use]:
    kept = [Use({n: t for n, t in use.terms.items() if n in names}, use.block) for use in uses]
    return [use for use in kept if use.terms]


class Capture(Interceptor):
    """Captures one batch's per-example gradients for a collector, as its route prescribes.

    `strays` lists the parameters that the batch used in a way that the route does not cover. `path`
    notes the branches that it took, which the engine compares with those it knows.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        route: Route,
        examples: int,
        collector: Collector,
    ) -> None:
        super().__init__(model, parameters, route.derived)
        self.strays: list[str] = []
        self.path: Path = set()
        self._names = {id(p): name for name, p in parameters.items()}
        self._parameters, self._route = parameters, route
        self._examples, self._collector = examples, collector
        self._anchor = torch.zeros((), requires_grad=True)
        self._segments, self._is_replaying = 0, False
        self._replayed: dict[Site, Callable[[Tensor], None]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not (func in RULES or func in NOTABLE or func in REWRITES or self._derived):  # most
            return func(*args, **(kwargs or {}))
        if func in RULES and not torch.is_grad_enabled():  # checkpointing may be turned on late
            refuse_hidden_uses(self._names, (args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        if func in BACKWARDS:
            self.strays += self._parameters
        elif func in NOTABLE and not self._is_replaying:
            note(self.path, func, args, result)
        return result

    def accepts(self, call: Call) -> bool:
        return self._route.placements.get(call.site) is not None

    def is_shared(self, site: Site, output: Tensor) -> bool:
        return site in self._route.shared and output.requires_grad

    @contextlib.contextmanager
    def segment(self, frame: Any, dropping: Context) -> Iterator[None]:
        """Hold nothing of a checkpointed segment, and capture it when it is recomputed."""
        counts, recompute = self._counts.copy(), frame.recompute_fn

        def replay(*arguments: Any) -> None:
            with (
                replaced(self, "_counts", counts.copy()),
                replaced(self, "_is_replaying", True),
                without_reentrancy(),
                self.watching(),
            ):
                recompute(*arguments)

        frame.recompute_fn = replay
        with dropping, replaced(self, "_segments", self._segments + 1):
            yield

    def handle(self, call: Call, output: Tensor) -> Tensor:
        placement = self._route.placements[call.site]
        assert placement is not None
        ndim, axis, rows = placement
        if output.ndim != ndim or output.shape[axis] != rows * self._examples:
            self.strays += call.names
            return output
        version = None if call.reads is None else call.reads._version
        receive = partial(_receive, self._collector, call, BatchAxis(axis, self._examples), version)
        if self._is_replaying:
            self._replayed[call.site] = receive
        else:
            self._collector.expect(call.names)
        if not (self._segments or self._is_replaying):
            return tap(output, self._anchor, receive)
        site, replayed = call.site, self._replayed
        return tap(output, self._anchor, lambda d: replayed.pop(site)(d), saves=True)

    def backward(self, losses: Tensor) -> None:
        """Backpropagate to the captured outputs, and add any missed parameter to `strays`."""
        if self.strays or not losses.requires_grad:
            return
        leaves = [*self._parameters.values(), self._anchor]
        gradients = torch.autograd.grad(losses.sum(), leaves, allow_unused=True)
        self._replayed.clear()
        # Every use that was captured is detached, so a gradient here is one that was not.
        self.strays += [
            n for n, g in zip(self._parameters, gradients, strict=False) if g is not None
        ]


def _receive(
    collector: Collector, call: Call, batch: BatchAxis, version: int | None, gradient: Tensor
) -> None:
    if call.reads is not None and call.reads._version != version:
        raise UnsupportedModelError(
            f"the input of '{call.names[0]}' is changed in place after its use, so its gradient is "
            "lost. Write that operation out of place, as in x = x + y."
        )
    with exact_products():
        collector.receive(call.use(gradient, batch))
