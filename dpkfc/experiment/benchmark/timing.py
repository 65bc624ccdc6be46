"""Run the contenders in turn, a step each, so that all meet the same state of the machine."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch

from dpkfc.experiment.benchmark.cost import Estimate, estimates
from dpkfc.experiment.benchmark.meters import Operations, peak_bytes_of, seconds_of
from dpkfc.experiment.benchmark.trainers import PEERS, Trainer

_FIRST_STEPS = 2  # untimed
_TRIAL_STEPS = 8  # that choose the memory format
_Entry = tuple[str, str]  # a contender, and a memory format


@dataclass
class Measurement:
    """Holds one trainer's time for a step and its peak memory, or the error that stopped it."""

    name: str
    memory_format: str = "contiguous"
    seconds: float = 0.0  # the median step, and its share of a refresh
    refresh_seconds: float = 0.0  # that share
    ratios: list[float] = field(default_factory=list)  # of `seconds` to the first trainer's, by run
    launches: int = 0  # in a step without a refresh
    waits: int = 0
    estimates: dict[str, Estimate] = field(default_factory=dict)  # of such a step, by card
    setup_seconds: float = 0.0  # to build it, and for its first steps and refresh
    peak_bytes: int | None = None  # weights, optimizer, set-up, a refresh and steps; not the data
    error: str | None = None


def measure(
    build: Callable[[str, str, bool], Trainer],
    names: Sequence[str],
    formats: Sequence[str],
    device: torch.device,
    steps: int,
    runs: int,
    memory: bool,
) -> list[Measurement]:
    """Time each trainer in its best memory format, and measure its peak memory.

    `build(name, format, always_refreshing)` makes a trainer on a fresh model. Each run has new
    ones, since a step's time depends on where its tensors happen to lie.
    """

    setups: dict[str, float] = {}

    def start(name: str, form: str, always_refreshing: bool = False) -> Trainer:
        began, contender = time.perf_counter(), build(name, form, always_refreshing)
        for _ in range(_FIRST_STEPS):
            contender.step()
        setups[name] = time.perf_counter() - began
        return contender

    results, running = {name: Measurement(name) for name in names}, {}
    for name, form in itertools.product(names, formats):
        try:
            running[name, form] = start(name, form)
        except Exception as error:
            if name not in PEERS:
                raise
            results[name].error = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    if len(formats) > 1:
        times = _interleave(running, min(steps, _TRIAL_STEPS), device)
        best = {name: (name, form) for name, form in sorted(times, key=times.__getitem__)[::-1]}
        running = {entry: running[entry] for entry in best.values()}
    entries = [entry for name in names for entry in running if entry[0] == name]

    timed: dict[_Entry, list[tuple[float, float]]] = {entry: [] for entry in entries}
    for run in range(runs):
        if run:
            running.clear()
            running = {entry: start(*entry) for entry in entries}
        for entry, seconds in _interleave(running, steps, device).items():
            refresh, rate = running[entry].refresh, running[entry].refreshes_a_step
            share = seconds_of(refresh, device) * rate if refresh else 0.0
            timed[entry].append((seconds + share, share))
    for (name, form), own in timed.items():
        with Operations(device) as counted:
            running[name, form].step()
        seconds, share = map(median, zip(*own, strict=True))
        ratios = [x[0] / plain[0] for x, plain in zip(own, timed[entries[0]], strict=True)]
        counts = counted.launches, counted.waits, estimates(counted.work), setups[name]
        results[name] = Measurement(name, form, seconds, share, ratios, *counts)
    running.clear()

    # With a refresh before every step, a few steps meet the peak of a whole run.
    for name, result in results.items():
        if memory and not result.error:
            work = partial(start, name, result.memory_format, True)
            result.peak_bytes = peak_bytes_of(work, device)
    return list(results.values())


def _interleave(
    contenders: dict[_Entry, Trainer], steps: int, device: torch.device
) -> dict[_Entry, float]:
    """Median seconds a step. The order is shuffled, since each leaves the caches to the next."""
    times: dict[_Entry, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(steps):
        for name in order.sample(list(contenders), len(contenders)):
            times[name].append(seconds_of(contenders[name].step, device))
    return {name: median(values) for name, values in times.items()}
