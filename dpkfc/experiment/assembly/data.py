"""Load the private and the public data that a config names."""

import contextlib
import functools
import json
from dataclasses import replace
from pathlib import Path

import torch

from dpkfc import registry
from dpkfc.data import Data, DataRequest
from dpkfc.data.edits import edited
from dpkfc.data.overlap import files_of, same_origin, share_examples
from dpkfc.data.shots import few_shot
from dpkfc.data.spelling import listing
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.data.texts.words import BagOfWords, DocumentCounts
from dpkfc.data.types import TextEncoder, digest
from dpkfc.engine.batches import IGNORED, tensors_of
from dpkfc.errors import UsageError
from dpkfc.experiment.config.identity import Fingerprints
from dpkfc.experiment.config.schema import Config, Text
from dpkfc.files import expanded
from dpkfc.options import Component
from dpkfc.privacy.ledger.store import Ledger


def load_private(config: Config, by_position: bool = False) -> Data:
    """Load the splits that a run reads.

    `by_position` gives those of runs that must be recognised.
    """
    data, by_position = load_source(config, by_position), by_position or config.dataset.is_benchmark
    if data.discovery and (config.shots or config.edit_path or config.parent.path):
        raise needs_roles("shots, parent.path or an audit's edit", data)
    if config.shots and data.train.users is not None:
        raise UsageError("shots chooses rows across users, and so bounds none. Leave it out.")
    if config.public_share:  # first, so that it is the same rows with and without validation
        data = _divided(data, config.public_share, config.split_seed, by_position)[0]
    if config.validation:
        data = _validated(data, config.validation, config.split_seed, by_position)
    if config.shots:
        data = few_shot(data, config.shots, config.split_seed)
    return edited(data, Path(config.edit_path)) if config.edit_path else data


def needs_roles(what: str, data: Data) -> UsageError:
    """Make the error for something that cannot pay for discovery."""
    if not (columns := listing(data.discovery.columns if data.discovery else [])):
        return UsageError(f"{what} needs each number's format, as in 'dataset.formats.age=0'.")
    return UsageError(
        f"{what} needs a role for each column, which {columns} lack. State them, or train once and "
        "add dataset.roles=RUN_FOLDER/roles.yaml."
    )


def load_with_roles(config: Config) -> Data:
    """Load the private data for a task that trains in memory, and so cannot discover roles."""
    if (data := load_private(config)).discovery:
        raise needs_roles(f"task={config.task.name}", data)
    return data


def load_source(config: Config, by_position: bool = False) -> Data:
    """Load the data as its builder gives it."""
    part, text = config.dataset.reader.model_dump_json(), text_encoder(config)
    data = _load(part, config.data_root, text, config.split_seed, config.rgb, by_position)
    return _resolved(data, config._found) if data.discovery and config._found else data


@functools.lru_cache(maxsize=2)
def _resolved(data: Data, found: str) -> Data:
    assert data.discovery
    return data.discovery.resolve(json.loads(found))


def load_public(config: Config, by_position: bool = False) -> Data:
    """Load the rows that are declared public, or else the set that `public` names."""
    if config.public_share:
        data, is_benchmark = load_source(config, by_position), config.dataset.is_benchmark
        return _divided(data, config.public_share, config.split_seed, by_position or is_benchmark)[
            1
        ]
    return load_named_public(config)


def load_named_public(config: Config) -> Data:
    """Load the set that `public` names, unless it holds private rows."""
    part = public_part(config).model_dump_json()
    public = _load(part, config.data_root, text_encoder(config), by_position=True)
    if public.discovery:
        raise UsageError(
            "a public table needs a role for each column, the same as the private one's. State "
            "them, or use an earlier run's with dataset.roles=RUN_FOLDER/roles.yaml."
        )
    if share_examples(public, load_private(config)):
        raise UsageError(
            f"public={config.public} holds examples of the private set, which would then go "
            "unprotected. Choose a public set that is separate from it."
        )
    return public


def plain_fingerprints(config: Config, by_position: bool = False) -> Fingerprints:
    """Hash the data that a run reads. Anyone can test a guess at the rows against these."""
    private, text = load_private(config, by_position).fingerprint, text_encoder(config)
    if isinstance(text, BagOfWords) and text.idf is not None:
        return Fingerprints(private, digest([text.idf])[:8] + load_named_public(config).fingerprint)
    public = load_public(config, by_position).fingerprint if reads_public(config) else None
    return Fingerprints(private, public)


def concealed(config: Config, fingerprint: str) -> str:
    """Salt a fingerprint if the run is a release on anything but a benchmark."""
    is_secret = config.release and not config.dataset.is_benchmark
    return ledger_of(config).salted(fingerprint) if is_secret else fingerprint


def ledger_of(config: Config) -> Ledger:
    """Open the folder of accounts."""
    return Ledger(Path(str(config.ledger_root)))


def reads_public(config: Config) -> bool:
    """Whether a run probes with public rows, or trains on them."""
    return "public" in config.method.sources or config.trains_on_public


def public_name(config: Config) -> str:
    """Name the public data in a sentence."""
    return (
        "the rows declared public" if config.public_share else f"the public set `{config.public}`"
    )


@functools.lru_cache(maxsize=2)
def _validated(data: Data, share: float, split_seed: int, by_position: bool) -> Data:
    train, held_out = data.train.hold_out(share, split_seed, "validation", by_position)
    if not (len(train) and len(held_out)):
        name = "validation" if len(train) else "train"
        raise UsageError(f"validation={share:g} leaves no {name} examples. Change validation.")
    return replace(data, train=train, validation=held_out)


@functools.lru_cache(maxsize=2)
def _divided(
    data: Data, public_share: float, split_seed: int, by_position: bool
) -> tuple[Data, Data]:
    """(private, public)."""
    private, public = data.train.hold_out(public_share, split_seed, "public", by_position)
    if not (len(private) and len(public)):
        raise UsageError(f"public_share={public_share:g} leaves one side without rows. Change it.")
    return replace(data, train=private), replace(data, train=public, validation=None)


def public_part(config: Config) -> Component:
    """Name the public set's builder. If it is the private set's, it inherits its options."""
    names, problem = registry.datasets.names(), "is no data set"
    if config.public in names:
        same = config.public == config.dataset.name
        inherited = config.dataset.reader.model_dump(exclude={"test_path"}) if same else {}
        part = Component(**inherited | config.public_options | {"name": config.public})
        if not same_origin(part, config.dataset):
            return part
        problem = "is the private set itself, in whole or in part"
    reader = (
        "training on public data" if config.trains_on_public else f"method={config.method.name}"
    )
    if config.text.reads_public:
        reader = f"text.words={config.text.words}"
    raise UsageError(
        f"{reader} needs public data, and "
        f"public={config.public or 'null'} {problem}. Set public to another of "
        f"{', '.join(names)}, or name other files with public_options.path."
    )


def text_encoder(config: Config) -> TextEncoder:
    """Build the tokenizer or the bag of words that a config asks for."""
    public = public_part(config).model_dump_json() if config.text.reads_public else None
    return _encoder(config.text, public, config.data_root)


@functools.lru_cache(maxsize=4)
def _encoder(text: Text, public_json: str | None, root: str) -> TextEncoder:
    if text.tokenizer:
        return Tokenized(text.tokenizer, text.length)
    if public_json is None:
        return BagOfWords(text.features)
    _load(public_json, root, counts := DocumentCounts(1), by_position=True)
    if not any(counts.texts):
        raise UsageError(f"text.words={text.words} needs a public set of texts. Change public.")
    return counts.fitted(text.features, own_vocabulary=text.words == "public")


def _load(
    part_json: str,
    root: str | None,
    text: TextEncoder,
    split_seed: int = 0,
    rgb: bool = False,
    by_position: bool = False,
) -> Data:
    part, stamps = Component.model_validate_json(part_json), []
    for path in files_of(part).values():
        with contextlib.suppress(OSError, ValueError):  # the reader names the fault
            status = expanded(path).stat()
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
    request = DataRequest(Path(str(root), part.name), split_seed, text, by_position)
    return _read(part_json, request, rgb, tuple(stamps))


@functools.lru_cache(maxsize=4)  # the points of a sweep share their data
def _read(part_json: str, request: DataRequest, rgb: bool, stamps: object) -> Data:
    """`stamps` change when a file does, so that it is read again."""
    part = Component.model_validate_json(part_json)
    data: Data = registry.datasets.build(part, request)
    if rgb:
        if data.pixels is None:
            raise UsageError(f"rgb=true is for images, and dataset={part.name} has none")
        data = replace(data, pixels=replace(data.pixels, rgb=True))
    if not data.train:
        raise UsageError(f"dataset={part.name} has no train examples. Check its files.")
    for name, split in data.splits.items():
        labels = split.targets
        is_index = labels.dtype == torch.int64 and bool(
            ((labels >= 0) & (labels < data.classes) | (labels == IGNORED)).all()
        )
        if not (is_index or (labels.is_floating_point() and labels.shape[1:] == (data.classes,))):
            raise UsageError(f"dataset={part.name} needs int64 labels from 0 to {data.classes - 1}")
        stored = [tuple(tensors_of(s.inputs)[0].shape[1:]) for s in (split, data.train)]
        if stored[0] != stored[1]:
            raise UsageError(
                f"dataset={part.name} has {name} examples of shape {stored[0]}, but training "
                f"examples of shape {stored[1]}. Check its files."
            )
    return data
