"""Start from another run's weights, and carry along what its line of runs has spent."""

from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from dpkfc import registry
from dpkfc.data import Data
from dpkfc.data.overlap import origin_of
from dpkfc.data.spelling import column_name
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.accounts import concealed
from dpkfc.experiment.assembly.reading import Inputs, public_part
from dpkfc.experiment.config.identity import weights_digest
from dpkfc.experiment.config.schema import BENCHMARKS, Config
from dpkfc.experiment.runs.checkpoint import WEIGHTS
from dpkfc.experiment.runs.folder import FINISHED, RunFolder
from dpkfc.files import expanded, read_versioned, write_json
from dpkfc.models import adapters
from dpkfc.models.trainable import head_of
from dpkfc.options import Component
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.plan import History, PrivacyPlan
from dpkfc.privacy.streams import Streams

VERSION = 2
FILE = "lineage.json"
# No two of these share an example. Any other pair of data sets may.
_DISJOINT = {
    *("digits", "photo_patches", "mnist", "fashion_mnist", "cifar10", "cifar100"),
    *("imdb", "sst2", "qnli", "ag_news", "stackoverflow", "e2e"),
}


class DataUse(BaseModel):
    """One run's use of one data set."""

    run_id: str
    dataset: str
    name: str  # as `parent.other_data` has it
    marks: list[str]  # hashes of its place and content: one in common shows the same data
    releases: list[Releases] | None = None  # None if there is no guarantee
    zero_out: bool = False
    secure: bool = False
    as_public: bool = False
    public_rows: str | None = None  # a hash of those that it declared public
    shots: str | None = None  # a hash of those that it chose
    by_content: bool = False  # whether any rows were held out by their content, or by position
    user: str | None = None  # what names its unit, unless that is a row


def lineage(config: Config) -> list[DataUse]:
    """Of the parent and of the runs before it."""
    if config.parent.path is None:
        return []
    folder = _folder(config)
    result = RunFolder(folder).result()
    if result is None or result["status"] not in FINISHED:
        raise UsageError(f"parent.path={folder} is no finished run. Name the folder of one.")
    if not (folder / FILE).exists():  # what it spent cannot be composed
        name, marks = result["dataset"], [result["data_fingerprint"]]
        return [DataUse(run_id=result["run_id"], dataset=name, name=name, marks=marks)]
    try:
        uses = [DataUse(**x) for x in read_versioned(folder / FILE, VERSION)["readings"]]
        if any(use.run_id == result["run_id"] for use in uses):
            return uses
    except (KeyError, TypeError, ValidationError):
        pass
    raise UsageError(f"{folder / FILE} is damaged. Restore it, or train that run again.")


def model_of(config: Config) -> str | None:
    """Name the model that the parent trained, if there is one."""
    result = RunFolder(_folder(config)).result() if config.parent.path else None
    return result["model"] if result else None


def write_lineage(config: Config, inputs: Inputs, folder: Path, plan: PrivacyPlan | None) -> None:
    """`plan` is None for a run without a guarantee."""
    own = _own_use(config, inputs, folder.name)
    if plan:
        own.releases = list(plan.own_releases)
        own.zero_out = plan.mechanism.zero_out
    uses = [
        *(_concealed(config, x, own) for x in _earlier(config, inputs)),
        _concealed(config, own, own),
    ]
    if inputs.named_public:
        public = _use(folder.name, public_part(config), inputs.named_public)
        uses.append(public.model_copy(update={"as_public": True}))
    write_json(
        folder / FILE, {"format_version": VERSION, "readings": [r.model_dump() for r in uses]}
    )


def history(config: Config, inputs: Inputs | None) -> History:
    """What the earlier runs have spent on this run's data."""
    same = on_same_data(config, inputs)
    releases = tuple(part for use in same for part in use.releases or ())
    unit = "user" if same and same[0].user else "example"
    return History(releases, any(use.zero_out for use in same), unit)


def user_of(config: Config, inputs: Inputs) -> str | None:
    """Name what tells a run's users apart, or return None if its unit is a row."""
    if inputs.source.train.users is None:
        return None
    return column_name(config.dataset.user_column or "user")


def may_be_split_by_position(config: Config, inputs: Inputs) -> bool:
    """Whether an earlier run on this data is from a dpkfc that held rows out by position."""
    uses = on_same_data(config, inputs)
    return any(not (x.by_content or x.dataset in BENCHMARKS) for x in uses)


def on_same_data(config: Config, inputs: Inputs | None) -> list[DataUse]:
    """The earlier runs' uses of this run's data. In doubt, theirs counts as the same."""
    uses, declared = _earlier(config, inputs), config.parent.other_data
    if strays := set(declared) - {use.name for use in uses}:
        raise UsageError(
            f"parent.other_data names {min(strays)}, which no earlier run read. They read: "
            f"{', '.join(sorted({use.name for use in uses})) or 'nothing'}."
        )
    if not uses:
        return []
    assert inputs
    own = _own_use(config, inputs, "")
    uses = [_revealed(config, use, own) for use in uses]
    certain = [x for x in uses if not set(x.marks).isdisjoint(own.marks)]
    # A run on this very data has already held its public set apart from it.
    checked = {x.run_id for x in certain if not x.as_public}
    doubtful = [
        x
        for x in uses
        if x not in certain
        and not (x.as_public and x.run_id in checked)
        and (x.dataset == own.dataset or not {x.dataset, own.dataset} <= _DISJOINT)
        and x.name not in declared
    ]
    for use in (same := certain + doubtful):
        if obstacle := _obstacle(use, own):
            problem, remedy = obstacle
            if use in doubtful:
                remedy = f"If the two share no example, set 'parent.other_data=[{use.name}]'"
            raise UsageError(
                f"the earlier run {use.run_id} used {use.name}, which may hold this run's "
                f"examples, and {problem}. {remedy}."
            )
    return same


def streams_of(config: Config) -> Streams:
    """Seeded ones. A child never replays its parent's noise."""
    streams = Streams.create(config.seed)
    if config.parent.path is None:
        return streams
    identity = lineage(config)[-1].run_id
    return streams.branch(f"child of {identity} {weights_digest(config.parent.path)}")


def start_from(config: Config, model: nn.Module, choose_trainable: Callable[[], None]) -> None:
    """Load the parent's weights, and choose what trains."""
    path = _folder(config) / WEIGHTS
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{path} cannot be read ({error}). Name a finished run as parent.path."
        ) from None
    if not adapters.adapted_layers(weights):
        _load_whole(path, weights, model)
        adapters.mark_changed(model)
        choose_trainable()
        return
    theirs = RunFolder(path.parent).config()["model"].get("source")
    if theirs != dict(registry.models.options(config.model)).get("source"):
        raise UsageError(f"{path} holds adapters of another model. Set model.source={theirs}.")
    if config.trainable != "lora":
        adapters.load_weights(model, weights)
    choose_trainable()
    if config.trainable == "lora" and not adapters.continue_adapters(model, weights):
        raise UsageError(f"the adapters in {path} have another rank. Use that run's lora_rank.")


def _load_whole(path: Path, weights: dict[str, Tensor], model: nn.Module) -> None:
    """A head of another shape keeps its own initial weights."""
    own = model.state_dict()
    head = {parameter for layer in head_of(model) for parameter in layer.parameters()}
    in_head = {name for name, p in model.named_parameters(remove_duplicate=False) if p in head}
    unfit = {name for name in own if name not in weights or weights[name].shape != own[name].shape}
    if strays := sorted((unfit - in_head) | (weights.keys() - own.keys())):
        raise UsageError(
            f"the weights in {path} do not fit this model at {strays[0]}. Use that run's model "
            "and its options, on inputs of the same shape."
        )
    model.load_state_dict(weights | {name: own[name] for name in in_head if unfit})


def _earlier(config: Config, inputs: Inputs | None) -> list[DataUse]:
    """The runs before this one. Of one that only found its roles, only that cost counts."""
    uses = lineage(config)
    if not (inputs and inputs.pays and inputs.source.cost):
        return uses
    own, continued = _own_use(config, inputs, ""), {use.run_id for use in uses}
    costs = (cost for cost in inputs.source.cost if cost.run_id not in continued)
    bare = own.model_copy(update={"public_rows": None, "shots": None})
    return [bare.model_copy(update=dict(cost)) for cost in costs] + uses


def _obstacle(earlier: DataUse, own: DataUse) -> tuple[str, str] | None:
    """(why the two cannot be composed, a remedy)."""
    if earlier.releases is None:
        return "read it without a guarantee", "Start from a run that has one"
    if earlier.user != own.user:
        return f"protects each {earlier.user or 'row'}", "Give both runs the same dataset.user"
    if own.secure and not earlier.secure:
        return "drew its noise from a seed", "Train it with release=true too"
    if earlier.public_rows not in (None, own.public_rows):
        return "took rows as public that are private here", "Use its public_share and split_seed"
    if earlier.shots not in (None, own.shots):
        return "has a guarantee for its shots alone", "Use its shots, validation and split_seed"
    return None


def _use(run_id: str, part: Component, data: Data) -> DataUse:
    name, place = origin_of(part)
    return DataUse(run_id=run_id, dataset=part.name, name=name, marks=[place, data.fingerprint])


def _own_use(config: Config, inputs: Inputs, run_id: str) -> DataUse:
    own = _use(run_id, config.dataset, inputs.source)
    own.secure, own.by_content = config.release, not config.dataset.is_benchmark
    own.user = user_of(config, inputs)
    if config.public_share and inputs.data.public:
        own.public_rows = inputs.data.public.fingerprint
    if config.shots:  # before any edit of an audit's
        own.shots = Inputs.of(inputs.source, inputs.cuts, None).data.fingerprint
    return own


def _concealed(config: Config, use: DataUse, own: DataUse) -> DataUse:
    """`use`, with any hash of this run's rows as a release records it."""
    return _rehashed(use, {x: concealed(config, x) for x in _hashes_of_rows(own)})


def _revealed(config: Config, use: DataUse, own: DataUse) -> DataUse:
    """The inverse of `_concealed`."""
    if not use.secure:
        return use
    as_release = config.model_copy(update={"release": True})
    return _rehashed(use, {concealed(as_release, x): x for x in _hashes_of_rows(own)})


def _hashes_of_rows(use: DataUse) -> list[str]:
    return [x for x in (use.marks[-1], use.public_rows, use.shots) if x]


def _rehashed(use: DataUse, others: dict[str, str]) -> DataUse:
    changes = {key: others.get(x := getattr(use, key), x) for key in ("public_rows", "shots")}
    return use.model_copy(update=changes | {"marks": [others.get(x, x) for x in use.marks]})


def _folder(config: Config) -> Path:
    return expanded(str(config.parent.path))
