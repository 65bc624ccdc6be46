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
    """Supplies the probes, synthetic or public inputs, that a preconditioner is estimated from.

    Any object with this `draw` method will do. One that reads private rows must have `is_private =
    True`, which voids the guarantee.
    """

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield up to `count` probes in all, as batches of (inputs, targets or None) on the CPU."""


def draw_sizes(count: int) -> list[int]:
    """Cut a number of probes into the batches that they are drawn in."""
    return [part.stop - part.start for part in even_slices(count, _DRAW)]


def frequencies(space: Sequence[int]) -> Tensor:
    """Compute the length of each frequency that `rfftn` gives, in cycles a value."""
    axes = [*map(torch.fft.fftfreq, space[:-1]), torch.fft.rfftfreq(space[-1])]
    return torch.stack(torch.meshgrid(axes, indexing="ij")).norm(dim=0)


def _require_shape(shape: Sequence[int]) -> None:
    if not isinstance(shape, Sequence) or not shape:
        raise UsageError(f"shape must be one example's, such as (1, 28, 28), not {shape!r}")
    for size in shape:
        require_count("each size in shape", size)


@dataclass(frozen=True)
class WhiteNoise:
    """Draws probes whose values are independent and standard normal, N(0, 1).

    Attributes:
        shape: the shape of one example, without the batch axis.

    Example:
        >>> import dpkfc, torch
        >>> inputs, targets = next(dpkfc.WhiteNoise((20,)).draw(4, torch.manual_seed(0)))
        >>> inputs.shape, targets
        (torch.Size([4, 20]), None)
    """

    shape: Sequence[int]

    def __post_init__(self) -> None:
        _require_shape(self.shape)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield `count` probes in batches, without targets."""
        for size in draw_sizes(count):
            yield torch.randn(size, *self.shape, generator=generator), None


@dataclass(frozen=True)
class PinkNoise:
    """Draws noise whose Fourier amplitude falls as f^-alpha, as that of natural images does.

    Each probe has the given `mean` and `deviation`, and is then clamped to `limits`, all in the
    units of the model's input.

    Attributes:
        shape: one example's (channels, *space), or (length,) for a plain signal.
        alpha: the exponent; 0 gives white noise, and larger values give smoother probes.
        deviation: each probe's standard deviation.
        mean: each probe's mean.
        limits: the lowest and the highest value.

    Example:
        >>> import dpkfc, torch
        >>> images, _ = next(dpkfc.PinkNoise((1, 28, 28)).draw(4, torch.manual_seed(0)))
        >>> images.shape, round(float(images[0].std()), 2)
        (torch.Size([4, 1, 28, 28]), 0.5)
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

    @property
    def amplitude(self) -> Tensor:
        """The relative size of each frequency in space."""
        cycles = frequencies(self._space) * max(self._space)
        return torch.where(cycles > 0, cycles**-self.alpha, 0)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield `count` probes in batches, without targets."""
        space, amplitude = list(self._space), self.amplitude
        dims = list(range(-len(space), 0))
        for size in draw_sizes(count):
            white = torch.randn(size, *self.shape, generator=generator)
            pink = torch.fft.irfftn(torch.fft.rfftn(white, dim=dims) * amplitude, space, dims)
            scale = self.deviation / pink.flatten(1).std(dim=1, correction=0)
            probes = pink * scale.view(-1, *[1] * len(self.shape)) + self.mean
            yield probes.clamp_(*self.limits), None


@dataclass(frozen=True)
class WithMasks:
    """Gives smooth random masks to those probes of `source` that have no targets."""

    source: ProbeSource
    classes: int

    @property
    def is_private(self) -> bool:
        """Whether the source reads private rows."""
        return getattr(self.source, "is_private", False)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield the source's probes. A position's class is the highest of as many pink noises."""
        for inputs, targets in self.source.draw(count, generator):
            if targets is None and isinstance(inputs, Tensor):
                noise = PinkNoise((self.classes, *inputs.shape[2:]), alpha=2.0)
                fields = (next(noise.draw(1, generator))[0] for _ in inputs)
                targets = torch.cat([torch.as_tensor(x).argmax(1).char() for x in fields])
            yield inputs, targets


@dataclass(frozen=True)
class RandomTokens:
    """Draws random texts of random length as probes, as `input_ids` and `attention_mask`.

    Attributes:
        vocabulary: the number of token ids.
        length: the padded length. A text has from 3 to this many tokens.
        first: the id that the tokenizer puts before a text, if any.
        last: the id that it puts after a text, if any.
        padding: the id that fills the rest of a row.
        next_token: make the targets the ids themselves, and -100 under the padding.
        zipf: id n is drawn with weight (n + 1)^-zipf. 0 is uniform, and 1 resembles natural text
            if the ids are in order of frequency.

    Example:
        >>> import dpkfc, torch
        >>> source = dpkfc.RandomTokens(vocabulary=1000, length=16, first=101, last=102)
        >>> inputs, _ = next(source.draw(2, torch.manual_seed(0)))
        >>> ids, mask = inputs.values()
        >>> mask.shape, ids[:, 0]
        (torch.Size([2, 16]), tensor([101, 101]))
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
        """Yield `count` texts in batches, with targets only if `next_token` is set."""
        weights = torch.arange(1, self.vocabulary + 1, dtype=torch.float64) ** -self.zipf
        for size in draw_sizes(count):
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
    """Draws probes from the rows of a public data set. They get no protection.

    Attributes:
        inputs: a tensor or a dict of tensors, batch first and ready for the model.
        targets: their targets. Without them, labels are drawn at random where the preconditioner
            needs any.

    Example:
        >>> import dpkfc, torch
        >>> source = dpkfc.PublicData(torch.eye(3), torch.arange(3))
        >>> inputs, targets = next(source.draw(100, torch.manual_seed(0)))
        >>> sorted(targets.tolist())  # no row is drawn twice
        [0, 1, 2]
    """

    inputs: Batch
    targets: Batch | None = None

    def __post_init__(self) -> None:
        batches = [self.inputs] if self.targets is None else [self.inputs, self.targets]
        require_count("the number of public examples", count_examples(*batches))

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield up to `count` distinct random rows in batches, with their targets if it has any."""
        for rows in draw_rows(count_examples(self.inputs), count, generator):
            targets = None if self.targets is None else take(self.targets, rows)
            yield take(self.inputs, rows), targets


def draw_rows(available: int, count: int, generator: torch.Generator) -> list[Tensor]:
    """Choose up to `count` distinct random row indices, and cut them into batches."""
    rows = torch.randperm(available, generator=generator)[:count]
    return [rows[part] for part in even_slices(len(rows), _DRAW)]
