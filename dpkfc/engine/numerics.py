"""Float32 or better for everything that the guarantee rests on."""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from dpkfc.engine.devices import drawing_from, has_own_generator

# Beyond this length a plain float32 dot product starts to lose small addends.
_LONG_ROW = 2048


def precise(tensor: Tensor) -> Tensor:
    """Detach a tensor, and convert it to float32 unless it is more precise already."""
    return tensor.detach().to(precise_dtype(tensor))


def as_operand(tensor: Tensor) -> Tensor:
    """Detach a factor of a product. It stays bfloat16, which has float32's range, or is precise."""
    return tensor.detach() if tensor.dtype == torch.bfloat16 else precise(tensor)


def precise_dtype(tensor: Tensor) -> torch.dtype:
    """Return float32, or the tensor's own type if that is more precise."""
    return torch.promote_types(tensor.dtype, torch.float32)


def rounding_margin(tensor: Tensor) -> float:
    """Return the relative allowance that keeps rounding from understating a norm."""
    return 8 * torch.finfo(tensor.dtype).eps


def lengths_of(rows: Tensor) -> Tensor:
    """Compute each row's norm in float32 or better: [..., n] -> [...]."""
    if rows.shape[-1] > _LONG_ROW:
        return _long_squares(rows).sqrt_()
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=-1, dtype=precise_dtype(rows))
    return lengths


def row_squares(rows: Tensor) -> Tensor:
    """Compute each row's squared norm: [..., n] -> [...].

    It is never zero, so that an underflow cannot hide a huge factor that it is multiplied by.
    """
    squares = _long_squares(rows) if rows.shape[-1] > _LONG_ROW else lengths_of(rows).square()
    return squares.add_(torch.finfo(squares.dtype).tiny)


def _long_squares(rows: Tensor) -> Tensor:
    """In short pieces, which sum() then adds pairwise."""
    size = math.gcd(rows.shape[-1], 512)
    short = lengths_of(rows.unflatten(-1, (-1, size))) if size >= 16 else precise(rows)
    return short.square().sum(-1)


def autocast(
    device: torch.device, dtype: torch.dtype | None
) -> contextlib.AbstractContextManager[object]:
    """Autocast to `dtype`; with None, whatever the caller chose stays in force."""
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and TF32 matrix products, which would blur norms and sums."""
    with no_autocast(device), exact_products():
        yield


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Suspend autocast."""
    has_any = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_any else contextlib.nullcontext()


def exact_products() -> contextlib.AbstractContextManager[object]:
    """Suspend TF32, and whatever else lowers the precision of float32 matrix products."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    stack = contextlib.ExitStack()
    if any(backend.fp32_precision in ("tf32", "bf16") for backend in backends):
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # torch has two interfaces to this setting, and the older raises if the newer set it.
        with contextlib.suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            stack.callback(torch.set_float32_matmul_precision, before)
        torch.set_float32_matmul_precision("highest")
    return stack


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Undo no_grad, inference mode and torch.compile, which hide operations from the engine."""
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if "torch._dynamo" in sys.modules:  # else nothing is compiled; it is slow to import
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        yield


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that dropout uses, and put their state back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if has_own_generator(device):
            stack.enter_context(drawing_from(torch.Generator(device).manual_seed(seed), device))
        yield


@contextlib.contextmanager
def alike(device: torch.device) -> Iterator[None]:
    """Make every pass inside such a block draw the same numbers, from NumPy and Python too."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with seeded(0, device):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """Keep a model from turning autocast on for itself, whose rounding would hide real faults."""
    switch: Callable[..., None] = torch.set_autocast_enabled
    return replaced(
        torch, "set_autocast_enabled", lambda *arguments: switch(*arguments[:-1], False)
    )


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value inside this block."""
    is_own, before = name in vars(owner), getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
