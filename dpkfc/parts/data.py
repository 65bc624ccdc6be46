"""Load the private and the public data that a config names."""

import functools
from dataclasses import replace
from pathlib import Path

import torch

from dpkfc import registry
from dpkfc.config.identity import Fingerprints
from dpkfc.config.schema import Config, Part
from dpkfc.data import Data, DataRequest
from dpkfc.engine.batches import tensors_of
from dpkfc.errors import UsageError


def load_private(config: Config) -> Data:
    return _load(
        config.dataset.model_dump_json(), config.data_root, config.split_seed, config.validation
    )


def load_public(config: Config) -> Data:
    """`public_options` go to its builder, on top of the private set's if the builder is the same."""
    same, names = config.public == config.dataset.name, registry.datasets.names()
    if config.public not in names or (same and not config.public_options):
        raise UsageError(
            f"method={config.method.name} needs public data, and public={config.public or 'null'} "
            f"{'is the private set itself' if same else 'is no data set'}. Set public to another of "
            f"{', '.join(names)}, name a file with public_options.path, or use method=dp_kfac_pink."
        )
    inherited = config.dataset.model_dump(exclude={"test_path"}) if same else {}
    part = Part(**inherited | config.public_options | {"name": config.public})
    public = _load(part.model_dump_json(), config.data_root, 0, 0.0)
    if _overlap(public, load_private(config)):
        raise UsageError(
            f"public={config.public} holds examples of the private set, which would then go "
            "unprotected. Choose a public set that is separate from it."
        )
    return public


def fingerprints(config: Config) -> Fingerprints:
    public = load_public(config).fingerprint if config.method.probes == "public" else None
    return Fingerprints(load_private(config).fingerprint, public)


@functools.lru_cache(maxsize=4)  # the points of a sweep share their data
def _load(part_json: str, root: str, split_seed: int, validation: float) -> Data:
    part = Part.model_validate_json(part_json)
    data: Data = registry.datasets.build(part, DataRequest(Path(root, part.name), split_seed))
    if validation:
        train, held_out = data.train.hold_out(validation, split_seed, "validation")
        data = replace(data, train=train, validation=held_out)
    for name, split in data.splits.items():
        if not len(split):
            remedy = "Change validation" if validation and name != "test" else "Check its files"
            raise UsageError(f"dataset={part.name} has no {name} examples. {remedy}.")
        labels = split.targets[split.targets != -100] if data.tokens else split.targets
        if labels.dtype != torch.int64 or labels.min() < 0 or labels.max() >= data.classes:
            raise UsageError(f"dataset={part.name} needs int64 labels from 0 to {data.classes - 1}")
        stored = [tuple(tensors_of(s.inputs)[0].shape[1:]) for s in (split, data.train)]
        if stored[0] != stored[1]:
            raise UsageError(
                f"dataset={part.name} has {name} examples of shape {stored[0]}, but training "
                f"examples of shape {stored[1]}. Check its files."
            )
    return data


@functools.lru_cache(maxsize=4)
def _overlap(public: Data, private: Data) -> bool:
    """Catches the private files under another name. A stray blank image in both is no overlap."""

    def rows(data: Data) -> set[int]:
        stored = tensors_of(data.train.inputs)[0].contiguous().flatten(1).view(torch.uint8)
        return {hash(row.tobytes()) for row in stored.numpy()}

    if public.shape != private.shape:
        return False
    share = 0.01 if private.pixels else 0.5  # rows of a table can be equal by chance
    ours, theirs = rows(private), rows(public)
    return len(ours & theirs) > max(1, share * min(len(ours), len(theirs)))
