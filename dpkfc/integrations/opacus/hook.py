"""Make the user's own module private, as Opacus's hooks do."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from dpkfc.engine.numerics import replaced
from dpkfc.errors import UsageError


class Hook:
    """Stands in for a module's `forward`, and sends each call to `target`."""

    target: Callable[..., Any]

    def __init__(self, module: nn.Module) -> None:
        self.remove_from(module)
        self._module, self._is_open = module, False
        self._own = vars(module).get("forward")  # as Accelerate sets one
        self.__wrapped__ = module.forward

    def install(self, target: Callable[..., Any]) -> None:
        """Begin to take the module's calls."""
        self.target, self._module.forward = target, self

    @staticmethod
    def remove_from(module: nn.Module) -> None:
        """Give a module its own `forward` back, if it has a hook."""
        if isinstance(hook := vars(module).get("forward"), Hook):
            del vars(module)["forward"]
            vars(module).update({"forward": hook._own} if hook._own else {})

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Let calls through to the module inside this block."""
        with replaced(self, "_is_open", True):
            yield

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if self._is_open or not module.training:
            return self.__wrapped__(*args, **kwargs)
        if module._forward_hooks or module._forward_pre_hooks:
            raise UsageError(
                "the model has forward hooks of its own, which would run twice. Call the model "
                "that make_private returned."
            )
        # What has wrapped this hook since, as Accelerate's autocast does, must not run twice.
        outer, vars(module)["forward"] = vars(module).get("forward", self), self
        try:
            return self.target(*args, **kwargs)
        finally:
            vars(module)["forward"] = outer

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as that of the best weights, is a plain one."""
        return partial, (self._own,) if self._own else (type(self._module).forward, self._module)
