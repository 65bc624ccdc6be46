"""Start from another run's weights, and carry along what its line of runs has spent."""

import os
from pathlib import Path

import safetensors
import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import nn

from dpkfc.config.identity import weights_digest
from dpkfc.config.schema import Config
from dpkfc.data import Data
from dpkfc.errors import UsageError
from dpkfc.files import read_versioned, write_json
from dpkfc.models.trainable import head_of
from dpkfc.parts.data import load_public, reads_public
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.plan import History, PrivacyPlan
from dpkfc.privacy.streams import Streams
from dpkfc.runs.checkpoint import WEIGHTS
from dpkfc.runs.folder import RunFolder

VERSION = 1
FILE = "lineage.json"
# No two of these share an example. Any other pair of data sets may.
_DISJOINT = {
    *("digits", "photo_patches", "mnist", "fashion_mnist", "cifar10", "cifar100"),
    *("imdb", "sst2", "qnli", "ag_news", "stackoverflow", "e2e"),
}


class Reading(BaseModel):
    """One run's use of one data set."""

    run_id: str
    dataset: str
    fingerprint: str
    releases: list[Releases] | None  # None if there is no guarantee
    zero_out: bool = False
    secure: bool = False
    public_share: float = 0.0


def lineage(config: Config) -> list[Reading]:
    """Of the parent and of the runs before it."""
    if config.parent.path is None:
        return []
    folder = _folder(config)
    result = RunFolder(folder).result()
    if result is None or result["status"] != "complete":
        raise UsageError(f"parent.path={folder} is no finished run. Name the folder of one.")
    if not (folder / FILE).exists():  # what it spent cannot be composed
        known = {"dataset": result["dataset"], "fingerprint": result["data_fingerprint"]}
        return [Reading(run_id=result["run_id"], releases=None, **known)]
    try:
        readings = [Reading(**x) for x in read_versioned(folder / FILE, VERSION)["readings"]]
        if any(reading.run_id == result["run_id"] for reading in readings):
            return readings
    except (KeyError, TypeError, ValidationError):
        pass
    raise UsageError(f"{folder / FILE} is damaged. Restore it, or train that run again.")


def write_lineage(config: Config, folder: Path, fingerprint: str, plan: PrivacyPlan | None) -> None:
    """`plan` is None for a run without a guarantee."""
    own = plan and [plan.gradient_releases(plan.schedule.steps), *filter(None, [plan.factor])]
    readings = [
        *lineage(config),
        Reading(
            run_id=folder.name,
            dataset=config.dataset.name,
            fingerprint=fingerprint,
            releases=own,
            zero_out=bool(plan and plan.mechanism.zero_out),
            secure=config.release,
            public_share=config.public_share,
        ),
    ]
    if config.public and (
        config.text.reads_public or (reads_public(config) and not config.public_share)
    ):
        known = {"dataset": config.public, "fingerprint": load_public(config).fingerprint}
        readings.append(Reading(run_id=folder.name, releases=None, **known))
    write_json(
        folder / FILE, {"format_version": VERSION, "readings": [r.model_dump() for r in readings]}
    )


def history(config: Config, data: Data) -> History:
    """What the earlier runs have spent on `data`. In doubt, their data counts as the same."""
    same = [reading for reading in lineage(config) if _may_overlap(reading, config, data)]
    for reading in same:
        if reading.releases is None:
            problem = "read it without a guarantee"
        elif config.release and not reading.secure:
            problem = "drew its noise from a seed, which release=true forbids"
        elif reading.public_share and reading.fingerprint != data.fingerprint:
            problem = "took rows as public that may be private here"
        else:
            continue
        raise UsageError(
            f"the earlier run {reading.run_id} used {reading.dataset}, which may hold this run's "
            f"examples, and {problem}. If the two share no example, set parent.other_data=true."
        )
    releases = tuple(part for reading in same for part in reading.releases or ())
    return History(releases, any(reading.zero_out for reading in same))


def streams_of(config: Config) -> Streams:
    """Seeded ones. A child never replays its parent's noise."""
    streams = Streams.create(config.seed)
    if config.parent.path is None:
        return streams
    identity = lineage(config)[-1].run_id
    return streams.branch(f"child of {identity} {weights_digest(config.parent.path)}")


def load_weights(config: Config, model: nn.Module) -> None:
    """A head of another shape keeps its own initial weights."""
    path, own = _folder(config) / WEIGHTS, model.state_dict()
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{path} cannot be read ({error}). Name a finished run as parent.path."
        ) from None
    head = {parameter for layer in head_of(model) for parameter in layer.parameters()}
    in_head = {name for name, p in model.named_parameters(remove_duplicate=False) if p in head}
    unfit = {name for name in own if name not in weights or weights[name].shape != own[name].shape}
    if strays := sorted((unfit - in_head) | (weights.keys() - own.keys())):
        raise UsageError(
            f"the weights in {path} do not fit this model at {strays[0]}. Use that run's model "
            "and its options, on inputs of the same shape."
        )
    model.load_state_dict(weights | {name: own[name] for name in in_head if unfit})


def _may_overlap(reading: Reading, config: Config, data: Data) -> bool:
    names = {reading.dataset, config.dataset.name}
    if reading.fingerprint == data.fingerprint:
        return True
    return len(names) == 1 if names <= _DISJOINT else not config.parent.other_data


def _folder(config: Config) -> Path:
    return Path(os.path.expanduser(str(config.parent.path)))  # noqa: PTH111 (pathlib's raises)
