"""Run the contenders in turn, a step each, so that all meet the same state of the machine."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import nn

from dpkfc.benchmark.contenders import CONTENDERS, Contender
from dpkfc.benchmark.meters import peak_bytes_of, seconds_of
from dpkfc.config.schema import Config
from dpkfc.data import Data
from dpkfc.parts.assemble import build_model

_TRIAL_STEPS = 5
_MEMORY_STEPS = 3
_REFRESHES = 3


@dataclass
class Measurement:
    name: str
    memory_format: str = "contiguous"
    seconds: float = 0.0  # the median step, and its share of a refresh
    refresh_seconds: float = 0.0  # that share
    peak_bytes: int | None = None  # weights, optimizer, set-up, a refresh and steps; not the data
    error: str | None = None


def race(
    config: Config,
    data: Data,
    device: torch.device,
    names: Sequence[str],
    steps: int,
    memory: bool,
    memory_format: str,
) -> list[Measurement]:
    def start(name: str, form: str, steps: int) -> Contender:
        model = build_model(config, data, device, channels_last=form == "channels_last")
        contender = CONTENDERS[name](config, data, model)
        for _ in range(steps):
            contender.step()
        return contender

    formats = [memory_format]
    if memory_format == "best":
        layers = build_model(config, data, device, channels_last=False).modules()
        formats = ["contiguous"] + ["channels_last"] * any(isinstance(x, nn.Conv2d) for x in layers)

    results, running = {name: Measurement(name) for name in names}, {}
    for name, result in results.items():
        candidates = {}
        for form in formats:
            try:
                candidates[form] = start(name, form, 2)
            except Exception as error:
                if not name.startswith("opacus"):
                    raise
                result.error = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        if candidates:
            trials = _interleave(candidates, _TRIAL_STEPS if len(formats) > 1 else 1, device)
            result.memory_format, result.error = min(trials, key=trials.__getitem__), None
            running[name] = candidates[result.memory_format]

    for name, seconds in _interleave(running, steps, device).items():
        result, contender = results[name], running.pop(name)
        if contender.refresh:
            refresh = median(seconds_of(contender.refresh, device) for _ in range(_REFRESHES))
            result.refresh_seconds = refresh * contender.refreshes_a_step
        result.seconds = seconds + result.refresh_seconds

    for name, result in results.items():
        if memory and not result.error:
            work = partial(
                _steps_and_refresh, partial(start, name, result.memory_format, _MEMORY_STEPS)
            )
            result.peak_bytes = peak_bytes_of(work, device)
    return list(results.values())


def _steps_and_refresh(start: "partial[Contender]") -> None:
    """The first refresh comes before the optimizer has any state, so a later one is added."""
    contender = start()
    if contender.refresh:
        contender.refresh()


def _interleave(
    contenders: dict[str, Contender], steps: int, device: torch.device
) -> dict[str, float]:
    """Median seconds a step. The order is shuffled, since each leaves the caches to the next."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(steps):
        for name in order.sample(list(contenders), len(contenders)):
            times[name].append(seconds_of(contenders[name].step, device))
    return {name: median(values) for name, values in times.items()}
