"""Noise, drawn on the device that holds the sums, or on the CPU if that one has no float64."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.devices import has_float64
from dpkfc.kernels import loops
from dpkfc.privacy.keystream import Keystream
from dpkfc.privacy.streams import Streams

# A step -> the weight of each numbered draw in its noise.
Mixture: TypeAlias = Callable[[int], Mapping[int, float]]
_Source: TypeAlias = Callable[[int], Tensor]  # a count -> the next values


def independent(step: int) -> dict[int, float]:
    """Give each step one draw of its own, which is the mixture of uncorrelated noise."""
    return {step: 1.0}


@dataclass(frozen=True)
class Noise(ABC):
    """Adds noise to sums, as a weighted mixture of independent draws for each step.

    A draw that several steps share is made again from its stream, so nothing is kept.
    """

    deviation: float  # of one draw
    streams: Streams
    mixture: Mixture = independent

    def add_to(self, sums: Sequence[Tensor], step: int) -> None:
        """Add one step's noise to contiguous tensors, in place, a block at a time."""
        if not self.deviation:
            return
        device = sums[0].device
        if not has_float64(device):
            self.add_to(copies := [total.cpu() for total in sums], step)
            for total, noised in zip(sums, copies, strict=True):
                total.copy_(noised)
            return
        draw = self._source(step, device)
        needed = sum(total.numel() for total in sums)
        # Equal blocks, of a size that stays in a CPU's cache or is modest on an accelerator.
        size = 2**24 if device.type != "cpu" else 2**17 if self.streams.secure else 2**18
        block = -(-needed // max(1, round(needed / size)))
        noise = torch.empty(0)
        for total in sums:
            flat = total.view(-1)
            while len(flat):
                if not len(noise):
                    del noise  # before the next is allocated
                    noise = draw(min(block, needed))
                count = min(len(flat), len(noise))
                loops.add_noise(flat[:count], noise[:count], self.deviation)
                flat, noise, needed = flat[count:], noise[count:], needed - count

    def _source(self, step: int, device: torch.device) -> _Source:
        parts = [(self._draw(n, device), weight) for n, weight in self.mixture(step).items()]

        def mixed(count: int) -> Tensor:
            (first, weight), *others = parts
            total = first(count) if weight == 1 else first(count).mul_(weight)
            for other, weight in others:
                total.add_(other(count), alpha=weight)
            return total

        return mixed

    @property
    def _dtype(self) -> torch.dtype:
        # Secure noise is far finer than the float32 sum that it is rounded into, which leaves no
        # gaps between possible outputs for a floating-point attack to find.
        return torch.float64 if self.streams.secure else torch.float32

    @abstractmethod
    def _draw(self, number: int, device: torch.device) -> _Source:
        """Independent values of deviation 1."""


class GaussianNoise(Noise):
    """Draws Gaussian noise from ChaCha20, or from torch's generator for a seeded run on a GPU."""

    def _draw(self, number: int, device: torch.device) -> _Source:
        if device.type == "cuda" and not self.streams.secure:
            generator = torch.Generator(device).manual_seed(self.streams.seed("noise", number))
            return partial(torch.randn, generator=generator, device=device)
        return partial(
            standard_normal, self.streams.keystream("noise", number), self._dtype, device
        )


@dataclass(frozen=True, kw_only=True)
class PlrvNoise(Noise):
    """Draws Laplace noise whose rate is Gamma(k, theta), drawn anew for each coordinate."""

    k: float

    def _draw(self, number: int, device: torch.device) -> _Source:
        keystream, dtype = self.streams.keystream("noise", number), self._dtype
        integer, span = _integers_for(dtype)

        def draw(count: int) -> Tensor:
            # With the rate integrated out, |z| = expm1(E / k) / theta for an exponential E.
            signed = keystream.integers(count, integer, device).to(dtype).add_(0.5)
            size = signed.abs().div_(span).log_().div_(-self.k).expm1_()
            return size.div_(plrv_spread(self.k)).copysign_(signed)

        return draw


@dataclass(frozen=True, kw_only=True)
class QuantileNoise(Noise):
    """Draws noise of any law, by applying its quantile function to uniform values."""

    quantile: Callable[[Tensor], Tensor]

    def _draw(self, number: int, device: torch.device) -> _Source:
        keystream = self.streams.keystream("noise", number)

        def draw(count: int) -> Tensor:
            bits = keystream.integers(count, torch.int64, device) & (2**52 - 1)
            return self.quantile((bits.double() + 0.5) / 2**52)

        return draw


def plrv_spread(k: float) -> float:
    """Compute the standard deviation of PLRV noise of shape k, times theta."""
    return math.sqrt(2 / ((k - 1) * (k - 2)))


def _integers_for(dtype: torch.dtype) -> tuple[torch.dtype, float]:
    """Those of the same width, and the bound on their size."""
    return torch.int32 if dtype == torch.float32 else torch.int64, 2.0 ** (8 * dtype.itemsize - 1)


def standard_normal(
    keystream: Keystream, dtype: torch.dtype, device: torch.device, count: int
) -> Tensor:
    """Draw `count` standard normal values from a keystream, by the Box-Muller transform.

    The tails reach 6.6 deviations in float32, and 9.4 in float64.
    """
    integer, span = _integers_for(dtype)
    bits = keystream.integers(count + count % 2, integer, device)
    if (values := loops.box_muller(bits, dtype)) is not None:
        return values[:count]
    # All in place, which keeps the block in cache. radius^2 = -2 ln u, with u = |bits| / span.
    radius, angle = (half.view(dtype).copy_(half) for half in bits.chunk(2))
    least = radius.new_full((), (0.5 / span) ** 2)
    torch.addcmul(least, radius, radius, value=span**-2, out=radius).log_().neg_().sqrt_()
    cosine = angle.mul_(math.pi / span).cos()
    angle.sin_().mul_(radius)
    radius.mul_(cosine)
    return bits.view(dtype)[:count]
