"""Inputs that can be sent through the model at no privacy cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from dpkfc.checks import require_count, require_number
from dpkfc.engine.batches import Batch, count_examples, even_slices, take
from dpkfc.errors import UsageError

# Inputs, and targets or None for uniformly random labels.
Probes: TypeAlias = tuple[Batch, Batch | None]
# Probes are drawn this many at a time, so that the physical batch size cannot change them.
_DRAW = 128


class ProbeSource(Protocol):
    """One that reads private rows must have `is_private = True`, which voids the guarantee."""

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Up to `count` probes in all, in batches, on the CPU."""


def _sizes(count: int) -> list[int]:
    return [part.stop - part.start for part in even_slices(count, _DRAW)]


def _require_shape(shape: Sequence[int]) -> None:
    if not isinstance(shape, Sequence) or not shape:
        raise UsageError(f"shape must be one example's, such as (1, 28, 28), not {shape!r}")
    for size in shape:
        require_count("each size in shape", size)


@dataclass(frozen=True)
class WhiteNoise:
    """Standard normal inputs of one example's `shape`."""

    shape: Sequence[int]

    def __post_init__(self) -> None:
        _require_shape(self.shape)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        for size in _sizes(count):
            yield torch.randn(size, *self.shape, generator=generator), None


@dataclass(frozen=True)
class PinkNoise:
    """Noise whose Fourier amplitude falls as f^-alpha, as that of natural images does.

    `shape` is (channels, *space), or (length,) for a plain signal. Each probe has the given `mean`
    and `deviation`, and is then clamped to `limits`, all in the units of the model's input.
    """

    shape: Sequence[int]
    alpha: float = 1.0
    deviation: float = 0.5
    mean: float = 0.0
    limits: tuple[float, float] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        _require_shape(self.shape)
        require_number("alpha", self.alpha, zero_allowed=True)
        require_number("deviation", self.deviation)
        if max(self._space) < 2:
            raise UsageError(f"pink noise needs at least two pixels, not shape {self.shape}")

    @property
    def _space(self) -> Sequence[int]:
        return self.shape[1:] or self.shape

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        *leading, last = space = list(self._space)
        axes = [*(torch.fft.fftfreq(size) for size in leading), torch.fft.rfftfreq(last)]
        frequency = torch.stack(torch.meshgrid(axes, indexing="ij")).norm(dim=0)
        amplitude = torch.where(frequency > 0, (frequency * max(space)) ** -self.alpha, 0)
        dims = list(range(-len(space), 0))
        for size in _sizes(count):
            white = torch.randn(size, *self.shape, generator=generator)
            pink = torch.fft.irfftn(torch.fft.rfftn(white, dim=dims) * amplitude, space, dims)
            scale = self.deviation / pink.flatten(1).std(dim=1, correction=0)
            probes = pink * scale.view(-1, *[1] * len(self.shape)) + self.mean
            yield probes.clamp_(*self.limits), None


@dataclass(frozen=True)
class RandomTokens:
    """Random texts of random length, as `input_ids` and `attention_mask`.

    Id n is drawn with weight (n + 1)^-zipf: 0 is uniform, and 1 resembles natural text if the ids
    are in order of frequency. `first` and `last` are the ids that the tokenizer puts round a text,
    if any. With `next_token`, the targets are the ids themselves, and -100 under the padding.
    """

    vocabulary: int
    length: int
    first: int | None = None
    last: int | None = None
    padding: int = 0
    next_token: bool = False
    zipf: float = 0.0

    def __post_init__(self) -> None:
        require_count("vocabulary", self.vocabulary, least=2)
        require_count("length", self.length, least=3)
        require_number("zipf", self.zipf, zero_allowed=True)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        weights = torch.arange(1, self.vocabulary + 1, dtype=torch.float64) ** -self.zipf
        for size in _sizes(count):
            ids = weights.multinomial(size * self.length, True, generator=generator).view(size, -1)
            lengths = torch.randint(3, self.length + 1, (size, 1), generator=generator)
            mask = torch.arange(self.length) < lengths
            if self.first is not None:
                ids[:, 0] = self.first
            if self.last is not None:
                ids.scatter_(1, lengths - 1, self.last)
            inputs = {"input_ids": ids.where(mask, self.padding), "attention_mask": mask.long()}
            yield inputs, ids.where(mask, -100) if self.next_token else None


@dataclass(frozen=True, eq=False)
class PublicData:
    """Rows of a public data set, ready for the model. They get no protection.

    Without `targets`, labels are drawn at random where the preconditioner needs them.
    """

    inputs: Batch
    targets: Batch | None = None

    def __post_init__(self) -> None:
        batches = [self.inputs] if self.targets is None else [self.inputs, self.targets]
        require_count("the number of public examples", count_examples(*batches))

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        for rows in draw_rows(count_examples(self.inputs), count, generator):
            yield (
                take(self.inputs, rows),
                None if self.targets is None else take(self.targets, rows),
            )


def draw_rows(available: int, count: int, generator: torch.Generator) -> list[Tensor]:
    """Batches of up to `count` distinct rows."""
    rows = torch.randperm(available, generator=generator)[:count]
    return [rows[part] for part in even_slices(len(rows), _DRAW)]
