"""The model, the optimizer and the memory manager, as an Opacus script expects them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from dpkfc.checks import require_count
from dpkfc.errors import UsageError
from dpkfc.integrations.opacus.hook import Hook
from dpkfc.integrations.opacus.steps import Steps
from dpkfc.training.loader import PrivateLoader, options_of


class GradSampleModule(nn.Module):
    """Stands for the model. The model itself is `_module`, and is just as private to call."""

    def __init__(self, module: nn.Module, steps: Steps) -> None:
        super().__init__()
        self._module, self.training = module, module.training
        self._steps: Steps | None = steps

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self._steps.call if self._steps else self._module)(*args, **kwargs)

    def to_standard_module(self) -> nn.Module:
        """Return the model itself, as a plain one."""
        self.remove_hooks()
        return self._module

    def remove_hooks(self) -> None:
        """Make the model a plain one again."""
        if self._steps and vars(self._module).get("forward") is self._steps.hook:
            Hook.remove_from(self._module)
        self._steps = None

    cleanup = remove_hooks

    def disable_hooks(self) -> None:
        """Say that the rows of the coming passes are public. Their steps get no noise."""
        if self._steps:
            self._steps.is_enabled = False

    def enable_hooks(self) -> None:
        """Go back to private passes."""
        if self._steps:
            self._steps.is_enabled = True

    def forbid_grad_accumulation(self) -> None:
        """Do nothing, since that is always forbidden."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_module"), name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as that of the best weights, must not hold the run's secret key."""
        return super().__getstate__() | {"_steps": None}  # type: ignore[no-untyped-call]


def _forwarded(owner: str, name: str) -> Any:
    return property(
        lambda self: getattr(getattr(self, owner), name),
        lambda self, value: setattr(getattr(self, owner), name, value),
    )


class DPOptimizer(torch.optim.Optimizer):
    """Stands for the optimizer. Schedulers may set its `noise_multiplier` and `max_grad_norm`."""

    param_groups = _forwarded("original_optimizer", "param_groups")
    state = _forwarded("original_optimizer", "state")
    defaults = _forwarded("original_optimizer", "defaults")
    noise_multiplier = _forwarded("_steps", "noise_multiplier")
    max_grad_norm = _forwarded("_steps", "max_grad_norm")

    def __init__(self, steps: Steps) -> None:
        self.original_optimizer, self._steps = steps.optimizer, steps
        self.expected_batch_size = steps.gradient.schedule.batch_size
        self.step_hook: Callable[[Any], None] | None = None

    @property
    def params(self) -> list[nn.Parameter]:
        """The parameters that it trains."""
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Hear from Opacus's memory manager whether more parts of a batch are to come."""
        self._steps.lent.signal(do_skip)

    def attach_step_hook(self, fn: Callable[[Any], None]) -> None:
        """Call a function after each private step. The accountant counts the step regardless."""
        self.step_hook = fn

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Add the noise and take the step, once the whole of a batch has had its backward pass."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._steps.step() and self.step_hook:
            self.step_hook(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.original_optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.original_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(state_dict)


def wrap_data_loader(
    *, data_loader: DataLoader[Any], max_batch_size: int, optimizer: Any
) -> DataLoader[Any]:
    """Make a loader that yields each batch in parts. The optimizer steps after the last of them.

    Each epoch has exactly its length, which depends on no batch's size.
    """
    require_count("max_physical_batch_size", max_batch_size)
    steps: Any = getattr(optimizer, "_steps", None)
    if not (isinstance(steps, Steps) and getattr(data_loader, "drawer", None) == steps):
        raise UsageError("pass the loader and the optimizer that make_private returned together")
    batch, length = optimizer.expected_batch_size + 1, len(data_loader)
    spread = 0 if steps.fixed_batches else 6  # deviations
    if steps.fixed_batches:
        batch = steps.fixed_batches.batch_size
    one, whole = (x / steps.gradient.ranks.size for x in (batch, batch * length))
    each = math.ceil((one + spread * math.sqrt(one)) / max_batch_size)
    parts = min(
        each * length, math.ceil((whole + spread * math.sqrt(whole)) / max_batch_size) + length
    )
    options: dict[str, Any] = options_of(data_loader) | {
        "padded": True,
        "on_leaving": steps.warn_of_untaken,
    }
    return PrivateLoader(data_loader.dataset, steps, lambda: parts, max_batch_size, **options)


def BatchMemoryManager(  # noqa: N802 (it is a class in Opacus)
    *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Any
) -> AbstractContextManager[DataLoader[Any]]:
    """Give the loader of `wrap_data_loader` to a `with` statement."""
    limit = max_physical_batch_size
    return nullcontext(
        wrap_data_loader(data_loader=data_loader, max_batch_size=limit, optimizer=optimizer)
    )
