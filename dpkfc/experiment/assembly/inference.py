"""Posteriors, generators and curves: what is checked before they spend, and their optimizer."""

import math

import numpy as np
import torch
from torch import nn

from dpkfc import registry
from dpkfc.data import Data
from dpkfc.data.spelling import listing
from dpkfc.data.tables.columns import Range
from dpkfc.data.tables.discovery import TableDiscovery
from dpkfc.data.tables.encoding import table_of
from dpkfc.engine.batches import IGNORED, fetched
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.plan import delta_of
from dpkfc.experiment.config.schema import Config
from dpkfc.models.design import Family
from dpkfc.privacy.accounting import calibrate
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.schedule import Schedule
from dpkfc.releases.posterior.glm import Glm
from dpkfc.releases.posterior.regression import Regression
from dpkfc.releases.posterior.variational import ElboAscent, Variational

_MOST_CATEGORIES, _MOST_CLASSES = 1000, 20
_LEAST_SIGNAL = 8  # mu x rows over the root of the columns; below it the noise drowns a mean
_LEAST_CURVATURE = 6  # mu x rows over columns^1.5; below it the noise drowns a Hessian


def check_inference(config: Config, data: Data, model: nn.Module) -> None:
    """Raise for what such a model cannot do, whatever a discovery has happened to find."""
    refused = {
        f"method={config.method.name}": config.method.preconditioner or config.method.fedavg,
        f"optimizer={config.optimizer.name}": config.optimizer.name in ("disk", "adambc"),
        "parent.path": config.parent.path,
        "public training": config.trains_on_public,
        "loss": config.loss,
        "sites": config.has_sites,
        f"trainable={config.trainable}": config.trainable != "all",
    }
    for name in (name for name, is_set in refused.items() if is_set):
        raise UsageError(f"{name} does not work with model={config.model.name}. Leave it out.")
    pending = data.discovery if isinstance(data.discovery, TableDiscovery) else None
    table = table_of(data.encoder)
    stated = pending.stated.columns() if pending else table.columns if table else {}
    for name in (
        n for n, x in stated.items() if not isinstance(x, Range) and x.slots > _MOST_CATEGORIES
    ):
        raise UsageError(
            f"column {name} has {stated[name].slots:,} categories, and the limit here is "
            f"{_MOST_CATEGORIES:,}. Group them, or list the column in dataset.ignore."
        )
    columns = len(stated) + len(pending.features if pending else ()) or 1
    if isinstance(model, Regression | Glm):
        _require_outcome(model.family, data)
    if isinstance(model, Glm):
        _require_complete_rows(config, data, model, columns)
    else:
        _require_rows(config, data, columns, _LEAST_SIGNAL * math.sqrt(columns))


def for_posterior(config: Config, data: Data, model: Variational) -> Config:
    """Check a posterior's run, and give it a clip norm that cuts few gradients."""
    check_inference(config, data, model)
    if config.lr == "auto":
        raise UsageError("lr=auto is not for posteriors. Give a number.")
    if config.clip != "auto":
        return config
    return config.model_copy(update={"clip": float(f"{model.usual_clip * 1.005:.3g}")})


def _require_rows(config: Config, data: Data, columns: int, signal: float) -> int:
    """Raise unless mu times the units reaches `signal`, and return the fewest for which it does."""
    if not (config.method.private and config.epsilon):
        return columns
    least = math.ceil(
        signal * calibrate(config.epsilon, 1.0, 1, delta_of(config, data.train.units))
    )
    if data.train.units < least:
        raise UsageError(
            f"{data.train.units} {data.train.unit}s are too few for epsilon={config.epsilon:g}: "
            f"with {columns} columns, the result would be noise below about {least}. Raise "
            "epsilon, or use fewer columns."
        )
    return least


def _require_complete_rows(config: Config, data: Data, model: Glm, columns: int) -> None:
    """This reads the cells without noise, and only to refuse."""
    least = _require_rows(config, data, columns, _LEAST_CURVATURE * (1 + columns) ** 1.5)
    if not ((table := table_of(data.encoder)) and table.columns):
        return
    rows = data.train.one_row_each()
    batches = fetched(data.fetcher(rows, CPU), torch.arange(len(rows)), 8192)
    gaps = torch.cat([model.gaps(torch.as_tensor(inputs)) for inputs, _ in batches])
    if (complete := int((~gaps.any(1)).sum())) < max(least, len(rows) / 3):
        counts = zip(gaps.sum(0).tolist(), table.columns, strict=False)
        emptiest = [f"{name} ({n / len(rows):.0%})" for n, name in sorted(counts)[::-1] if n]
        raise UsageError(
            f"only {complete:,} of {len(rows):,} rows have no missing cell, and the others would "
            f"be left out. Most are missing in {listing(emptiest, 5)}. List those in "
            "dataset.ignore, or keep all rows with model.missing=flag, which can bias the other "
            "coefficients."
        )


def _require_outcome(family: Family, data: Data) -> None:
    """This reads the labels without noise, and only to refuse, as a reader does with a bad cell."""
    if family == "logistic":
        kinds, pending = data.classes, data.discovery
        if isinstance(pending, TableDiscovery) and pending.label:
            cells = (chunk[pending.label] for chunk in pending.chunks)
            kinds = len(np.unique(np.concatenate([x.meanings for x in cells])))
        if kinds > _MOST_CLASSES:
            raise UsageError(
                f"the label has more than {_MOST_CLASSES} values, too many for a logistic "
                "regression. For a quantity set dataset.objective=regression, and for a count add "
                "model.family=poisson."
            )
    elif family == "poisson":
        (low, high), targets = data.target_range or (-1, 1), data.train.targets.double()
        counts = low + (targets[targets != IGNORED] + 1) * (high - low) / 2
        if (counts < -0.5).any() or not torch.allclose(counts, counts.round(), 1e-6, 1e-6 * high):
            raise UsageError(
                "a Poisson regression needs counts, and the label has fractions or negative "
                "numbers. Use model.family=linear."
            )


def elbo_ascent(
    config: Config, model: Variational, schedule: Schedule, plan: PrivacyPlan | None
) -> ElboAscent:
    """Make the optimizer of a posterior, around the one that the config names."""
    noise = math.sqrt(plan.noise_variance) / plan.divisor if plan else 0.0
    model.prepare(schedule.dataset_size, noise / math.sqrt(schedule.steps / 2))
    rows = schedule.dataset_size * (plan.mechanism.group if plan else 1)

    def inner(tensors: list[nn.Parameter]) -> torch.optim.Optimizer:
        return registry.optimizers.build(config.optimizer, tensors, config.lr)

    return ElboAscent(model, inner, rows, schedule.steps, config.seed)
