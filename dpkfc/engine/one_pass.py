"""The engine that needs one backward pass, with a slow path for whatever that cannot cover."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from more_itertools import map_reduce
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    Batch,
    LossFn,
    count_examples,
    device_of,
    even_slices,
    example_losses,
    take,
    trainable_parameters,
)
from dpkfc.engine.capture import Capture, Collector
from dpkfc.engine.check import WrongGradientsError, check_gradients
from dpkfc.engine.core import Engine
from dpkfc.engine.independence import evaluating, tolerance
from dpkfc.engine.lengths import CHECK_LENGTH, is_causal, resized
from dpkfc.engine.paths import Path
from dpkfc.engine.rules.table import LAYER_RULES
from dpkfc.engine.selection import find_selections
from dpkfc.engine.slow import looped_gradients, vectorised_gradients
from dpkfc.engine.terms import Dense, Term
from dpkfc.engine.trace import Route, find_route
from dpkfc.engine.uses import Transform, Use
from dpkfc.errors import SlowPathWarning

_NO_RULE = "no fast rule applies"
_MISPLACED = "one pass differs from autograd, as when the rows of an example do not lie together"


class OnePassEngine(Engine[Route]):
    """Computes the clipped sum from the layers' inputs and output gradients, in one backward pass.

    Only on the slow path, for parameters that no rule covers, does it compute an ordinary weight
    gradient or store a large one for each example.
    """

    _has_slow_path = True
    _noticed: frozenset[str] = frozenset()

    def _set_up(self, inputs: Batch, targets: Batch) -> Route:
        model, parameters = self.model, trainable_parameters(self.model)
        selections = find_selections(model, self.loss_fn, inputs, targets)
        slow, derived = dict.fromkeys(selections.names, selections.cause), frozenset[str]()
        while True:  # setting a parameter aside changes the sites of those that it is used with
            fast = {name: p for name, p in parameters.items() if name not in slow}
            route = find_route(
                model, fast, self.loss_fn, inputs, targets, derived & frozenset(fast)
            )
            route = replace(route, slow=tuple(slow), cleared=[selections.path])
            doubts = self._doubts(route, inputs, targets)
            if not doubts:
                break
            if fresh := {name for name, cause in doubts.items() if cause == _NO_RULE} - derived:
                derived |= fresh
            else:
                slow |= {name: doubts[name] for name in fast if name in doubts}
        if slow:
            vectorised = self._vectorises({n: parameters[n] for n in slow}, inputs, targets)
            route = replace(route, vectorised=vectorised)
            how = "by torch.func" if vectorised else "one example at a time"
            for cause, names in map_reduce(slow, slow.get).items():
                self._notice(names, f"{cause}, so gradients are taken {how}")
        return route

    def _stretched(self, setup: Route, length: int) -> Route:
        return setup.stretched(CHECK_LENGTH, length)

    def _doubts(self, route: Route, inputs: Batch, targets: Batch) -> dict[str, str]:
        """Try a route on the self-check's examples, and say why it fails for each parameter."""
        model, collector = self.model, Collector(())
        try:
            with numerics.alike(device_of(model)):
                strays = self._capture(route, inputs, targets, collector)
        except RuntimeError:
            if not (strays := [name for name in route.derived if name not in route.slow]):
                raise
        if strays:
            return dict.fromkeys(strays, _NO_RULE)
        try:
            check_gradients(model, self.loss_fn, inputs, targets, collector.finish, route.slow)
        except WrongGradientsError as error:
            if type(model.get_submodule(next(iter(error.names)).rpartition(".")[0])) in LAYER_RULES:
                raise  # its author will want to know
            return dict.fromkeys(error.names, _MISPLACED)
        return {}

    def _terms(
        self, setup: Route, inputs: Batch, targets: Batch, transforms: Sequence[Transform]
    ) -> Iterator[tuple[int, dict[str, Term]]]:
        collector = self._collector(setup, transforms)
        strays = self._capture(setup, inputs, targets, collector)
        return self._completed(setup, collector, strays, inputs, targets, transforms)

    @staticmethod
    def _collector(route: Route, transforms: Sequence[Transform]) -> Collector:
        collector = Collector(transforms)
        for name in route.slow:
            collector.expect([name])
        return collector

    def _completed(
        self,
        setup: Route,
        collector: Collector,
        strays: list[str],
        inputs: Batch,
        targets: Batch,
        transforms: Sequence[Transform],
    ) -> Iterator[tuple[int, dict[str, Term]]]:
        """Add the slow path's gradients to the one pass's, or redo a pass that has missed some."""
        count, parameters = count_examples(inputs), trainable_parameters(self.model)
        if not strays:
            slow = {name: parameters[name] for name in setup.slow}
            terms = self._finish(collector, slow, setup.vectorised, inputs, targets)
            del inputs, targets  # before the sums are allocated
            yield count, terms
            return
        if count > 1:  # a batch of one may lose its batch axis to squeeze(), and is no slower
            self._notice(
                strays,
                "this batch used them in a way that the self-check did not see, so such batches "
                "are run one example at a time",
            )
        for row in even_slices(count, 1):
            one = take(inputs, row), take(targets, row)
            if count > 1:  # the others must get the margins that they would have had without it
                collector = self._collector(setup, transforms)
                if not self._capture(setup, *one, collector):
                    yield from self._completed(setup, collector, [], *one, transforms)
                    continue
            collector = Collector(transforms)
            for name in parameters:
                collector.expect([name])
            yield 1, self._finish(collector, parameters, False, *one)

    def _capture(
        self, route: Route, inputs: Batch, targets: Batch, collector: Collector
    ) -> list[str]:
        """Run the one pass, and return the parameters whose gradient it missed."""
        if len(route.slow) == len(trainable_parameters(self.model)):
            return []
        capture, losses = self._forward(route, self.loss_fn, inputs, targets, collector)
        return self._backward(route, capture, losses, inputs, targets)

    def _forward(
        self, route: Route, loss_fn: LossFn, inputs: Batch, targets: Batch, collector: Collector
    ) -> tuple[Capture, Tensor]:
        fast = {n: p for n, p in trainable_parameters(self.model).items() if n not in route.slow}
        capture = Capture(self.model, fast, route, count_examples(inputs), collector)
        with numerics.autocast(device_of(self.model), self.autocast), capture.watching():
            return capture, example_losses(self.model, loss_fn, inputs, targets)

    def _backward(
        self, route: Route, capture: Capture, losses: Tensor, inputs: Batch, targets: Batch
    ) -> list[str]:
        # The rows of a batch of one are its own, in whatever order.
        if not capture.strays and len(losses) > 1 and capture.path not in route.cleared:
            capture.strays += self._search(route, capture.path, inputs, targets)
        try:
            with numerics.no_autocast(device_of(self.model)):
                capture.backward(losses)
        except CheckpointError:  # a segment went another way when it was recomputed
            return [name for name in trainable_parameters(self.model) if name not in route.slow]
        return capture.strays

    def _search(self, route: Route, path: Path, inputs: Batch, targets: Batch) -> list[str]:
        """Return the fast parameters that follow a selection on a new path, or else clear it."""
        # The batch's own activations are still held, and the search needs no backward pass.
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda saved: saved)
        fast = [name for name in trainable_parameters(self.model) if name not in route.slow]
        batches = [(inputs, targets)]
        if is_causal(self.model, self.loss_fn, inputs, targets):  # its start may take that path too
            batches.insert(0, (resized(inputs, CHECK_LENGTH), resized(targets, CHECK_LENGTH)))
        for batch in batches:
            with numerics.autocast(device_of(self.model), self.autocast), unsaved:
                found = find_selections(self.model, self.loss_fn, *batch)
            if path <= found.path:
                break
        if not {where for where, _ in path} <= {where for where, _ in found.path}:
            return fast  # chance sent the search another way, so this one is still in doubt
        if strays := [name for name in fast if name in found.names]:
            self._notice(
                strays,
                f"{found.cause} on a branch that the self-check did not see, so such batches are "
                "run one example at a time",
            )
        else:
            route.cleared.append(path)
        return strays

    def _finish(
        self,
        collector: Collector,
        slow: Mapping[str, Tensor],
        vectorised: bool,
        inputs: Batch,
        targets: Batch,
    ) -> dict[str, Term]:
        device, gradients = device_of(self.model), {}
        if slow:
            compute = vectorised_gradients if vectorised else looped_gradients
            with numerics.autocast(device, self.autocast):
                gradients = compute(self.model, self.loss_fn, slow, inputs, targets)
        with numerics.full_precision(device):
            for name, gradient in gradients.items():
                collector.receive(Use({name: Dense(gradient)}))
            return collector.finish()

    def _vectorises(self, slow: Mapping[str, Tensor], inputs: Batch, targets: Batch) -> bool:
        """Whether torch.func runs the model, and agrees with the loop once dropout is off."""
        arguments = (self.model, self.loss_fn, slow, inputs, targets)
        try:
            with numerics.alike(device_of(self.model)):
                vectorised_gradients(*arguments)
                with evaluating(self.model):
                    found, expected = vectorised_gradients(*arguments), looped_gradients(*arguments)
        except (RuntimeError, NotImplementedError):
            return False
        allowed = tolerance(self.model)
        return all((found[n] - g).norm() <= allowed * g.norm() for n, g in expected.items())

    def _notice(self, names: Sequence[str], reason: str) -> None:
        if fresh := [name for name in dict.fromkeys(names) if name not in self._noticed]:
            self._noticed |= set(fresh)
            message = f"slow path for {', '.join(fresh)}: {reason}. The result is the same."
            warnings.warn(message, SlowPathWarning, stacklevel=2)
