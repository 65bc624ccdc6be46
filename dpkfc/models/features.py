"""A frozen backbone's output, computed once and cached by content."""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpkfc.data.types import Data, Split, digest
from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    Batch,
    count_examples,
    even_slices,
    joined,
    map_batch,
    take,
    tensors_of,
    to_device,
)
from dpkfc.engine.buffers import find_drifting
from dpkfc.engine.check import awakened
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.independence import check_independence, refuse_known_layers
from dpkfc.errors import UnsupportedModelError
from dpkfc.models import cache
from dpkfc.models.classifier import Classifier
from dpkfc.precondition.probes import Probes, ProbeSource, PublicData

VERSION = 1
_LENGTH_STEP = 4  # tokens


@dataclass(frozen=True, eq=False)
class Features:
    """Computes a frozen backbone's output for the head to train on, and caches it in `folder`."""

    model: Classifier
    folder: Path | None  # None computes each batch when it is needed
    device: torch.device
    autocast: torch.dtype | None
    batch_limit: int
    options: str = ""  # those that the backbone was built with

    def view(self, data: Data) -> Data:
        """Return the same data, with its rows passing through the backbone as they are fetched."""
        inputs, _ = synthetic_like(*data.example(self.device), varied=False)
        no_rows = self._forward(inputs)[:0]
        if self.folder is None:
            self._check_backbone(inputs)

        def decode(stored: Batch) -> Tensor:
            if not count_examples(stored):
                return no_rows.to(tensors_of(stored)[0].device)
            return self._forward(data.prepare(stored))

        return replace(data, pixels=None, tokens=None, probes=None, decode=decode)

    def of(self, data: Data) -> Data:
        """Replace the inputs of every split by their features, cached if there is a folder."""
        if self.folder is None:
            return self.view(data)

        @functools.cache
        def split(rows: Split) -> Split:
            if rows.origin is not None:  # so that every validation split shares one file
                whole, kept = rows.origin
                return replace(rows, inputs=take(split(whole).inputs, kept), origin=None)
            return replace(rows, inputs=self.cached(rows.inputs, data.prepare))

        splits: dict[str, Any] = {name: split(rows) for name, rows in data.splits.items()}
        return replace(data, **splits, pixels=None, tokens=None, probes=None, decode=None)

    def cached(self, stored: Batch, prepare: Callable[[Batch], Batch]) -> Tensor:
        """Compute the features of these rows, or read them from the cache if it is up to date."""
        if self.folder is None:
            return self._compute(stored, prepare)
        # A few prepared rows stand for whatever `prepare` does.
        content = digest(tensors_of(stored, prepare(take(stored, slice(8)))))
        name = hashlib.sha256(f"{VERSION} {self._identity} {content}".encode()).hexdigest()[:32]
        path = self.folder / f"{name}.npy"
        count = count_examples(stored)
        with cache.holding(path):
            found = cache.read(path, count)
            if found is None or not self._is_current(found, stored, prepare):
                where = f"{self.folder}, which holds private data and is yours alone"
                print(f"caching {count} features in {where}", file=sys.stderr)
                cache.write(path, count, self._outputs(stored, prepare))
                found = cache.read(path, count)
        assert found is not None
        return found

    @functools.cached_property
    def _identity(self) -> str:
        backbone = self.model.backbone
        return (
            f"{backbone!r}{self.options} {self.autocast} {digest(backbone.state_dict().values())}"
        )

    def _is_current(self, found: Tensor, stored: Batch, prepare: Callable[[Batch], Batch]) -> bool:
        """Recompute a few rows and compare: the file's name does not cover the backbone's code."""
        fresh = self._compute(take(stored, slice(4)), prepare).nan_to_num(0, 0, 0)
        kept, allowed = found[:4].nan_to_num(0, 0, 0), 0.1 if self.autocast else 0.01
        return kept.shape == fresh.shape and bool((kept - fresh).norm() <= allowed * fresh.norm())

    @torch.no_grad()
    def _check_backbone(self, like: Batch) -> None:
        """Check that the backbone treats each example alone; the engine sees only the head."""
        batch = synthetic_like(like, torch.zeros(0, device=self.device), varied=True)
        refuse_known_layers(self.model)
        arguments = self.model, lambda logits, _: logits.norm(dim=1), *batch
        with awakened(self.model):
            if drifting := find_drifting(*arguments):
                raise UnsupportedModelError(
                    f"the frozen backbone changes '{drifting[0]}' as it runs, so its features "
                    "cannot be cached. Train all of it."
                )
            check_independence(*arguments)

    def _compute(self, stored: Batch, prepare: Callable[[Batch], Batch]) -> Tensor:
        numbers, rows = map(torch.cat, zip(*self._outputs(stored, prepare), strict=True))
        return rows[numbers.argsort()]

    def _outputs(
        self, stored: Batch, prepare: Callable[[Batch], Batch]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for index, (numbers, inputs) in enumerate(self._batches(stored, prepare)):
            if not index:
                self._check_backbone(to_device(inputs, self.device))
            yield numbers, self._forward(inputs).cpu()

    def _batches(
        self, stored: Batch, prepare: Callable[[Batch], Batch]
    ) -> Iterator[tuple[Tensor, Batch]]:
        """Texts go with those of their own length, and without their padding."""
        everything = torch.arange(count_examples(stored))
        if not isinstance(prepare(take(stored, slice(1))), Mapping):
            for part in even_slices(len(everything), self.batch_limit):
                yield everything[part], prepare(take(stored, part))
            return
        lengths = torch.cat([_lengths(prepare(take(stored, x))) for x in everything.split(4096)])
        for length in lengths.unique().tolist():
            for rows in everything[lengths == length].split(self.batch_limit):
                inputs = prepare(take(stored, rows))
                yield rows, map_batch(lambda x, end=length: x[:, :end], inputs)  # type: ignore[misc]

    @torch.no_grad()
    def _forward(self, inputs: Batch) -> Tensor:
        with numerics.autocast(self.device, self.autocast):
            return self.model.backbone(to_device(inputs, self.device)).float()


@dataclass(frozen=True, eq=False)
class FeatureProbes:
    """Sends a source's probes through the backbone. One draw serves every refresh and seed."""

    source: ProbeSource
    features: Features

    @property
    def is_private(self) -> bool:
        """Whether the underlying source reads private rows."""
        return getattr(self.source, "is_private", False)

    def draw(self, count: int, generator: torch.Generator) -> Iterator[Probes]:
        """Yield the features of a fixed set of up to `count` probes, in random order."""
        return _pool(self, count).draw(count, generator)


@functools.lru_cache(maxsize=4)
def _pool(probes: FeatureProbes, count: int) -> PublicData:
    inputs, targets = zip(*probes.source.draw(count, torch.Generator().manual_seed(0)), strict=True)
    features = probes.features.cached(joined(inputs), lambda batch: batch)
    return PublicData(features, None if targets[0] is None else joined(targets))


def _lengths(inputs: Any) -> Tensor:
    mask = inputs["attention_mask"]
    last = (mask * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1)
    return -(-last // _LENGTH_STEP) * _LENGTH_STEP
