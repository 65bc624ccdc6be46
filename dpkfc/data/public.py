"""Rows of a data set as probes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data.types import Data
from dpkfc.engine.batches import Batch, take
from dpkfc.errors import UsageError
from dpkfc.precondition.probes import Probes, draw_rows


@dataclass(frozen=True)
class PublicProbes:
    """A public set, brought to the private set's shape and scale, which are public too."""

    public: Data
    private: Data

    def __post_init__(self) -> None:
        public, private = self.public, self.private
        both_images = public.pixels and private.pixels
        alike = (public.shape, public.pixels, public.tokens) == (
            private.shape,
            private.pixels,
            private.tokens,
        )
        if not (both_images or alike):
            raise UsageError(
                f"public has examples of shape {public.shape}, which cannot be brought to the "
                f"private set's {private.shape}. Choose a public set of the same kind."
            )

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        split = self.public.train
        names = self.public.class_names, self.private.class_names
        kinds = {(data.classes, data.train.targets.ndim) for data in (self.public, self.private)}
        labels_fit = len(kinds) == 1 and (None in names or names[0] == names[1])
        for rows in draw_rows(len(split), count, generator):
            yield self._adapt(take(split.inputs, rows)), split.targets[rows] if labels_fit else None

    def _adapt(self, inputs: Batch) -> Batch:
        source, target = self.public.pixels, self.private.pixels
        if not (source and target and isinstance(inputs, Tensor)):
            return self.public.prepare(inputs)
        images, (channels, *size) = inputs * (target.top / source.top), self.private.shape
        if images.shape[1] != channels:
            images = images.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        return target(functional.interpolate(images, size, mode="bilinear", antialias=True))


@dataclass(frozen=True)
class OracleProbes:
    """The private rows themselves: what ideal probes would give, at the price of the guarantee."""

    data: Data
    is_private = True

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        for rows in draw_rows(len(self.data.train), count, generator):
            inputs, targets = take(self.data.train.inputs, rows), self.data.train.targets[rows]
            yield self.data.prepare(inputs), targets
