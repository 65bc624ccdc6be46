"""Gaussian noise, drawn on the device that holds the sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dpkfc.privacy.keystream import Keystream
from dpkfc.privacy.streams import Streams


@dataclass(frozen=True)
class GaussianNoise:
    deviation: float
    streams: Streams

    def add_to(self, sums: Sequence[Tensor], step: int) -> None:
        """Add one step's noise to contiguous tensors, in place, a block at a time."""
        if not self.deviation:
            return
        device = sums[0].device
        draw = self._source(step, device)
        needed = sum(total.numel() for total in sums)
        # Equal blocks, of a size that stays in a CPU's cache or is modest on an accelerator.
        block = -(-needed // max(1, round(needed / (2**18 if device.type == "cpu" else 2**24))))
        noise = torch.empty(0)
        for total in sums:
            flat = total.view(-1)
            while len(flat):
                if not len(noise):
                    del noise  # before the next is allocated
                    noise = draw(min(block, needed))
                count = min(len(flat), len(noise))
                # With float64 noise torch adds in float64 and rounds once.
                flat[:count].add_(noise[:count], alpha=self.deviation)
                flat, noise, needed = flat[count:], noise[count:], needed - count

    def _source(self, step: int, device: torch.device) -> Callable[[int], Tensor]:
        if device.type == "cuda" and not self.streams.secure:
            generator = torch.Generator(device).manual_seed(self.streams.seed("noise", step))
            return partial(torch.randn, generator=generator, device=device)
        # Secure noise is far finer than the float32 sum that it is rounded into, which leaves no
        # gaps between possible outputs for a floating-point attack to find.
        dtype = torch.float64 if self.streams.secure else torch.float32
        return partial(standard_normal, self.streams.keystream("noise", step), dtype, device)


def standard_normal(
    keystream: Keystream, dtype: torch.dtype, device: torch.device, count: int
) -> Tensor:
    """Box-Muller. The tails reach 6.6 deviations in float32, and 9.4 in float64."""
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    span = 2.0 ** (8 * integer.itemsize - 1)
    bits = keystream.integers(count + count % 2, integer, device)
    # All in place, which keeps the block in cache. radius^2 = -2 ln u, with u = |bits| / span.
    radius, angle = (half.view(dtype).copy_(half) for half in bits.chunk(2))
    least = radius.new_full((), (0.5 / span) ** 2)
    torch.addcmul(least, radius, radius, value=span**-2, out=radius).log_().neg_().sqrt_()
    cosine = angle.mul_(math.pi / span).cos()
    angle.sin_().mul_(radius)
    radius.mul_(cosine)
    return bits.view(dtype)[:count]
