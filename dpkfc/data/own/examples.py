"""What the readers share: from labelled rows to a training and a test split."""

import warnings
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from dpkfc.data.own.storage import Array, chunks, require_within, store
from dpkfc.data.spelling import listing, quote
from dpkfc.data.types import Data, DataRequest, Split
from dpkfc.errors import UsageError
from dpkfc.registry import option

TestPath = Annotated[str | None, option("the test set, in the same form")]
TestShare = Annotated[float, option("the share held out if there is no test set", gt=0, lt=1)]


class Labels:
    """One file's labels, numbered as they first appear until all the classes are known."""

    def __init__(self, source: Path | str) -> None:
        self.source = source
        self.names: dict[str, int] = {}
        self._codes = array("i")

    def append(self, name: str) -> None:
        self._codes.append(self.names.setdefault(name, len(self.names)))
        require_within("classes", len(self.names), self.source)
        require_within("examples", len(self._codes), self.source)

    def targets(self, classes: list[str]) -> torch.Tensor:
        index = {name: place for place, name in enumerate(classes)}
        places = np.array([index[name] for name in self.names], np.int64)
        return torch.from_numpy(places[np.asarray(self._codes)])


@dataclass(frozen=True)
class Examples:
    inputs: Array
    labels: Labels

    def __post_init__(self) -> None:
        if not len(self.inputs):
            raise UsageError(f"{self.labels.source} holds no examples.")

    def split(self, classes: list[str]) -> Split:
        return Split(torch.from_numpy(self.inputs), self.labels.targets(classes))


def assemble(train: Examples, test: Examples | None, share: float, request: DataRequest) -> Data:
    classes = _classes(train.labels, test.labels if test else None)
    whole = train.split(classes)
    counts = whole.targets.bincount(minlength=len(classes)).tolist()
    if rare := [quote(name) for name, count in zip(classes, counts, strict=True) if count < 2]:
        report(
            f"{train.labels.source} has one example or none of {listing(rare)}. Check the "
            "spelling, and note that the set of labels counts as public."
        )
    if test:
        return Data(whole, test.split(classes), len(classes), class_names=tuple(classes))

    def gather(part: Split) -> Split:
        rows, shape = np.asarray(part.inputs), train.inputs.shape[1:]
        pieces = (train.inputs[rows[chunk]] for chunk in chunks(len(rows), shape))
        return Split(torch.from_numpy(store(pieces, shape, train.inputs.dtype)), part.targets)

    # Row numbers are held out, not rows, which would be copied into memory.
    numbers = Split(torch.arange(len(whole)), whole.targets)
    kept, held = numbers.hold_out(share, request.split_seed, "test")
    if not (len(kept) and len(held)):
        raise UsageError(
            f"{train.labels.source} has too few examples ({len(whole)}) for "
            f"dataset.test_share={share}. Change it, or give dataset.test_path."
        )
    return Data(gather(kept), gather(held), len(classes), class_names=tuple(classes))


def report(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _classes(train: Labels, test: Labels | None) -> list[str]:
    names = sorted({*train.names, *(test.names if test else ())})
    require_within("classes", len(names), train.source)
    if len(train.names) < 2:
        raise UsageError(
            f"every example in {train.source} has the label {quote(*train.names)}, and training "
            "needs two classes or more."
        )
    if test and test.names.keys().isdisjoint(train.names):
        raise UsageError(
            f"{test.source} has the labels {listing(sorted(test.names))}, but {train.source} has "
            f"{listing(sorted(train.names))}. Write them alike."
        )
    whole_numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return sorted(names, key=float) if whole_numbers else names
