"""A second engine, on Opacus's stored per-example gradients, to check the first against."""

import warnings
from collections.abc import Iterator, Sequence

import torch

from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    Batch,
    count_examples,
    device_of,
    example_losses,
    trainable_parameters,
)
from dpkfc.engine.capture import Collector
from dpkfc.engine.check import check_gradients
from dpkfc.engine.core import Engine
from dpkfc.engine.terms import Dense, Term
from dpkfc.engine.uses import Transform, Use
from dpkfc.errors import UnsupportedModelError
from dpkfc.extras import require


class OpacusEngine(Engine[None]):
    """Computes the clipped sum from the per-example gradients that Opacus stores in full."""

    def _set_up(self, inputs: Batch, targets: Batch) -> None:
        # Opacus is silently wrong on some layers, such as convolutions with reflected padding.
        try:
            check_gradients(
                self.model, self.loss_fn, inputs, targets, lambda: self._stored(inputs, targets, ())
            )
        except (UnsupportedModelError, RuntimeError, NotImplementedError) as error:
            cause = str(error).partition(". ")[0]
            raise UnsupportedModelError(
                f"engine=opacus cannot train this model: {cause}. Use engine=one_pass."
            ) from error

    def _terms(
        self, setup: None, inputs: Batch, targets: Batch, transforms: Sequence[Transform]
    ) -> Iterator[tuple[int, dict[str, Term]]]:
        yield count_examples(inputs), self._stored(inputs, targets, transforms)

    def _stored(
        self, inputs: Batch, targets: Batch, transforms: Sequence[Transform]
    ) -> dict[str, Term]:
        device, parameters = device_of(self.model), trainable_parameters(self.model)
        before = {name: p.grad for name, p in parameters.items()}
        self.model.zero_grad()
        # Hooks stay on for one batch only, so that probes and evaluation never meet them.
        opacus = require("opacus", "opacus")
        hooked = opacus.GradSampleModule(self.model, loss_reduction="sum", strict=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                with numerics.autocast(device, self.autocast):
                    losses = example_losses(self.model, self.loss_fn, inputs, targets)
                with numerics.full_precision(device):
                    torch.autograd.backward(losses.sum())
            stored = {name: vars(p).get("grad_sample") for name, p in parameters.items()}
        finally:
            hooked.to_standard_module()
            for name, parameter in parameters.items():
                parameter.grad = before[name]
        terms = {name: Dense(numerics.precise(g)) for name, g in stored.items() if g is not None}
        collector = Collector(transforms)
        for name in terms:
            collector.expect([name])
        with numerics.full_precision(device):
            for name, term in terms.items():
                collector.receive(Use({name: term}))
            return collector.finish()
