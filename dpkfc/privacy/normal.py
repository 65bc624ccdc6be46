"""Standard normal values from a keystream, by the Box-Muller transform.

The tails reach 6.6 deviations in float32, and 9.4 in float64.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.fusion import fused
from dpkfc.privacy.keystream import Keystream, chacha20, trial_blocks

_VALUES = 8  # in float64, from one block of ChaCha20


def integers_for(dtype: torch.dtype) -> tuple[torch.dtype, float]:
    """Return the integers of the same width as a type of float, and the bound on their size."""
    return torch.int32 if dtype == torch.float32 else torch.int64, 2.0 ** (8 * dtype.itemsize - 1)


def standard_normal(keystream: Keystream, dtype: torch.dtype, count: int) -> Tensor:
    """Draw `count` values on the CPU, from OpenSSL's keystream."""
    bits = keystream.integers(count + count % 2, integers_for(dtype)[0], torch.device("cpu"))
    points = torch.view_as_complex(bits.view(dtype).view(-1, 2))  # their memory is still in cache
    torch.complex(*_box_muller(bits[::2].to(dtype), bits[1::2].to(dtype)), out=points)
    return bits.view(dtype)[:count]


def plus_secret_normal(keystream: Keystream, values: Tensor, scale: float) -> Tensor:
    """Add float64 noise of deviation `scale` to a flat tensor on an accelerator, in one pass."""
    count = len(values)
    blocks = max(2, -(-count // _VALUES))  # a length of one would be compiled anew
    if missing := blocks * _VALUES - count:
        values = functional.pad(values, (0, missing))
    arguments = keystream.next_blocks(blocks, values.device)
    deviation = values.new_full((), scale, dtype=torch.float64)
    return torch.ops.dpkfc.plus_normal(values.view(-1, _VALUES), deviation, *arguments).view(-1)[
        :count
    ]


def plus_normal(values: Tensor, scale: Tensor, fixed: Tensor, counters: Tensor) -> Tensor:
    """Add to each row of `values`, [blocks, 8], the normal values of one block times `scale`."""
    words = chacha20(fixed, counters)
    halves = zip(words[::2], words[1::2], strict=True)
    bits = [(high.long() << 32 | low.long() & 0xFFFFFFFF).double() for low, high in halves]
    noise = [z for pair in zip(bits[::2], bits[1::2], strict=True) for z in _box_muller(*pair)]
    return torch.stack(
        [(values[:, n] + scale * z).to(values.dtype) for n, z in enumerate(noise)], 1
    )


def _box_muller(radius: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Turn two tensors of random integers, held as floats, into normal values in place."""
    span = integers_for(radius.dtype)[1]
    # radius^2 = -2 ln u, with u = |bits| / span, which is kept from zero.
    radius.mul_(1 / span).square_().add_((0.5 / span) ** 2).log_().neg_().sqrt_()
    cosine = angle.mul_(math.pi / span).cos()
    angle.sin_().mul_(radius)
    return radius.mul_(cosine), angle


@functools.cache
def kernel_for(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Compile `plus_normal` for sums of this type, and check it."""
    fixed, counters = trial_blocks()
    values = torch.linspace(-1, 1, len(counters) * _VALUES, dtype=dtype).view(-1, _VALUES).clone()
    return fused(plus_normal, (values, torch.tensor(0.7).double(), fixed, counters), device)


def _by_kernel(values: Tensor, *others: Tensor) -> Tensor:
    return kernel_for(values.device, values.dtype)(values.detach(), *others)


# As an operator of torch's, the kernel counts as one wherever operations are recorded.
_LIBRARY = torch.library.Library("dpkfc", "DEF")
_LIBRARY.define("plus_normal(Tensor values, Tensor scale, Tensor fixed, Tensor counters) -> Tensor")
_LIBRARY.impl("plus_normal", _by_kernel, "CompositeExplicitAutograd")
_LIBRARY.impl("plus_normal", lambda values, *_: torch.empty_like(values), "Meta")
