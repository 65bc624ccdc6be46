"""task=analyze."""

import hashlib
import json
from functools import partial
from typing import Annotated, Literal

import torch

from dpkfc.analysis import studies
from dpkfc.config.compose import varied
from dpkfc.config.identity import label, run_id, settings
from dpkfc.config.schema import Config
from dpkfc.errors import UsageError
from dpkfc.files import write_json
from dpkfc.parts.assemble import Assembly, assemble, choose_device
from dpkfc.parts.data import fingerprints, load_private
from dpkfc.parts.methods import build_source
from dpkfc.parts.rehearsal import rehearse
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.runs.folder import require_writable

CAVEAT = "Reads private data without noise: no privacy guarantee."
_SOURCES = ["public", "pink", "white"]
_METHODS = ["dp_sgd", "dp_kfac_pink", "dp_kfac_public"]


@tasks.register("analyze")
def analyze(
    config: Config,
    *,
    kind: Annotated[Literal["spectrum", "tracking", "snr"], option("the analysis")] = "spectrum",
    sources: Annotated[list[str], option("probes to compare with the private data")] = _SOURCES,
    mismatched: Annotated[str | None, option("a second public data set")] = None,
    methods: Annotated[list[str], option("for snr", min_length=1)] = _METHODS,
    rows: Annotated[int, option("examples behind a factor or the Hessian", gt=1)] = 1024,
    widest: Annotated[int, option("wider layers are left out", gt=0)] = 4096,
    lanczos_steps: Annotated[int, option("nodes from each start", gt=0)] = 40,
    lanczos_starts: Annotated[int, option("random start vectors", gt=0)] = 2,
) -> None:
    options = {key: value for key, value in locals().items() if key != "config"}
    if config.release:
        raise UsageError(
            "task=analyze reads the data without noise, which release=true forbids. Set "
            "release=false, and guard its output as you guard the data."
        )
    if config.dry_run:
        raise UsageError("dry_run does not apply to task=analyze; fast=true gives a short one")
    if kind == "tracking" and not ({*sources} - {studies.REFERENCE} or mismatched):
        raise UsageError("task.kind=tracking has nothing to compare. Set task.sources=[pink].")
    device = choose_device(config)
    require_writable(config.sweep_folder)
    print(CAVEAT, flush=True)
    if kind == "snr":
        subjects = {name: _subject(varied(config, {"method": name}), device)[0] for name in methods}
        tables = {"snr": [r for n, s in subjects.items() for r in studies.signal_to_noise(s, n)]}
    else:
        subject, assembly = _subject(config, device)
        named = _sources(config, assembly, sources, mismatched)
        if kind == "tracking":
            tables = studies.tracking(subject, named, rows, widest)
        else:
            tables = studies.spectrum(subject, named, rows, widest, lanczos_steps, lanczos_starts)

    from dpkfc.analysis.figures import DRAW
    from dpkfc.report.exhibit import write_exhibit

    about = json.dumps([run_id(config, fingerprints(config)), config.public, options])
    name = f"{kind}-{label(config)}-{hashlib.sha256(about.encode()).hexdigest()[:10]}"
    folder = config.sweep_folder / "nonprivate" / name
    write_exhibit(
        folder, tables, DRAW[kind], [f"{config.dataset.name}, {config.model.name}", CAVEAT]
    )
    record = {"reads_private_data": True, "analysis": options, "settings": settings(config)}
    write_json(folder / "analysis.json", {"format_version": 1} | record)
    print(f"saved to {folder}")


def _subject(config: Config, device: torch.device) -> tuple[studies.Subject, Assembly]:
    assembly = assemble(config, load_private(config), device)
    data, training = assembly.prepare(), assembly.training
    fetch = data.fetcher(data.train, device)
    train = partial(rehearse, config, training, fetch)
    streams = Streams.create(config.seed)
    return studies.Subject(training, fetch, train, streams, config.physical_batch_size), assembly


def _sources(
    config: Config, assembly: Assembly, names: list[str], mismatched: str | None
) -> dict[str, ProbeSource]:
    wanted = [(config, name) for name in (studies.REFERENCE, *names)]
    if mismatched:
        other = config.model_copy(update={"public": mismatched, "public_options": {}})
        wanted.append((other, "public"))
    return {
        f"public ({own.public})" if name == "public" else name: build_source(
            own, name, assembly.data, assembly.features
        )
        for own, name in wanted
    }
