"""The first stage: read all that a config names, as one value that the other stages are given."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dpkfc import registry
from dpkfc.data import Data, DataRequest, Split
from dpkfc.data.edits import edited
from dpkfc.data.labels import LabelDiscovery
from dpkfc.data.overlap import files_of, same_origin, share_examples
from dpkfc.data.shots import few_shot
from dpkfc.data.spelling import listing
from dpkfc.data.texts.codes import CodeDiscovery
from dpkfc.data.texts.tokens import Tokenized
from dpkfc.data.texts.words import BagOfWords, DocumentCounts
from dpkfc.data.types import Discovery, TextEncoder, digest
from dpkfc.data.weighing import WeighingDiscovery
from dpkfc.engine.batches import IGNORED, tensors_of
from dpkfc.errors import UsageError
from dpkfc.experiment.config.identity import Fingerprints
from dpkfc.experiment.config.schema import Config, Text
from dpkfc.files import expanded
from dpkfc.models.backbones import input_side
from dpkfc.options import Component

_REACHES = {"glm": 1e4, "marginals": 1e4}  # these bound a row in ways of their own


@dataclass(frozen=True)
class Cuts:
    """Says which training rows are set aside, or left out."""

    public_share: float = 0.0
    validation: float = 0.0
    shots: int | None = None
    seed: int = 0
    by_position: bool = False


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that a run reads.

    Attributes:
        source: the private data, as its builder gives it.
        data: the splits that the run trains and is scored on, with any public rows beside them.
        named_public: the set that `public` names, if the run reads it.
        words: the bag of words, if it was fitted on that set.
        pays: whether its size, its labels and any roles from another run are paid for.
        weighs: whether it finds out how far its users can weigh by their rows.
        counts: the noisy number of its units, at each site, once that is drawn.
    """

    source: Data
    data: Data
    cuts: Cuts = Cuts()
    named_public: Data | None = None
    words: BagOfWords | None = None
    pays: bool = False
    weighs: bool = False
    counts: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls, source: Data, cuts: Cuts, named: Data | None, words: BagOfWords | None = None
    ) -> "Inputs":
        """Cut the private data into its splits."""
        data, public = source, named
        if cuts.public_share:  # first, so that it is the same rows with and without validation
            kept, held = _held_out(data, "public_share", "public", cuts)
            data, public = kept, replace(data, train=held, validation=None)
        if cuts.validation:
            kept, held = _held_out(data, "validation", "validation", cuts)
            data = replace(kept, validation=held)
        if cuts.shots:
            data = few_shot(data, cuts.shots, cuts.seed)
        if named and share_examples(named, data):
            raise UsageError(
                "the public set holds examples of the private set, which would then go "
                "unprotected. Choose a public set that is separate from it."
            )
        return cls(source, replace(data, public=public) if public else data, cuts, named, words)

    @property
    def discovery(self) -> Discovery | None:
        """What has to find the roles, the labels or the users' weights, if any are open."""
        is_unpaid = self.pays and self.source.labels_unprotected
        if self.source.codes:
            return CodeDiscovery(self.source)
        others = self.source.discovery or (LabelDiscovery(self.source) if is_unpaid else None)
        return WeighingDiscovery(self.source, others) if self.weighs else others

    def with_roles(self, found: dict[str, Any] | None) -> "Inputs":
        """Encode the data by the roles that discovery has found, if it had to find any."""
        if not (discovery := self.discovery):
            return self
        source = replace(discovery.resolve(found or {}), cost=self.source.cost)
        encoded = Inputs.of(source, self.cuts, self.named_public, self.words)
        return replace(self, source=source, data=encoded.data)

    def require_roles(self, what: str) -> "Inputs":
        """Refuse a table whose roles are yet to be discovered, since `what` cannot pay for that."""
        if self.data.discovery is None:
            return self
        if not (columns := listing(self.data.discovery.columns)):
            raise UsageError(f"{what} needs each number's format, as in 'dataset.formats.age=0'.")
        raise UsageError(
            f"{what} needs a role for each column, which {columns} lack. State them, or train once "
            "and add dataset.roles=RUN_FOLDER/roles.yaml."
        )


def read(
    config: Config, *, public: bool | None = None, by_position: bool = False, frame: Any = None
) -> Inputs:
    """Read a config's data.

    Args:
        public: whether to read the public set. By default, it is read if the run needs it.
        by_position: hold rows out as the first version did, to recognise one of its runs.
        frame: Arrow's batches of a table, in place of its file.
    """
    text = _encoder(config)
    request = DataRequest(Path(str(config.data_root)), config.split_seed, text, by_position, frame)
    request = replace(request, reach=_REACHES.get(config.model.name, 1.0), side=_side(config))
    source = _load(config.dataset.reader, request, config.rgb)
    _require_suited(config, source)
    if config.shots or config.edit_path or config.parent.path:
        Inputs(source, source).require_roles("shots, parent.path or an audit's edit")
    if config.shots and source.train.users is not None:
        raise UsageError("shots chooses rows across users, and so bounds none. Leave it out.")
    shares = config.public_share, config.validation, config.shots
    cuts = Cuts(*shares, config.split_seed, by_position or config.dataset.is_benchmark)
    words = text if config.text.reads_public and isinstance(text, BagOfWords) else None
    cut = _cut if frame is None else Inputs.of  # no cache outlives a caller's frame
    inputs = cut(source, cuts, named_public(config, public), words)
    inputs = replace(inputs, pays=config.is_sensitive, weighs=_weighs(config, source))
    if config.edit_path:
        return replace(inputs, data=edited(inputs.data, Path(config.edit_path)))
    return inputs


def named_public(config: Config, is_wanted: bool | None = None) -> Data | None:
    """Load the set that `public` names, if it is wanted. By default, that is if a run reads it."""
    is_wanted = reads_public(config) if is_wanted is None else is_wanted
    if not (config.text.reads_public or (is_wanted and not config.public_share)):
        return None
    request = DataRequest(Path(str(config.data_root)), 0, _encoder(config), by_position=True)
    if (public := _load(public_part(config), replace(request, side=_side(config)))).discovery:
        raise UsageError(
            "a public table needs a role for each column, the same as the private one's. State "
            "them, or use an earlier run's with dataset.roles=RUN_FOLDER/roles.yaml."
        )
    return public


def plain_fingerprints(config: Config, inputs: Inputs) -> Fingerprints:
    """Hash the data that a run reads. Anyone can test a guess at the rows against these."""
    data, named, words = inputs.data, inputs.named_public, inputs.words
    if named and words and words.idf is not None:
        return Fingerprints(data.fingerprint, digest([words.idf])[:8] + named.fingerprint)
    public = data.public if reads_public(config) else None
    return Fingerprints(data.fingerprint, public.fingerprint if public else None)


def reads_public(config: Config) -> bool:
    """Whether a run probes with public rows, or trains on them."""
    return "public" in config.method.sources or config.trains_on_public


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
        f"{reader} needs public data, and public={config.public or 'null'} {problem}. Set public "
        f"to another of {', '.join(names)}, or name other files with public_options.path."
    )


def _side(config: Config) -> int | None:
    """Only a folder's reader asks, and the answer may take the loading of a backbone."""
    return input_side(config.model) if config.dataset.name == "image_folder" else None


def _require_suited(config: Config, source: Data) -> None:
    """Refuse the options that are for flat images with one label each."""
    has_masks = source.objective == "segmentation"
    if has_masks and config.augment.views:
        raise UsageError("augment would move the images and not their masks. Leave it out.")
    if has_masks and config.metrics:
        raise UsageError("metrics need all outputs at once, too many for masks. Leave them out.")
    if has_masks and config.sites.role != "simulation":
        raise UsageError("real sites cannot train on masks. Train at one site, or set sites.count.")
    if config.pretrain_steps and source.pixels and len(source.shape) != 3:
        raise UsageError("pretrain_steps makes flat images, and no volumes. Leave it out.")


def _weighs(config: Config, source: Data) -> bool:
    """Only a plain descent on users' mean gradients can. A model of tokens clips them all."""
    is_other = config.has_sites or config.method.fedavg or config.model.name in ("posterior", "glm")
    is_plain = config.privacy.sampling == "users" and not (is_other or config.text.tokenizer)
    is_audited = config.edit_path or config.task.name == "audit"  # canaries take no part in that
    return is_plain and source.weighing is not None and not is_audited


def _held_out(data: Data, key: str, purpose: str, cuts: Cuts) -> tuple[Data, Split]:
    share = getattr(cuts, key)
    kept, held = data.train.hold_out(share, cuts.seed, purpose, cuts.by_position)
    if not (len(kept) and len(held)):
        side = purpose if len(kept) else "train"
        raise UsageError(f"{key}={share:g} leaves no {side} examples. Change {key}.")
    return replace(data, train=kept), held


def _encoder(config: Config) -> TextEncoder:
    public = public_part(config).model_dump_json() if config.text.reads_public else None
    return _text_encoder(config.text, public, str(config.data_root))


def _load(part: Component, request: DataRequest, rgb: bool = False) -> Data:
    request, stamps = replace(request, folder=request.folder / part.name), []
    for path in files_of(part).values():
        with contextlib.suppress(OSError, ValueError):  # the reader names the fault
            status = expanded(path).stat()
            stamps.append((status.st_ino, status.st_size, status.st_mtime_ns))
    build = _build if request.frame is None else _build.__wrapped__
    return build(part.model_dump_json(), request, rgb, tuple(stamps))


# These caches let the points of a sweep share their data.
_cut = functools.lru_cache(maxsize=2)(Inputs.of)


@functools.lru_cache(maxsize=4)
def _text_encoder(text: Text, public_json: str | None, root: str) -> TextEncoder:
    if text.tokenizer:
        return Tokenized(text.tokenizer, text.length)
    if public_json is None:
        return BagOfWords(text.features)
    request = DataRequest(Path(root), 0, counts := DocumentCounts(1), by_position=True)
    _load(Component.model_validate_json(public_json), request)
    if not any(counts.texts):
        raise UsageError(f"text.words={text.words} needs a public set of texts. Change public.")
    return counts.fitted(text.features, own_vocabulary=text.words == "public")


@functools.lru_cache(maxsize=4)
def _build(part_json: str, request: DataRequest, rgb: bool, stamps: object) -> Data:
    """`stamps` change when a file does, so that it is read again."""
    part = Component.model_validate_json(part_json)
    data: Data = registry.datasets.build(part, request)
    if rgb:
        if data.pixels is None or len(data.shape) != 3:
            raise UsageError(f"rgb=true is for images, and dataset={part.name} has none")
        data = replace(data, pixels=replace(data.pixels, rgb=True))
    if not data.train:
        raise UsageError(f"dataset={part.name} has no train examples. Check its files.")
    for name, split in data.splits.items():
        labels = split.targets
        is_index = labels.dtype == torch.int64 and bool(
            ((labels >= 0) & (labels < data.classes) | (labels == IGNORED)).all()
        )
        if data.objective == "segmentation":
            if labels.dtype != torch.int8 or labels.min() < 0 or int(labels.max()) >= data.classes:
                raise UsageError(f"dataset={part.name} needs int8 masks of 0 to {data.classes - 1}")
        elif not (is_index or (labels.is_floating_point() and labels.shape[1:] == (data.classes,))):
            raise UsageError(f"dataset={part.name} needs int64 labels from 0 to {data.classes - 1}")
        stored = [tuple(tensors_of(s.inputs)[0].shape[1:]) for s in (split, data.train)]
        if stored[0] != stored[1]:
            raise UsageError(
                f"dataset={part.name} has {name} examples of shape {stored[0]}, but training "
                f"examples of shape {stored[1]}. Check its files."
            )
    return data
