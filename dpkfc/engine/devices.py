"""Make a GPU behave as the CPU does: in float64, in its random numbers and in what it refuses."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# The operations whose GPU kernels assert on a bad value, by an argument's name or by their own.
_ASSERTED_ARGUMENTS = {"index", "indices", "target", "targets", "repeats"}
_ASSERTING = {"bernoulli", "multinomial", "_assert_async"}


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Tell whether a device computes in float64. Apple's GPUs do not."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def in_float64(tensor: Tensor) -> Tensor:
    """Convert a tensor to float64, on the CPU if its own device has none."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


def moved(state: Any, device: torch.device) -> Any:
    """Move every tensor in some nested containers to a device."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), state)


def has_own_generator(device: torch.device) -> bool:
    """Tell whether dropout on this device draws from another generator than the CPU's."""
    return device.type not in ("cpu", "meta")


@contextlib.contextmanager
def drawing_from(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Give a GPU's default generator this one's state inside this block."""
    backend = torch.get_device_module(device)
    before = backend.get_rng_state(device)
    backend.set_rng_state(generator.get_state(), device)
    try:
        yield
    finally:
        backend.set_rng_state(before, device)


@contextlib.contextmanager
def without_cudnn_rnns(model: nn.Module) -> Iterator[None]:
    """Turn cuDNN off for a recurrent model, as its RNNs have no backward pass in eval mode."""
    enabled = torch.backends.cudnn.enabled
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
    torch.backends.cudnn.enabled = enabled and not is_recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def drop_hub_kernels(model: nn.Module) -> None:
    """Keep a model of transformers on torch's own operations.

    On a GPU it would otherwise download kernels and run them, at each train() and eval(). They also
    hide their parameters from the engine.
    """
    for layer in model.modules():
        if vars(layer).get("_use_kernels"):  # a wrapper, such as peft's, only forwards the reads
            layer.use_kernels = False  # type: ignore[assignment]


@contextlib.contextmanager
def as_strict_as_the_cpu(device: torch.device) -> Iterator[None]:
    """Make a GPU raise the CPU's errors inside this block, and convolve in full float32.

    It is slow, and meant for passes over a few made-up examples.
    """
    with contextlib.ExitStack() as stack:
        if has_own_generator(device):
            stack.enter_context(_TryOnTheCpuFirst())
            cudnn: Any = torch.backends.cudnn
            for kind in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            # torch has two interfaces to this setting, and the older raises if the newer set it.
            with contextlib.suppress(RuntimeError):
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


class _TryOnTheCpuFirst(TorchDispatchMode):
    """An index out of range raises on the CPU. On a GPU it ends the process, or goes unnoticed."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would import dynamo, which is slow

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not types and _asserts(func):
            is_lookup = func is torch.ops.aten.embedding.default  # one column of its table will do
            own = (args[0][:, :1], *args[1:]) if is_lookup else args
            options = {key: x for key, x in kwargs.items() if key != "generator"}
            copies = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (own, options))
            with contextlib.suppress(NotImplementedError):  # the CPU lacks this kernel or type
                func(*copies[0], **copies[1])
        return func(*args, **kwargs)


@functools.cache
def _asserts(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    name, arguments = func.overloadpacket.__name__.removesuffix("_"), func._schema.arguments
    takes_values = (x.name in _ASSERTED_ARGUMENTS and "Tensor" in str(x.type) for x in arguments)
    is_checked = "backward" not in name and "sparse" not in name  # those only pass indices on
    return is_checked and (name in _ASSERTING or any(takes_values))
