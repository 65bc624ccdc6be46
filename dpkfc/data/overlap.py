"""Notice a public set that is the private one in disguise. This is a net, and no proof."""

import hashlib
import math
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dpkfc.data.benchmarks.medical import MIXED
from dpkfc.data.holdout import Keys, keys_of_rows
from dpkfc.data.texts.words import BagOfWords
from dpkfc.data.types import Data, Split
from dpkfc.engine.batches import tensors_of
from dpkfc.options import Component, names_file
from dpkfc.registry import datasets

_NAMING_OPTIONS = ("source", "config", "train_split")
_SHORTEST_TEXT = 6  # shorter ones, such as "no findings", can be equal by chance


def files_of(part: Component) -> dict[str, str]:
    """List the paths that a data set's options name."""
    options, fields = datasets.options(part), datasets.schema(part.name).model_fields
    return {name: str(path) for name, path in options if path and names_file(name, fields[name])}


def same_origin(public: Component, private: Component) -> bool:
    """Whether both read the same files, in whatever way."""
    ours, theirs = (datasets.options(part).model_dump() for part in (private, public))
    if ours.get("path"):
        home = _resolved(ours["path"])
        places = map(_resolved, files_of(public).values())
        return any(place.is_relative_to(home) or home.is_relative_to(place) for place in places)
    if public.name != private.name:
        names = {public.name, private.name}
        is_mixed = "medmnist_mix" in names and not names.isdisjoint(MIXED)
        return is_mixed or names == {"mnist", "qmnist"}
    return all(ours.get(key) == theirs.get(key) for key in _NAMING_OPTIONS)


def origin_of(part: Component) -> tuple[str, str]:
    """(what a user calls it, a hash of where it is read from)."""
    options = datasets.options(part).model_dump()
    if options.get("path"):
        return place_of_file(options["path"])
    place = [part.name, *map(options.get, _NAMING_OPTIONS)]
    return str(options.get("source") or part.name), _hashed(place)


def place_of_file(path: str) -> tuple[str, str]:
    """`origin_of` for a file or a folder."""
    return _resolved(path).name, _hashed(str(_resolved(path)))


def _hashed(place: object) -> str:
    return hashlib.sha256(repr(place).encode()).hexdigest()[:16]


def share_examples(public: Data, private: Data) -> bool:
    """Whether more public rows equal private ones than chance explains. A few draw a warning."""
    is_text = private.tokens or isinstance(private.encoder, BagOfWords)

    def rows(split: Split) -> Keys:
        stored = tensors_of(split.inputs)[0]
        parts = (_long(part) if is_text else part for part in stored.split(4096))
        return np.concatenate([keys_of_rows([part]) for part in parts])

    ours, counts = np.unique(rows(private.train), return_counts=True)
    # Good-Turing: a fresh row equals a private one as often as those equal each other.
    chance, equal = 1 - (counts == 1).sum() / max(1, counts.sum()), 0
    for theirs in map(rows, public.splits.values()):
        matches, expected = int(np.isin(theirs, ours).sum()), chance * len(theirs)
        distinct, smaller = (
            len(np.intersect1d(theirs, ours)),
            min(len(ours), len(np.unique(theirs))),
        )
        beyond_chance = private.pixels or is_text or matches > expected + 4 * math.sqrt(expected)
        if distinct > max(1, (0.01 if beyond_chance else 0.5) * smaller):
            return True
        equal += matches
    if equal:
        warnings.warn(
            f"{equal:,} rows of the public set equal private rows. That can be chance, but any "
            "that are the same people have no protection: remove those from the public set.",
            stacklevel=2,
        )
    return False


def repeats_training_rows(data: Data) -> bool:
    """Whether many more test rows equal training rows than those equal each other."""
    if not data.test:
        return False
    ours, counts = np.unique(data.train.content_keys(), return_counts=True)
    expected = (1 - (counts == 1).sum() / counts.sum()) * len(data.test)
    matches = np.isin(data.test.content_keys(), ours).sum()
    return bool(matches > expected + 5 * math.sqrt(expected) + 5 + 0.01 * len(data.test))


def _long(texts: Tensor) -> Tensor:
    """A bag of words holds two counts in a byte."""
    parts = (texts >> 4, texts & 15) if texts.dtype == torch.uint8 else (texts,)
    return texts[(torch.cat(parts, 1) > 0).sum(1) >= _SHORTEST_TEXT]


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib's raise)
