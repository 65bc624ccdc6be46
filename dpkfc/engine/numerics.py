"""Float32 or better for everything that the guarantee rests on."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

# Beyond this length a plain float32 dot product starts to lose small addends.
_LONG_ROW = 8192


def precise(tensor: Tensor) -> Tensor:
    """The values of a tensor, outside any graph, in float32 or better."""
    return tensor.detach().to(precise_dtype(tensor))


def precise_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def rounding_margin(tensor: Tensor) -> float:
    """A relative allowance that keeps rounding from understating a norm."""
    return 8 * torch.finfo(tensor.dtype).eps


def row_squares(rows: Tensor) -> Tensor:
    """[..., n] -> [...]. Never zero, so that an underflow cannot hide a huge cofactor."""
    if rows.shape[-1] > _LONG_ROW:
        squares = rows.square().sum(-1)
    else:
        squares = torch.linalg.vector_norm(rows, dim=-1).square()
    return squares + torch.finfo(rows.dtype).tiny


def sum_per_example(values: Tensor) -> Tensor:
    """[batch, ...] -> [batch]."""
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def runs_on_onednn(tensor: Tensor) -> bool:
    """Whether convolutions of this tensor go to oneDNN, which is fast on every make of CPU."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def autocast(
    device: torch.device, dtype: torch.dtype | None
) -> contextlib.AbstractContextManager[object]:
    """Autocast to `dtype`; with None, whatever the caller chose stays in force."""
    return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and TF32 matrix products, which would blur norms and sums."""
    with contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
        if any(backend.fp32_precision in ("tf32", "bf16") for backend in backends):
            for backend in backends:
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            # torch has two interfaces to this setting, and the older raises if the newer set it.
            with contextlib.suppress(RuntimeError):
                before = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        yield


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that dropout uses, and put their state back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
