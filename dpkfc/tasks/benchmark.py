"""task=benchmark."""

from dataclasses import asdict
from typing import Annotated, Literal

import torch

from dpkfc.benchmark.contenders import CONTENDERS
from dpkfc.benchmark.race import Measurement, race
from dpkfc.config.identity import settings
from dpkfc.config.schema import Config
from dpkfc.errors import UsageError
from dpkfc.files import write_json, writing
from dpkfc.parts.assemble import choose_device
from dpkfc.parts.data import load_private
from dpkfc.registry import option, tasks
from dpkfc.runs.folder import require_writable, timestamp
from dpkfc.terminal import print_table

_DEFAULT = ["dp_sgd", "dp_kfac_pink", "dp_kfac_pink_release", "opacus_ghost", "opacus_hooks"]


@tasks.register("benchmark")
def benchmark(
    config: Config,
    *,
    steps: Annotated[int, option("timed steps of each contender", gt=0)] = 100,
    contenders: Annotated[list[str], option("beside nonprivate")] = _DEFAULT,
    memory: Annotated[bool, option("measure peak memory too")] = True,
    memory_format: Annotated[
        Literal["best", "channels_last", "contiguous"], option("best tries both")
    ] = "best",
) -> None:
    if unknown := [name for name in contenders if name not in CONTENDERS]:
        raise UsageError(f"task.contenders has {unknown[0]}; choose from {', '.join(CONTENDERS)}")
    if config.dry_run:
        raise UsageError("dry_run does not apply to task=benchmark; fast=true gives a short one")
    device = choose_device(config)
    require_writable(config.sweep_folder)
    data = load_private(config).resident(device)
    hardware = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(
        f"{config.model.name}, batches of {config.batch_size or 'all'} from {len(data.train)}, "
        f"torch {torch.__version__}, {hardware}",
        flush=True,
    )
    names = list(dict.fromkeys(["nonprivate", *contenders]))
    results = race(config, data, device, names, 2 if config.fast else steps, memory, memory_format)
    header = (
        "contender",
        "format",
        "ms a step",
        "of which refresh",
        "time ratio",
        "peak MB",
        "memory ratio",
    )
    print_table(header, [_row(result, results[0]) for result in results if not result.error])
    for result in results:
        if result.error:
            print(f"{result.name} fails to run: {result.error}")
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


def _row(result: Measurement, baseline: Measurement) -> list[str]:
    memory = ["", ""]
    if result.peak_bytes and baseline.peak_bytes:
        memory = [
            f"{result.peak_bytes / 1e6:.1f}",
            f"{result.peak_bytes / baseline.peak_bytes:.2f}",
        ]
    return [
        result.name,
        result.memory_format,
        f"{1e3 * result.seconds:.2f}",
        f"{1e3 * result.refresh_seconds:.2f}",
        f"{result.seconds / baseline.seconds:.2f}",
        *memory,
    ]
