"""Rows of a data set as probes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data.types import Data
from dpkfc.engine.batches import Batch, take
from dpkfc.errors import UsageError
from dpkfc.precondition.probes import Probes, draw_rows


@dataclass(frozen=True)
class PublicProbes:
    """Draws probes from a public set, at the private set's shape and scale, which are public."""

    public: Data
    private: Data

    def __post_init__(self) -> None:
        public, private = self.public, self.private
        both_images = all(data.pixels and len(data.shape) == 3 for data in (public, private))
        ours, theirs = ((data.shape, data.pixels, data.tokens) for data in (private, public))
        if not (both_images or ours == theirs):
            raise UsageError(
                f"public has examples of shape {public.shape}, which cannot be brought to the "
                f"private set's {private.shape}. Choose a public set of the same kind."
            )

    @property
    def labels_fit(self) -> bool:
        """Whether both sets have the same classes and form of targets, so public ones apply."""
        names = self.public.class_names, self.private.class_names
        both = self.public, self.private
        kinds = {(x.classes, x.objective, x.train.targets.shape[1:]) for x in both}
        return len(kinds) == 1 and (None in names or names[0] == names[1])

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield up to `count` random public rows, with their labels if those fit."""
        split = self.public.train
        for rows in draw_rows(len(split), count, generator):
            targets = split.targets[rows] if self.labels_fit else None
            yield self._adapt(take(split.inputs, rows)), targets

    def for_training(self) -> Data:
        """Return the public training rows as data that the private set's model can train on."""
        if not self.labels_fit:
            raise UsageError(
                "the public set has other classes than the private one, so one head cannot train "
                "on both. Use public_share, or train on it in a run of its own and name that as "
                "parent.path."
            )
        rows = self.public.train
        return replace(self.public, test=rows, validation=None, pixels=None, decode=self._adapt)

    def _adapt(self, inputs: Batch) -> Batch:
        source, target = self.public.pixels, self.private.pixels
        if not (source and target and isinstance(inputs, Tensor)):
            return self.public.prepare(inputs)
        if (source, self.public.shape) == (target, self.private.shape):
            return target(inputs)
        images, (channels, *size) = inputs * (target.top / source.top), self.private.shape
        if images.shape[1] != channels:
            images = images.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        return target(functional.interpolate(images, size, mode="bilinear", antialias=True))


@dataclass(frozen=True)
class OracleProbes:
    """Draws probes from the private rows, to show what ideal ones give. It voids the guarantee."""

    data: Data
    is_private = True

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield up to `count` random private rows with their targets."""
        for rows in draw_rows(len(self.data.train), count, generator):
            inputs, targets = take(self.data.train.inputs, rows), self.data.train.targets[rows]
            yield self.data.prepare(inputs), targets
