"""Notice an optimizer's step that applies gradients which were never clipped and noised."""

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_PERMITTED = contextvars.ContextVar("permitted", default=False)


@contextlib.contextmanager
def permitted() -> Iterator[None]:
    """Mark the optimizers' steps inside this block as private, or as reading only public data."""
    token = _PERMITTED.set(True)
    try:
        yield
    finally:
        _PERMITTED.reset(token)


class StepWatch:
    """Warns and sets `tripped` if an optimizer steps the model on gradients that had no noise.

    It watches every optimizer that holds one of the model's parameters, for as long as it lives.
    While `is_public` is set, the user has said that such gradients are of public rows.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tripped = self.is_public = False
        self._model = model
        self._noised: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        check = weakref.WeakMethod(self._check)
        hook = register_optimizer_step_pre_hook(lambda *step: (x := check()) and x(*step))
        weakref.finalize(self, hook.remove)

    def trust_gradients(self) -> None:
        """Note the present gradients as private, so that using them again does no harm."""
        gradients = (p.grad for p in self._model.parameters() if p.grad is not None)
        self._noised = {id(x): (weakref.ref(x), x._version) for x in gradients}

    def _check(self, optimizer: Optimizer, arguments: tuple[Any, ...], options: Any) -> None:
        if self.tripped or self.is_public or _PERMITTED.get():
            return
        own = {id(p) for p in self._model.parameters()}
        held = [p for group in optimizer.param_groups for p in group["params"] if id(p) in own]
        has_closure = any(map(callable, (*arguments, *options.values())))
        if any(has_closure or self._is_raw(p.grad) for p in held):
            self.tripped = True
            warnings.warn(
                "optimizer.step() is applying gradients that were neither clipped nor noised, so "
                "the model has no privacy guarantee, and epsilon() is infinite from now on. "
                "private.step(inputs, targets) is the whole private step: remove loss.backward() "
                "and optimizer.step(). If this step reads only public data, put it inside "
                "`with private.public_step():`.",
                stacklevel=4,
            )

    def _is_raw(self, gradient: Tensor | None) -> bool:
        if gradient is None:
            return False
        noised, version = self._noised.get(id(gradient), (lambda: None, None))
        return noised() is not gradient or version != gradient._version
