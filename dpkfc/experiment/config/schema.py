"""The type and meaning of every key. The values are in conf/.

A key with a default here stays out of the run id at that default. A key that cannot change a
result, or can only under some settings, declares that with `affects`. Where a seed, path or
tokenizer changes the data, the data's fingerprint shows it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs.unix import Unix
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, PrivateAttr

from dpkfc.experiment.runs.options import SessionOptions, Wandb
from dpkfc.files import expanded
from dpkfc.options import Component, Node, option
from dpkfc.privacy.ledger.place import ledger_root
from dpkfc.releases.federated.options import LocalSteps, Sites

MEDICAL = (
    *("bloodmnist", "breastmnist", "chestmnist", "dermamnist", "octmnist", "organamnist"),
    *("organcmnist", "organsmnist", "pathmnist", "pneumoniamnist", "retinamnist", "tissuemnist"),
)
# Public data, on which runs are seeded by default and rows are held out by position.
BENCHMARKS = frozenset(
    {
        *("digits", "photo_patches", "mnist", "fashion_mnist", "cifar10", "cifar100"),
        *("imdb", "sst2", "qnli", "ag_news", "stackoverflow", "e2e", "dart"),
        *MEDICAL,
        *("adrenalmnist3d", "fracturemnist3d", "nodulemnist3d", "organmnist3d"),
        *("synapsemnist3d", "vesselmnist3d", "medmnist_mix", "random_images", "random_tokens"),
        *("qmnist", "flair", "docvqa"),
    }
)
_FROM_SCRATCH = "cnn", "tanh_cnn", "mlp", "tiny_vit", "small_resnet"
KRONECKERS = "kfac", "fitted_kfac", "private_kfac"
_USERS = {"qmnist": "writer", "flair": "user", "docvqa": "provider"}


Auto = Literal["auto"]


def _folder_name(name: str) -> str:
    if not name.strip() or name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
        raise ValueError("it names one folder, so use no slash and no leading dot")
    if len(name.encode()) > 200:
        raise ValueError("it names a folder, so keep it under 200 bytes")
    return name


def _absolute(path: str) -> str:
    return str(expanded(path).absolute())


def _cache_root(path: str | None) -> str:
    return _absolute(path or Unix("dpkfc").user_cache_dir)


def _data_root(path: str | None) -> str:
    return _cache_root(path or os.environ.get("DPKFC_DATA"))


def _ledger_root(path: str | None) -> str:
    return str(ledger_root(path))


def _private(config: "Config") -> bool:
    return config.method.private


def _under(*names: str, unless: Callable[["Config"], Any] = lambda config: False) -> Any:
    """Say which of our preconditioners read an option. One of a user's may read any."""
    return lambda config: (
        (name := config.method.preconditioner) not in (*KRONECKERS, "diagonal")
        or (name in names and not unless(config))
    )


def _probed_by(name: str) -> Callable[["Config"], bool]:
    """Say which of our probe sources reads an option. One of a user's may read any."""
    others = {"pink", "white", "public", "private"} - {name}
    return lambda config: not set(config.method.sources) <= others


def _reads_named_public(config: "Config") -> bool:
    if config.public_share:
        return config.text.reads_public or _probed_by("")(config)
    return config.text.reads_public or config.trains_on_public or _probed_by("public")(config)


_KRONECKER, _PINK = _under(*KRONECKERS), _probed_by("pink")
_PRIVATE_FACTOR = _under("private_kfac")


class Dataset(Component):
    """A data set's builder, and its account in the ledger."""

    budget: float | None = option(
        "the epsilon that all release runs on this data may spend together",
        gt=0,
        default=None,
        affects=False,
    )
    ledger: Annotated[str, AfterValidator(_folder_name)] | None = option(
        "an account in the ledger, which joins any that know the file",
        default=None,
        affects=False,
    )
    unrelated: bool = option(
        "it resembles a file in the ledger, but holds other people", default=False, affects=False
    )

    rows_per_user: int | None = option(
        "the most rows of one user in a step; null is 1024, or 4 if examples are sampled",
        gt=0,
        default=None,
    )

    @property
    def user_column(self) -> str | None:
        """What names the users of a file, or of a benchmark that has some."""
        return (self.model_extra or {}).get("user", _USERS.get(self.name))

    @property
    def is_benchmark(self) -> bool:
        """Whether it is one of the built-in public data sets."""
        return self.name in BENCHMARKS

    @property
    def reader(self) -> Component:
        """The builder and its options alone."""
        return Component(name=self.name, **self.model_extra or {})


class Method(Component):
    """Whether a run is private, its preconditioner and probes, and their builders' options."""

    private: bool = option("whether to clip and add noise", default=True)
    preconditioner: str | None = option(
        "kfac, fitted_kfac, private_kfac, diagonal, or one of your own", default=None
    )
    probes: str | None = option("pink, white, public, private, or your own source", default=None)
    output_probes: str | None = option("another source for the output factor", default=None)

    fedavg: bool = option("each user sends the update of local steps", default=False)

    @property
    def sources(self) -> list[str]:
        """The names of its probe sources."""
        return [source for source in (self.probes, self.output_probes) if source]

    @property
    def is_oracle(self) -> bool:
        """Whether it preconditions with the private data itself, and so has no epsilon."""
        return "private" in self.sources


class Privacy(Component):
    """The noise mechanism and its accountant."""

    accountant: Literal["pld", "rdp", "prv"] = option("how epsilon is computed")
    sampling: Literal["users", "examples"] = option(
        "with dataset.user: draw and clip users, or their rows", default="users"
    )
    k: float | None = option("the shape of PLRV noise, for plrv and tree", gt=2, default=None)
    honaker: bool = option(
        "for tree: Honaker's estimator", default=True, affects=lambda c: c.privacy.name == "tree"
    )
    bands: PositiveInt | Auto = option(
        "for banded and bisr: the steps that share a draw, or auto",
        default=16,
        affects=lambda c: c.privacy.name in ("auto", "banded", "bisr"),
    )
    share: float = option(
        "for individual: a row's budget, as a share of the steps",
        gt=0,
        le=1,
        default=0.8,
        affects=lambda c: c.privacy.name == "individual",
    )


class PublicPhase(Node):
    """Non-private training on public data, before the private steps."""

    steps: int = option("non-private steps on the public data, at first", ge=0, default=0)
    patience: int | None = option(
        "end them when held-out public loss has not fallen for this many epochs", gt=0, default=None
    )
    lr: float = option("their learning rate", gt=0, default=0.1)
    batch_size: int = option("their batch size", gt=0, default=128)
    reset: Literal["first", "both", "none"] = option(
        "the optimizer's moments that are cleared after them", default="first"
    )


class Parent(Node):
    """The finished run that this one continues."""

    path: str | None = option(
        "a finished run's folder, whose weights start this one", default=None, affects=False
    )
    other_data: list[str] = option(
        "data sets or file names of earlier runs that share no example with this one", default=[]
    )


class Kfac(Node):
    """The options that the built-in preconditioners and probes share."""

    side: Literal["input", "both"] = option(
        "precondition layers' inputs, or their outputs too", affects=_KRONECKER
    )
    exponent: float = option("gains are (eigenvalue + damping)^-exponent", ge=0)
    damping: float = option(
        "added to each eigenvalue",
        gt=0,
        affects=lambda c: c.method.preconditioner != "diagonal" or not c.kfac.diagonal_damping,
    )
    damping_mode: Literal["relative", "absolute"] = option("relative: times the mean eigenvalue")
    trace_damping: float | None = option(
        "adds this share of the eigenvalues' sum; null follows the noise",
        ge=0,
        default=None,
        affects=_KRONECKER,
    )
    diagonal_damping: float | None = option(
        "replaces damping for adadps", gt=0, affects=_under("diagonal")
    )
    rescale: bool = option("keep each layer's share of the gradient norm")
    probe_loss: Literal["sum", "mean"] = option(
        "the loss that the output factor comes from",
        affects=_under(*KRONECKERS, unless=lambda c: c.kfac.side == "input"),
    )
    probes: int = option("probes at each refresh", gt=0)
    refresh_epochs: float | None = option(
        "epochs between refreshes; null estimates once",
        gt=0,
        affects=lambda c: (c.method.preconditioner, c.trainable) != ("private_kfac", "head"),
    )
    rank: int = option("directions kept of a factor wider than 3 rank", gt=0, affects=_KRONECKER)
    alpha: float = option(
        "pink images have amplitude f^-alpha, and other grids match", ge=0, affects=_PINK
    )
    zipf: float = option(
        "token n is drawn with weight n^-zipf; 0 is uniform", ge=0, default=0.0, affects=_PINK
    )
    brightness: float | None = option(
        "pink images get this mean in [0, 1], and are clamped",
        ge=0,
        le=1,
        default=None,
        affects=_PINK,
    )
    contrast: float = option(
        "and this deviation, if brightness is set", gt=0, default=0.35, affects=_PINK
    )
    repeat: bool = option("transform the update too, after the noise", default=False)
    brake: float = option(
        "slow the update along the inputs' largest directions, by this power of their gains",
        ge=0,
        default=0.0,
        affects=_KRONECKER,
    )
    directions: int = option(
        "the width of a private factor", gt=0, default=600, affects=_PRIVATE_FACTOR
    )
    private_damping: float = option(
        "the relative damping of a private factor", gt=0, default=0.1, affects=_PRIVATE_FACTOR
    )


class Augmentation(Node):
    """Random views of each image."""

    views: int = option("random copies of an image, averaged before clipping", ge=0, default=0)
    shift: int = option("pixels that a copy may move", ge=0, default=2)
    flip: bool = option("mirror half of the copies", default=False)


class Text(Node):
    """How texts become a model's inputs."""

    tokenizer: str | None = option(
        "a name or folder; null gives a bag of words", default=None, affects=False
    )
    length: int = option("tokens kept of a text", ge=4, default=128)
    features: int = option("the width of a bag of words", gt=0, le=2**22, default=10_000)
    beams: int = option("of the search that writes texts; 1 is greedy", gt=0, default=1)
    words: Literal["hashed", "hashed_idf", "public"] = option(
        "the last two take weights, or words too, from the public set", default="hashed"
    )

    @property
    def reads_public(self) -> bool:
        """Whether the bag of words is fitted on the public set."""
        return self.tokenizer is None and self.words != "hashed"


class Config(SessionOptions):
    """Everything that a command states, composed of the components' own configs."""

    dataset: Dataset
    model: Component
    optimizer: Component
    method: Method
    privacy: Privacy = option("", affects=_private)
    launcher: Component = option("", affects=False)
    task: Component = option("", affects=False)
    audit: Component = option("", default=Component(name="mechanism"), affects=False)
    experiment: str | None = option("", default=None, affects=False)

    epsilon: float | None = option("the privacy budget", gt=0, affects=_private)
    delta: Annotated[float, Field(gt=0, lt=1)] | Auto = option(
        "the chance that the bound fails; auto is 1e-5, or less for many rows", affects=_private
    )
    noise_multiplier: float | None = option(
        "noise over clip, in place of epsilon", ge=0, affects=_private
    )
    clip: PositiveFloat | Auto = option(
        "the bound on each example's gradient norm, or auto", affects=_private
    )
    clipping: str = option("flat, automatic, or your own rule", affects=_private)
    clipping_options: dict[str, Any] = option(
        "the options of your rule", default={}, affects=_private
    )
    calibrate: bool | Auto = option(
        "pay for true probabilities after the last step; auto does so under clip=auto",
        default=False,
        affects=_private,
    )
    loss: str | None = option("plain, stretched or your own; null chooses", default=None)
    loss_options: dict[str, Any] = option("its options", default={})
    metrics: list[str] = option("further metrics of your own", default=[])
    metric_options: dict[str, Any] = option("their options", default={})
    public: str | None = option(
        "the public data set, for methods and phases that read one", affects=_reads_named_public
    )
    public_options: dict[str, Any] = option(
        "its options, such as public_options.path", default={}, affects=_reads_named_public
    )
    public_share: float = option(
        "declare this share of the training rows public, in its place", ge=0, lt=1, default=0.0
    )
    public_mix: float = option(
        "the weight of a public gradient in each private step",
        ge=0,
        lt=1,
        default=0.0,
        affects=_private,
    )
    public_phase: PublicPhase = option(
        "", default=PublicPhase(), affects=lambda c: c.public_phase.steps
    )
    parent: Parent = option("", default=Parent(), affects=lambda c: c.parent.path)

    seed: int = option("seeds the weights and, unless release=true, the batches and noise", ge=0)
    epochs: PositiveFloat | Auto = option(
        "expected passes over the data, or auto", affects=lambda c: not c.steps
    )
    steps: int | None = option("the number of steps, in place of epochs", gt=0, default=None)
    batch_size: PositiveInt | Auto | None = option(
        "expected rows or users a batch, or auto; null is all"
    )
    lr: PositiveFloat | Auto = option("the learning rate, or auto")
    lr_factor: float = option("multiplies lr, such as one that auto chose", gt=0, default=1.0)
    lr_schedule: str = option(
        "hold_then_linear, which falls to 0 over the second half; constant; or your own"
    )
    lr_schedule_options: dict[str, Any] = option("the options of your schedule", default={})
    lr_over_noise: bool = option(
        "divide lr by the noise multiplier", default=False, affects=_private
    )
    averaging: float = option("average the weights over this last share", ge=0, le=1, default=0.0)
    pretrain_steps: int = option("of contrastive training on synthetic images", ge=0, default=0)
    augment: Augmentation = option("", default=Augmentation(), affects=lambda c: c.augment.views)
    trainable: Literal["all", "head", "lora", "bias", "film"] = option("which parameters train")
    lora_rank: int = option(
        "the rank of the adapters, with trainable=lora",
        gt=0,
        affects=lambda c: c.trainable == "lora",
    )
    precision: Literal["float32", "bfloat16"] = option("of the model; norms and noise stay float32")
    engine: Literal["one_pass", "opacus"] = option(
        "opacus is a slower cross-check", affects=_private
    )

    validation: float = option("the share of training rows held out for tuning", ge=0, lt=1)
    shots: int | None = option("train on this many examples of each class", gt=0, default=None)
    rgb: bool = option("give grey images three channels", default=False)
    split_seed: int = option("seeds the choice of held-out rows", ge=0, affects=False)
    edit_path: str | None = option(
        "changes to the training rows, as task=audit writes", default=None, affects=False
    )
    kfac: Kfac = option("", affects=lambda c: c.method.preconditioner)
    text: Text = Text()
    fedavg: LocalSteps = option("", default=LocalSteps(), affects=lambda c: c.method.fedavg)
    sites: Sites = option("", default=Sites(), affects=lambda c: c.has_sites)

    device: str = option("auto, cpu, cuda, cuda:N or mps", affects=False)
    physical_batch_size: int = option("the most examples in memory at once", gt=0, affects=False)
    name: Annotated[str, AfterValidator(_folder_name)] = option(
        "groups runs in one folder and in W&B", affects=False
    )
    output_root: Annotated[str, AfterValidator(_absolute)] = option(
        "where runs are kept", min_length=1, affects=False
    )
    data_root: Annotated[str | None, AfterValidator(_data_root)] = option(
        "where data sets are kept; null is $DPKFC_DATA, else the cache folder", affects=False
    )
    cache_root: Annotated[str | None, AfterValidator(_cache_root)] = option(
        "for features of private data, and calibrations; null is the cache folder", affects=False
    )
    ledger_root: Annotated[str | None, AfterValidator(_ledger_root)] = option(
        "where data sets' budgets are kept; null is $DPKFC_LEDGERS, else your state folder",
        default=None,
        validate_default=True,
        affects=False,
    )
    rerun: bool = option("set this run's folder aside and start anew", affects=False)
    dry_run: bool = option("validate and list the runs, and start none", affects=False)
    plugins: dict[str, str] = option(
        "modules that register your own parts, as plugins.LABEL=MODULE", default={}, affects=False
    )
    wandb: Wandb = option("", affects=False)

    _origin: Any = PrivateAttr(default=None)  # set by the composer, for `varied`
    _command: list[str] = PrivateAttr(default=[])  # its arguments, as they were typed
    _stated: frozenset[str] = PrivateAttr(default=frozenset())  # the keys that are no defaults
    _stored_id: str = PrivateAttr(default="")  # of the release whose settings these are

    @property
    def trains_on_public(self) -> bool:
        """Whether public rows are trained on, before or beside the private ones."""
        return bool(self.public_phase.steps or (self.public_mix and self.method.private))

    @property
    def is_convex(self) -> bool:
        """Whether it trains a linear model, or one on a table that is treated as such."""
        is_on_columns = self.dataset.name == "csv" and self.text.tokenizer is None
        return self.trainable == "head" or self.model.name == "logreg" or is_on_columns

    @property
    def is_from_scratch(self) -> bool:
        """Whether it trains one of the built-in classifiers of grids, from random weights."""
        is_whole = self.trainable == "all" and not (self.parent.path or self.is_convex)
        return is_whole and self.model.name in _FROM_SCRATCH

    @property
    def is_sensitive(self) -> bool:
        """Whether it is a release on anything but a benchmark, so that nothing is free."""
        return self.release and not self.dataset.is_benchmark

    @property
    def has_sites(self) -> bool:
        """Whether it trains across sites, real or simulated."""
        is_stated = self.sites.count or (self.dataset.model_extra or {}).get("site")
        return bool(is_stated) or self.sites.role != "simulation"

    @property
    def sweep_folder(self) -> Path:
        """The folder of all runs of this name."""
        return Path(self.output_root, self.name)
