"""task=analyze."""

from functools import partial
from typing import Annotated, Literal

import torch

from dpkfc.errors import UsageError
from dpkfc.experiment.analysis import studies
from dpkfc.experiment.analysis.individual import individual_epsilons
from dpkfc.experiment.analysis.planning import Landscape
from dpkfc.experiment.assembly.assemble import Assembly, assemble
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.assembly.finding import digest_of
from dpkfc.experiment.assembly.methods import build_source
from dpkfc.experiment.assembly.objective import build_loss
from dpkfc.experiment.assembly.plan import build_plan
from dpkfc.experiment.assembly.reading import Inputs, read
from dpkfc.experiment.config.compose import varied
from dpkfc.experiment.config.identity import label, settings
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import require_writable
from dpkfc.files import write_json
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.training.steps import PrivateTraining

CAVEAT = "Reads private data without noise: no privacy guarantee."
_PUBLIC_CAVEAT = "Reads public data only, and leaves any preconditioner out of the gradients."
Kind = Literal["spectrum", "tracking", "snr", "individual", "curvature", "variance"]
_PUBLIC_KINDS = ("curvature", "variance")
_SOURCES = ["public", "pink", "white"]
_METHODS = ["dp_sgd", "dp_kfac_pink", "dp_kfac_public"]


@tasks.register("analyze")
def analyze(
    config: Config,
    *,
    kind: Annotated[Kind, option("the analysis")] = "spectrum",
    sources: Annotated[list[str], option("probes to compare with the private data")] = _SOURCES,
    mismatched: Annotated[str | None, option("a second public data set")] = None,
    methods: Annotated[list[str], option("for snr", min_length=1)] = _METHODS,
    rows: Annotated[int, option("examples behind a factor or the Hessian", gt=1)] = 1024,
    widest: Annotated[int, option("wider layers are left out", gt=0)] = 4096,
    lanczos_steps: Annotated[int, option("nodes from each start", gt=0)] = 40,
    lanczos_starts: Annotated[int, option("random start vectors", gt=0)] = 2,
    trace_probes: Annotated[int, option("sign vectors behind the Hessian's trace", gt=1)] = 16,
) -> None:
    """Study a run's curvature, factors or noise, and save tables and a figure."""
    options = {key: value for key, value in locals().items() if key != "config"}
    is_public = kind in _PUBLIC_KINDS
    caveat = _PUBLIC_CAVEAT if is_public else CAVEAT
    if config.release and not is_public:
        raise UsageError(
            "task=analyze reads the data without noise, which release=true forbids. Set "
            "release=false, and guard its output as you guard the data."
        )
    if config.dry_run:
        raise UsageError("dry_run does not apply to task=analyze; fast=true gives a short one")
    if kind == "tracking" and not ({*sources} - {studies.REFERENCE} or mismatched):
        raise UsageError("task.kind=tracking has nothing to compare. Set task.sources=[pink].")
    if config.has_sites or (not is_public and _read(config).data.train.users is not None):
        raise UsageError("task=analyze studies single rows. Leave users and sites out.")
    device = choose_device(config)
    require_writable(config.sweep_folder)
    print(caveat, flush=True)
    if is_public:
        tables = _from_public(config, device, kind, rows, trace_probes)
    elif kind == "individual":
        tables = _individual(config, device)
    elif kind == "snr":
        subjects = {name: _subject(varied(config, {"method": name}), device)[0] for name in methods}
        tables = {"snr": [r for n, s in subjects.items() for r in studies.signal_to_noise(s, n)]}
    else:
        subject, assembly = _subject(config, device)
        named = _sources(config, assembly, sources, mismatched)
        if kind == "tracking":
            tables = studies.tracking(subject, named, rows, widest)
        else:
            tables = studies.spectrum(subject, named, rows, widest, lanczos_steps, lanczos_starts)

    from dpkfc.experiment.analysis import figures
    from dpkfc.experiment.report.artifacts import write_artifacts

    name = f"{kind}-{label(config)}-{digest_of(config, config.public, options)}"
    folder = config.sweep_folder / ("analyses" if is_public else "nonprivate") / name
    title = [f"{config.dataset.name}, {config.model.name}", caveat]
    write_artifacts(folder, tables, getattr(figures, kind), title)
    record = {
        "reads_private_data": not is_public,
        "analysis": options,
        "settings": settings(config),
    }
    write_json(folder / "analysis.json", {"format_version": 1} | record)
    print(f"saved to {folder}")


def _from_public(
    config: Config, device: torch.device, kind: str, rows: int, probes: int
) -> studies.Tables:
    assembly, seed = assemble(config, _read(config, public=True), device), config.seed
    if (plan := assembly.training.plan) is None:
        raise UsageError(f"task.kind={kind} is about a private run. Choose a private method.")
    public = assembly.public()
    order = torch.randperm(len(public.train), generator=torch.Generator().manual_seed(seed))
    parts = order[:rows].split(config.physical_batch_size)
    batches = [*map(public.fetcher(public.train, device), parts)]
    landscape = Landscape(assembly.training.model, build_loss(assembly.config, public), batches)
    if kind == "variance":
        if config.epsilon is None or config.privacy.name == "individual":
            raise UsageError(
                "task.kind=variance varies the batch size at a fixed epsilon. Set epsilon, and a "
                "mechanism that has batches."
            )
        assembly.warm_up()
        return {"variance": [*landscape.variances(plan, partial(_with_batches, assembly))]}
    found = {"at the start": landscape.curvature(plan, probes, seed)}
    if config.public_phase.steps or config.pretrain_steps:
        assembly.warm_up()
        found["at the switch"] = landscape.curvature(plan, probes, seed)
    return {"curvature": [{"when": when, **values} for when, values in found.items()]}


def _read(config: Config, public: bool | None = None) -> Inputs:
    return read(config, public=public).require_roles("task=analyze")


def _with_batches(assembly: Assembly, size: int) -> PrivacyPlan:
    config = assembly.config.model_copy(update={"batch_size": size, "fast": False})
    return build_plan(config, assembly.inputs)


def _individual(config: Config, device: torch.device) -> studies.Tables:
    subject, assembly = _subject(config, device)
    training, data = subject.training, assembly.data
    if not (
        config.privacy.name == "individual"
        and isinstance(training, PrivateTraining)
        and training.noise_multiplier
    ):
        raise UsageError("task.kind=individual needs privacy=individual and a method with noise")
    subject.train(lambda: None)
    names, labels = data.class_names or range(data.classes), data.train.targets
    classes = ["all"] * len(labels)
    if data.objective == "classification":
        classes = [str(names[n]) for n in labels.tolist()]
    return {"individual": individual_epsilons(training, classes)}


def _subject(config: Config, device: torch.device) -> tuple[studies.Subject, Assembly]:
    assembly = assemble(config, _read(config), device)
    data, training = assembly.prepare(), assembly.training
    fetch = data.fetcher(data.train, device)
    loss, streams = build_loss(assembly.config, data), Streams.create(config.seed)
    subject = studies.Subject(training, fetch, loss, assembly.fit, streams, config.eval_epochs)
    return subject, assembly


def _sources(
    config: Config, assembly: Assembly, names: list[str], mismatched: str | None
) -> dict[str, ProbeSource]:
    wanted = [(config, name) for name in (studies.REFERENCE, *names)]
    if mismatched:
        other = config.model_copy(update={"public": mismatched, "public_options": {}})
        wanted.append((other, "public"))
    return {
        f"public ({own.public})" if name == "public" else name: build_source(
            own, name, _read(own, name == "public").data, assembly.features
        )
        for own, name in wanted
    }
