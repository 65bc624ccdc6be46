"""The DP-KFC paper's three analyses. Each trains in memory, and returns tidy tables by name."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from more_itertools import map_reduce
from torch import Tensor

from dpkfc.engine.batches import Fetch, LossFn
from dpkfc.errors import UsageError
from dpkfc.experiment.analysis.factors import (
    Factors,
    agreement,
    eigenvalues,
    layer_of,
    measure_factors,
)
from dpkfc.experiment.analysis.hessian import Hessian, lanczos_quadrature
from dpkfc.precondition.probes import ProbeSource
from dpkfc.privacy.streams import Streams
from dpkfc.training.steps import PrivateTraining, Training

Tables: TypeAlias = dict[str, list[dict[str, Any]]]
REFERENCE = "private"
_MOST_RANKS = 300  # of a spectrum, evenly spaced in their logarithm


@dataclass(frozen=True)
class Subject:
    """Holds the run that an analysis trains and measures. It has not begun yet."""

    training: Training
    fetch: Fetch
    loss: LossFn
    fit: Callable[..., None]  # (training, fetch, before_step, after_step)
    streams: Streams
    eval_epochs: float

    def train(self, look: Callable[[], None]) -> None:
        """Train in memory, and call `look` wherever a run would evaluate."""
        training, period = self.training, self.training.schedule.steps_in(self.eval_epochs)

        def after_step() -> None:
            if training.steps_taken % period == 0 or training.steps_taken == training.steps:
                look()

        self.fit(training, self.fetch, lambda: None, after_step)

    @property
    def epoch(self) -> float:
        """The number of epochs trained so far."""
        return self.training.schedule.epochs_at(self.training.steps_taken)

    def batches(self, count: int) -> list[Any]:
        """Load `count` random private rows in physical batches, the same rows at every call."""
        generator = torch.Generator().manual_seed(self.streams.seed("analysis"))
        rows = torch.randperm(self.training.schedule.dataset_size, generator=generator)[:count]
        return [self.fetch(part) for part in rows.split(self.training.physical_batch_size)]

    def factors(self, source: ProbeSource, probes: int, widest: int) -> dict[str, Factors]:
        """Measure the Kronecker factors on a source, and warn of layers that are too wide."""
        found = measure_factors(
            self.training.model,
            self.loss,
            source,
            probes=probes,
            seed=self.streams.seed("analysis", self.training.steps_taken),
            batch_limit=self.training.physical_batch_size,
            widest=widest,
        )
        kept = {layer: factors for layer, factors in found.items() if factors}
        if not kept:
            raise UsageError(
                f"no trainable layer has factors within task.widest={widest}. Raise it."
            )
        if wide := [layer for layer in found if layer not in kept]:
            warnings.warn(f"left out, as wider than task.widest: {', '.join(wide)}", stacklevel=1)
        return kept


def spectrum(
    subject: Subject,
    sources: Mapping[str, ProbeSource],
    rows: int,
    widest: int,
    lanczos_steps: int,
    lanczos_starts: int,
) -> Tables:
    """Measure the spectra of each source's factors and the Hessian, before and after training."""
    tables: Tables = {"factors": [], "hessian": []}
    model = subject.training.model

    def look(when: str) -> None:
        for name, source in sources.items():
            for layer, factors in subject.factors(source, rows, widest).items():
                for factor, values in eigenvalues(factors):
                    place = {"when": when, "source": name, "layer": layer, "factor": factor}
                    tables["factors"] += [place | point for point in _thinned(values)]
        hessian = Hessian(model, subject.loss, subject.batches(rows))
        generator = torch.Generator().manual_seed(subject.streams.seed("lanczos"))
        for _ in range(lanczos_starts):
            start = hessian.random_signs(generator)
            nodes, weights = lanczos_quadrature(hessian.times, start, lanczos_steps)
            tables["hessian"] += [
                {"when": when, "eigenvalue": node, "weight": weight / lanczos_starts}
                for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True)
            ]

    look("before training")
    subject.train(lambda: None)
    look("after training")
    return tables


def tracking(
    subject: Subject, sources: Mapping[str, ProbeSource], rows: int, widest: int
) -> Tables:
    """Compare each source's factors with the private data's as training goes on."""
    table: list[dict[str, Any]] = []

    def look() -> None:
        reference = subject.factors(sources[REFERENCE], rows, widest)
        for name in (name for name in sources if name != REFERENCE):
            for layer, factors in subject.factors(sources[name], rows, widest).items():
                place = {"epoch": subject.epoch, "source": name, "layer": layer}
                table.extend(
                    place | {"factor": factor, "cosine": cosine, "relative_error": error}
                    for factor, cosine, error in agreement(factors, reference[layer])
                )

    look()
    subject.train(look)
    return {"tracking": table}


def signal_to_noise(subject: Subject, method: str) -> list[dict[str, Any]]:
    """Measure each layer's signal-to-noise ratio as training goes on.

    It is the norm of the clipped sum over that of its noise: |sum| / (sigma C sqrt(parameters)).
    """
    training, table = subject.training, []
    if not (isinstance(training, PrivateTraining) and training.noise_multiplier):
        raise UsageError(f"method={method} adds no noise to compare with. Change task.methods.")
    deviation = training.noise_multiplier * training.plan.clipping.norm

    def look() -> None:
        sums = training.unprotected_sum(subject.batches(training.schedule.batch_size)).gradients
        for layer, parts in map_reduce(sums, layer_of, lambda name: sums[name].flatten()).items():
            ratio = float(torch.cat(parts).square().mean().sqrt()) / deviation
            table.append({"epoch": subject.epoch, "method": method, "layer": layer, "snr": ratio})

    subject.train(look)
    return table


def _thinned(values: Tensor) -> Iterator[dict[str, float]]:
    ranks = (len(values) ** torch.linspace(0, 1, _MOST_RANKS).double()).round().long().unique()
    for rank, value in zip(ranks.tolist(), values[ranks - 1].tolist(), strict=True):
        yield {"rank": rank, "eigenvalue": value}
