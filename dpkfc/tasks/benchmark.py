"""task=benchmark."""

from dataclasses import asdict, replace
from functools import partial
from statistics import median
from typing import Annotated, Literal

import torch
from torch import nn

from dpkfc.engine.examples import synthetic_like
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import build_model
from dpkfc.experiment.assembly.devices import choose_device
from dpkfc.experiment.assembly.objective import autocast_of, build_loss
from dpkfc.experiment.assembly.plan import size_of_run
from dpkfc.experiment.assembly.reading import Inputs, read
from dpkfc.experiment.assembly.training import build_training
from dpkfc.experiment.benchmark.device import check_device
from dpkfc.experiment.benchmark.timing import Measurement, measure
from dpkfc.experiment.benchmark.trainers import (
    PEERS,
    Trainer,
    fastdp_trainer,
    opacus_trainer,
    our_trainer,
)
from dpkfc.experiment.config.identity import settings
from dpkfc.experiment.config.schema import Config, Method
from dpkfc.experiment.runs.folder import require_writable, timestamp
from dpkfc.experiment.runs.progress import describe_device
from dpkfc.files import write_json, writing
from dpkfc.privacy.streams import Streams
from dpkfc.registry import option, tasks
from dpkfc.terminal import print_table

_METHODS: dict[str, tuple[str | None, str | None]] = {  # (preconditioner, probes)
    **dict.fromkeys(("nonprivate", "dp_sgd", *PEERS), (None, None)),
    **dict.fromkeys(("dp_kfac_pink", "dp_kfac_pink_release"), ("kfac", "pink")),
    "dp_kfac_noise": ("kfac", "white"),
    "dp_kfac_public": ("kfac", "public"),
    "adadps": ("diagonal", "public"),
}
_DEFAULT = ["dp_sgd", "dp_kfac_pink", "dp_kfac_pink_release", "opacus_ghost", "opacus_hooks"]


@tasks.register("benchmark")
def benchmark(
    config: Config,
    *,
    steps: Annotated[int, option("timed steps of each contender in a run", gt=0)] = 20,
    runs: Annotated[int, option("each with fresh models", gt=0)] = 5,
    contenders: Annotated[list[str], option("beside nonprivate")] = _DEFAULT,
    memory: Annotated[bool, option("measure peak memory too")] = True,
    memory_format: Annotated[
        Literal["best", "channels_last", "contiguous"], option("best tries both")
    ] = "best",
) -> None:
    """Check the device, and measure each contender's step and memory against plain training."""
    if unknown := [name for name in contenders if name not in _METHODS]:
        raise UsageError(f"task.contenders has {unknown[0]}; choose from {', '.join(_METHODS)}")
    if config.clip == "auto":  # the work is the same at any
        config = config.model_copy(update={"clip": 1.0})
    if config.dry_run:
        raise UsageError("dry_run does not apply to task=benchmark; fast=true gives a short one")
    device = choose_device(config)
    require_writable(config.sweep_folder)
    public = any(_METHODS[name][1] == "public" for name in contenders)
    inputs = read(config, public=public).require_roles("task=benchmark")
    inputs = replace(inputs, data=(data := inputs.data.resident(device)))
    _, batch_size, epochs = size_of_run(config.model_copy(update={"fast": False}), data.train.units)
    sized = {"batch_size": batch_size, "epochs": float(epochs), "steps": None}
    config = config.model_copy(update=sized)
    if config.has_sites or (data.train.users is not None and set(contenders) & set(PEERS)):
        raise UsageError(
            "task=benchmark times no sites, and the peers clip no users. Leave those out, as in "
            "'task.contenders=[dp_sgd,dp_kfac_pink]'."
        )
    hardware = describe_device(device)
    print(
        f"{config.model.name}, batches of {batch_size} from {data.train.units}, "
        f"torch {torch.__version__}, {hardware}",
        flush=True,
    )
    model = build_model(config, data, device, channels_last=True)  # as in training
    example = synthetic_like(*data.example(device), varied=False)
    print(check_device(model, build_loss(config, data, model), *example), flush=True)
    names = list(dict.fromkeys(["nonprivate", *contenders]))
    formats: list[str] = [memory_format]
    if memory_format == "best":
        has_convolutions = any(isinstance(x, nn.Conv2d) for x in model.modules())
        formats = ["contiguous"] + ["channels_last"] * has_convolutions
    del model
    build = partial(_trainer, config, inputs, device)
    if config.fast:
        steps = runs = 2
    results = measure(build, names, formats, device, steps, runs, memory)
    rows = [_row(result, results[0]) for result in results if not result.error]
    print_table([*rows[0]], [[*row.values()] for row in rows])
    for result in results:
        if result.error:
            print(f"{result.name} fails to run: {result.error}")
    if device.type != "cpu":  # whose formulas are not a GPU's
        _print_estimates(results)
    path = config.sweep_folder / f"benchmark-{timestamp()}.json"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    about = {
        "format_version": 1,
        "hardware": hardware,
        "torch": torch.__version__,
        "settings": settings(config),
    }
    write_json(path, about | {"results": [asdict(result) for result in results]})
    print(f"saved to {path}")


def _trainer(
    config: Config,
    inputs: Inputs,
    device: torch.device,
    name: str,
    form: str,
    always_refreshing: bool,
) -> Trainer:
    preconditioner, probes = _METHODS[name]
    data, is_private = inputs.data, name not in ("nonprivate", *PEERS)
    method = Method(name=name, private=is_private, preconditioner=preconditioner, probes=probes)
    period = 1e-12 if always_refreshing else config.kfac.refresh_epochs or config.epochs
    kfac = config.kfac.model_copy(update={"refresh_epochs": period})
    # A learning rate near zero keeps the weights, and so the work, the same for every contender.
    changes = {"epsilon": None, "noise_multiplier": 1.0, "epochs": 1e6, "lr": 1e-9, "fast": False}
    own = {"method": method, "kfac": kfac, "release": name.endswith("release")}
    model = build_model(config, data, device, channels_last=form == "channels_last")
    # One key gives all of them the same batches, whose sizes would otherwise blur the ratios.
    streams = Streams(Streams.create(config.seed).key, secure=name.endswith("release"))
    config = config.model_copy(update=changes | own)
    loss = partial(build_loss(config, data, model))  # without our savings on texts, as for a peer
    training = build_training(config, inputs, model, loss_fn=loss, streams=streams)
    fetch = data.fetcher(data.train, device)
    if name not in PEERS:
        return our_trainer(training, fetch)
    peer = training, fetch, loss, autocast_of(config), float(config.clip)
    if name == "fastdp":
        return fastdp_trainer(*peer)
    return opacus_trainer(*peer, ghost=name == "opacus_ghost")


def _print_estimates(results: list[Measurement]) -> None:
    print("estimated from the recorded operations, and not measured:")
    rows = [
        [card, result.name, *(f"{1e3 * x:.1f}" for x in (own.device, own.host)), f"{ratio:.2f}"]
        for card, plain in results[0].estimates.items()
        for result in results
        if (own := result.estimates.get(card)) and (ratio := own.seconds / plain.seconds)
    ]
    print_table(["card", "contender", "ms on the card", "ms of launches", "time ratio"], rows)


def _row(result: Measurement, baseline: Measurement) -> dict[str, str]:
    peak = ratio = ""
    if result.peak_bytes and baseline.peak_bytes:
        peak = f"{result.peak_bytes / 1e6:.1f}"
        ratio = f"{result.peak_bytes / baseline.peak_bytes:.2f}"
    return {
        "contender": result.name,
        "format": result.memory_format,
        "ms a step": f"{1e3 * result.seconds:.2f}",
        "of which refresh": f"{1e3 * result.refresh_seconds:.2f}",
        "time ratio": f"{median(result.ratios):.2f}",
        "range of runs": f"{min(result.ratios):.2f} to {max(result.ratios):.2f}",
        "set-up s": f"{result.setup_seconds:.1f}",
        "peak MB": peak,
        "memory ratio": ratio,
        "operations": str(result.launches),
        "waits": str(result.waits),
    }
