"""A profile of the inputs: their mean, each position's spread, and their spectrum.

These are three numbers for each value of an input, so a small part of the budget measures them.
Noise with the same profile stands in for the data at every layer, and at every refresh.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dpkfc.precondition.probes import PinkNoise, Probes, draw_sizes, frequencies

_ROUNDING = 1e-9  # far above what float64 loses in a sum of squares
_RINGS = 2  # of frequencies, in an octave


class _Part(NamedTuple):
    """One of the three sums, to which an example adds a third of its squared norm of 1.

    Attributes:
        size: the root mean square to which an example's values are clipped.
    """

    size: float

    def total(self, values: Tensor, count: int) -> Tensor:
        norms, longest = values.flatten(1).norm(dim=1), self.size * math.sqrt(count)
        weights = 1 / (norms.clamp(min=longest) * math.sqrt(3) * (1 + _ROUNDING))
        is_finite = norms.isfinite()
        return torch.tensordot(weights[is_finite], values[is_finite], 1)

    def scale(self, count: int) -> float:
        """What turns a mean of such terms back into the values' units."""
        return self.size * math.sqrt(3 * count)


# The Fourier transform of real values gives only half of the spectrum.
_MEAN, _SPREAD, _SPECTRUM = _Part(1.5), _Part(1.0), _Part(0.75)


def zeros_for(shape: Sequence[int]) -> list[Tensor]:
    """Make the three sums, in float64."""
    spectrum = (*shape[:-1], shape[-1] // 2 + 1)
    return [torch.zeros(size, dtype=torch.float64) for size in (shape, shape, spectrum)]


def sum_of_inputs(inputs: Tensor) -> Tensor:
    """Sum a batch for the mean. An example that is not finite adds nothing."""
    return _MEAN.total(inputs, math.prod(inputs.shape[1:]))


def sums_of_deviations(inputs: Tensor, mean: Tensor) -> list[Tensor]:
    """Sum a batch's distances from a released mean, by position and by frequency."""
    centred, count = inputs - mean, mean.numel()
    spectra = torch.fft.rfftn(centred, dim=[*range(1, centred.ndim)], norm="ortho")
    return [_SPREAD.total(centred.abs(), count), _SPECTRUM.total(spectra.abs(), count)]


def mean_from(noisy: Tensor, noise: float, prior: PinkNoise) -> Tensor:
    """Estimate the mean from `sum_of_inputs` over the count, with `noise` in each value."""
    scale = _MEAN.scale(noisy.numel())
    return prior.mean + _smoothed(noisy * scale - prior.mean, noise * scale)


@dataclass(frozen=True)
class Profile:
    """Draws Gaussian probes with this mean, relative spread and Fourier amplitude."""

    mean: Tensor
    spread: Tensor
    amplitude: Tensor

    @classmethod
    def of(cls, mean: Tensor, noisy: Sequence[Tensor], noise: float, prior: PinkNoise) -> "Profile":
        """Estimate it from `sums_of_deviations`. Where the noise hides them, `prior` stands."""
        # A normal value's mean size is sqrt(2 / pi) of its deviation, a complex one's sqrt(pi) / 2.
        scale = _SPREAD.scale(mean.numel()) * math.sqrt(math.pi / 2)
        spread = prior.deviation + _smoothed(noisy[0] * scale - prior.deviation, noise * scale)
        spread = spread.clamp(min=1e-3 * prior.deviation)
        scale = _SPECTRUM.scale(mean.numel()) * 2 / math.sqrt(math.pi)
        pink = prior.amplitude * prior.deviation / prior.amplitude.square().mean().sqrt()
        amplitude = pink + _by_rings(noisy[1] * scale - pink, noise * scale, _rings(mean.shape))
        spread = spread / spread.square().mean().sqrt()
        return cls(mean.float(), spread.float(), amplitude.clamp(min=0).float())

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield `count` probes in batches, without targets."""
        shape, axes = self.mean.shape, [*range(1, self.mean.ndim + 1)]
        for size in draw_sizes(count):
            white = torch.fft.rfftn(torch.randn(size, *shape, generator=generator), dim=axes)
            field = torch.fft.irfftn(white * self.amplitude, shape, axes)
            yield self.mean + self.spread * field, None


def _smoothed(values: Tensor, noise: float) -> Tensor:
    """A Wiener filter: each ring of frequencies keeps the share of its power that is no noise."""
    spectrum = torch.fft.rfftn(values, norm="ortho")
    kept = _shrunk(spectrum, noise, _rings(values.shape))
    return torch.fft.irfftn(kept, values.shape, norm="ortho")


def _by_rings(amplitudes: Tensor, noise: float, rings: Tensor) -> Tensor:
    """A ring's mean is known far better than any one of its frequencies."""
    level, counts = _means(amplitudes, rings), rings.flatten().bincount()[rings]
    alone = torch.arange(level.numel()).view_as(rings)
    return _shrunk(level, noise / counts.sqrt(), alone) + _shrunk(amplitudes - level, noise, rings)


def _shrunk(values: Tensor, noise: Tensor | float, groups: Tensor) -> Tensor:
    """The mean square of n values of noise alone is seldom above 1 + 2 sqrt(2 / n) variances."""
    counts, power = groups.flatten().bincount()[groups], _means(values.abs().square(), groups)
    of_noise = noise**2 * (1 + 2 * (2 / counts).sqrt())
    return values * (1 - of_noise / power.clamp(min=1e-30)).clamp(min=0)


def _rings(shape: Sequence[int]) -> Tensor:
    """Number the frequencies of `rfftn` by their ring in space, and by that across channels."""
    space = shape[1:] or shape
    cycles = frequencies(space) * max(space)
    rings = (_RINGS * cycles.clamp(min=0.5).log2()).round().long() + _RINGS
    if len(shape) == 1:
        return rings
    return torch.stack([rings + channel * (rings.max() + 1) for channel in range(shape[0])])


def _means(values: Tensor, groups: Tensor) -> Tensor:
    flat = groups.flatten()
    return (flat.bincount(values.flatten()) / flat.bincount())[groups]
