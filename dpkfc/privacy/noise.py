"""Noise, drawn on the device that holds the sums, or on the CPU if that one has no float64."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.devices import has_float64
from dpkfc.engine.rows import join
from dpkfc.privacy.keystream import Keystream
from dpkfc.privacy.normal import integers_for, plus_secret_normal, standard_normal
from dpkfc.privacy.streams import Streams

# A step -> the weight of each numbered draw in its noise.
Mixture: TypeAlias = Callable[[int], Mapping[int, float]]
# Adds its next values, times a scale, to some flat tensors in place.
_Source: TypeAlias = Callable[[list[Tensor], float], None]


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
        draws = [(self._draw(n, device), weight) for n, weight in self.mixture(step).items()]
        # A block stays in a CPU's cache, and is modest on an accelerator.
        size = 2**24 if device.type != "cpu" else 2**17 if self.streams.secure else 2**18
        # Finer noise is rounded into the sums once, which the fused kernel sees to by itself.
        widens = self._dtype == torch.float64 and (len(draws) > 1 or device.type == "cpu")
        for pieces in _blocks(sums, size):
            block = [join(pieces).double()] if widens else pieces
            for add_draw, weight in draws:
                add_draw(block, weight * self.deviation)
            if widens:
                torch._foreach_copy_(pieces, _split_like(pieces, block[0]))

    def of_sum(self, weights: Sequence[float]) -> float:
        """Compute the deviation of a weighted sum of the steps' noise."""
        total = defaultdict[int, float](float)
        for step, weight in enumerate(weights):
            for draw, share in self.mixture(step).items():
                total[draw] += share * weight
        return self.deviation * math.hypot(*total.values())

    def variance(self, steps: range) -> float:
        """Compute the mean variance of these steps' noise."""
        squares = sum(weight**2 for step in steps for weight in self.mixture(step).values())
        return self.deviation**2 * squares / len(steps)

    @property
    def _dtype(self) -> torch.dtype:
        # Secure noise is far finer than the float32 sum that it is rounded into, which leaves no
        # gaps between possible outputs for a floating-point attack to find.
        return torch.float64 if self.streams.secure else torch.float32

    @abstractmethod
    def _draw(self, number: int, device: torch.device) -> _Source:
        """Independent values of deviation 1."""


def _blocks(sums: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Cut the sums, end to end, into lists of flat views with `size` values in all.

    So a value's noise depends on its place alone, and not on the device's size of a block.
    """
    pieces, room = list[Tensor](), size
    for total in sums:
        flat = total.view(-1)
        while len(flat) >= room:
            yield [*pieces, flat[:room]]
            flat, pieces, room = flat[room:], [], size
        if len(flat):
            pieces.append(flat)
            room -= len(flat)
    if pieces:
        yield pieces


def _adding(draw: Callable[[int], Tensor]) -> _Source:
    def add(pieces: list[Tensor], scale: float) -> None:
        noise = draw(sum(map(len, pieces)))
        torch._foreach_add_(pieces, _split_like(pieces, noise), alpha=scale)

    return add


def _add_fused(keystream: Keystream, pieces: list[Tensor], scale: float) -> None:
    noised = plus_secret_normal(keystream, join(pieces), scale)
    torch._foreach_copy_(pieces, _split_like(pieces, noised))


def _split_like(pieces: list[Tensor], flat: Tensor) -> list[Tensor]:
    return [*flat.split_with_sizes([len(piece) for piece in pieces])]


class GaussianNoise(Noise):
    """Draws Gaussian noise from ChaCha20, or from torch's generator for a seeded run on a GPU."""

    def _draw(self, number: int, device: torch.device) -> _Source:
        if device.type == "cuda" and not self.streams.secure:
            generator = torch.Generator(device).manual_seed(self.streams.seed("noise", number))
            return _adding(partial(torch.randn, generator=generator, device=device))
        keystream = self.streams.keystream("noise", number)
        if device.type == "cpu":
            return _adding(partial(standard_normal, keystream, self._dtype))
        return partial(_add_fused, keystream)


@dataclass(frozen=True, kw_only=True)
class PlrvNoise(Noise):
    """Draws Laplace noise whose rate is Gamma(k, theta), drawn anew for each coordinate."""

    k: float

    def _draw(self, number: int, device: torch.device) -> _Source:
        keystream, dtype = self.streams.keystream("noise", number), self._dtype
        integer, span = integers_for(dtype)

        def draw(count: int) -> Tensor:
            # With the rate integrated out, |z| = expm1(E / k) / theta for an exponential E.
            signed = keystream.integers(count, integer, device).to(dtype).add_(0.5)
            size = signed.abs().div_(span).log_().div_(-self.k).expm1_()
            return size.div_(plrv_spread(self.k)).copysign_(signed)

        return _adding(draw)


@dataclass(frozen=True, kw_only=True)
class QuantileNoise(Noise):
    """Draws noise of any law, by applying its quantile function to uniform values."""

    quantile: Callable[[Tensor], Tensor]

    def _draw(self, number: int, device: torch.device) -> _Source:
        keystream = self.streams.keystream("noise", number)

        def draw(count: int) -> Tensor:
            bits = keystream.integers(count, torch.int64, device) & (2**52 - 1)
            return self.quantile((bits.double() + 0.5) / 2**52)

        return _adding(draw)


def plrv_spread(k: float) -> float:
    """Compute the standard deviation of PLRV noise of shape k, times theta."""
    return math.sqrt(2 / ((k - 1) * (k - 2)))
