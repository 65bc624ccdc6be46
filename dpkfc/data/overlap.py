"""Notice a public set that is the private one in disguise. This is a net, and no proof."""

import functools
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor

from dpkfc.config.schema import Part
from dpkfc.data.medical import MIXED
from dpkfc.data.text.words import BagOfWords
from dpkfc.data.types import Data, Split
from dpkfc.engine.batches import tensors_of
from dpkfc.registry import datasets

_NAMING_OPTIONS = ("source", "config", "train_split")
_SHORTEST_TEXT = 6  # shorter ones, such as "no findings", can be equal by chance


def same_origin(public: Part, private: Part) -> bool:
    """Whether both read the same files, in whatever way."""
    ours, theirs = (datasets.options(part).model_dump() for part in (private, public))
    if ours.get("path"):
        home = _resolved(ours["path"])
        places = [
            _resolved(value) for key, value in theirs.items() if key.endswith("path") and value
        ]
        return any(place.is_relative_to(home) or home.is_relative_to(place) for place in places)
    if public.name != private.name:
        names = {public.name, private.name}
        return "medmnist_mix" in names and not names.isdisjoint(MIXED)
    return all(ours.get(key) == theirs.get(key) for key in _NAMING_OPTIONS)


def origin_of(part: Part) -> tuple[str, str]:
    """(what a user calls it, a hash of where it is read from)."""
    options = datasets.options(part).model_dump()
    if options.get("path"):
        name, place = (path := _resolved(options["path"])).name, repr(str(path))
    else:
        name = str(options.get("source") or part.name)
        place = repr([part.name, *map(options.get, _NAMING_OPTIONS)])
    return name, hashlib.sha256(place.encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=4)
def share_examples(public: Data, private: Data) -> bool:
    """A stray blank image in both is no overlap, and rows of a table can be equal by chance."""
    is_text = private.tokens or isinstance(private.probes, BagOfWords)

    def rows(split: Split) -> set[int]:
        stored = tensors_of(split.inputs)[0].contiguous().flatten(1)
        return {
            hash(row.tobytes())
            for part in stored.split(4096)
            for row in (_long(part) if is_text else part).view(torch.uint8).numpy()
        }

    ours, share = rows(private.train), 0.01 if private.pixels or is_text else 0.5
    return any(
        len(ours & theirs) > max(1, share * min(len(ours), len(theirs)))
        for theirs in map(rows, public.splits.values())
    )


def _long(texts: Tensor) -> Tensor:
    """A bag of words holds two counts in a byte."""
    parts = (texts >> 4, texts & 15) if texts.dtype == torch.uint8 else (texts,)
    return texts[(torch.cat(parts, 1) > 0).sum(1) >= _SHORTEST_TEXT]


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib's raise)
