"""The stage that plans a run: its schedule and its noise, from the size of its data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dpkfc.data.types import Data, Weighing
from dpkfc.errors import UsageError
from dpkfc.evaluation.noisy import SCORED
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.mechanisms import build_mechanism
from dpkfc.experiment.assembly.reading import Inputs
from dpkfc.experiment.assembly.steps import build_clipping, build_lr_schedule
from dpkfc.experiment.config.builders import build
from dpkfc.experiment.config.schema import Config
from dpkfc.precondition.probes import PinkNoise
from dpkfc.privacy.banded import Banded
from dpkfc.privacy.calibrations import calibrations_in
from dpkfc.privacy.counting import USUAL_DELTA, Count, count_release, delta_for, delta_for_stated
from dpkfc.privacy.plan import History, PrivacyPlan, UserLevel
from dpkfc.privacy.schedule import RoundSchedule, Schedule
from dpkfc.privacy.strategy import Workload
from dpkfc.registry import optimizers, preconditioners
from dpkfc.training.auto import momentum_of
from dpkfc.training.planning import plan_run
from dpkfc.training.recalibration import ROUNDS
from dpkfc.training.sizes import batch_and_epochs

FAST_STEPS = 3


@dataclass(frozen=True)
class Built:
    """What a plan needs of a model: how many weights train, and if a calibration can change it."""

    weights: int = 0
    has_last_layer: bool = True


UNBUILT = Built()


def size_of_run(config: Config, rows: int) -> tuple[int, int, Any]:
    """Work out the rows, the batch size and the epochs, as a schedule takes them."""
    stated = config.batch_size or rows, "auto" if config.steps else config.epochs
    budget = config.epsilon if config.method.private else None, delta_of(config, rows)
    is_banded = config.method.private and isinstance(build_mechanism(config), Banded)
    kinds = config.is_convex, is_banded and config.is_from_scratch
    batch_size, epochs = batch_and_epochs(rows, *stated, *budget, *kinds)
    a_step = Fraction(batch_size, rows)
    epochs = config.steps * a_step if config.steps else epochs
    return rows, batch_size, min(FAST_STEPS * a_step, epochs) if config.fast else epochs


def delta_of(config: Config, units: int) -> float:
    """Choose delta, unless it is stated. Sites must agree on one."""
    if config.delta != "auto":
        return config.delta
    if config.has_sites:
        return USUAL_DELTA
    return delta_for_stated(units) if config.dataset.is_benchmark else delta_for(units)


def count_of(config: Config, inputs: Inputs | None, exact: int) -> Count | None:
    """Reserve a run's count, if it needs one. Until it is drawn, the exact one stands in.

    Neighbours that zero a unit out or replace it have the same size.
    """
    mechanism, pays = build_mechanism(config), inputs.pays if inputs else config.is_sensitive
    if not pays or config.noise_multiplier == 0 or mechanism.zero_out or mechanism.replaces:
        return None
    return Count(count_release(config.epsilon), (inputs and inputs.counts) or (exact,), exact)


def user_level(config: Config, has_users: bool) -> UserLevel | None:
    """Say how a step reads users' rows, or return None if a row is the unit."""
    if has_users:
        return UserLevel.create(config.dataset.rows_per_user, config.privacy.sampling)
    if config.dataset.rows_per_user or config.privacy.sampling != "users":
        raise UsageError(
            "dataset.rows_per_user and privacy.sampling need users. Name them with dataset.user."
        )
    return None


def weighing_of(config: Config, data: Data) -> Weighing:
    """Say how users weigh. A step cannot tell more rows apart than it reads."""
    rows, mean = data.weighing or Weighing()
    most = min(rows, config.dataset.rows_per_user or rows)
    return Weighing(most, min(1.0, mean * rows / most))


def build_plan(
    config: Config,
    inputs: Inputs | None,
    size: int | None = None,
    steps: int | None = None,
    built: Built = UNBUILT,
) -> PrivacyPlan:
    """Plan a run's batches and noise. With a `size` in units, it needs no data.

    It needs no model, but the one that is `built` may allow fewer bands, or no calibration.
    """
    data, mechanism = inputs.data if inputs and not size else None, build_mechanism(config)
    units = data.train.units if data else size or 0
    has_users = data.train.users is not None if data else bool(config.dataset.user_column)
    counted = count_of(config, inputs, units)
    stated_batch = config.batch_size if isinstance(config.batch_size, int) else 0
    if inputs and inputs.counts:  # the noise may take it below a batch size that the rows allow
        units = max(sum(inputs.counts), stated_batch)
    schedule: Schedule = RoundSchedule.at_rate(units, config.sites.rate, config.sites.rounds)
    if not config.has_sites:
        schedule = mechanism.schedule(*size_of_run(config, units))
    elif config.fast:
        steps = min(FAST_STEPS, schedule.steps)
    stated = None if config.fast or config.has_sites else config.steps
    schedule = replace(schedule, steps=steps or stated or schedule.steps)
    name = config.method.preconditioner  # its releases do not depend on its probes
    preconditioner = name and build(config, preconditioners, name, config, PinkNoise((2,)))
    discovery = inputs.discovery if inputs and data else None
    is_scored = bool(inputs and inputs.pays and data and data.test and data.objective in SCORED)
    with calibrations_in(Path(str(config.cache_root), "calibrations")):
        return plan_run(
            schedule,
            build_clipping(config),
            preconditioner or None,
            epsilon=config.epsilon,
            noise_multiplier=config.noise_multiplier,
            delta=delta_of(config, units),
            accountant=config.privacy.accountant,
            mechanism=mechanism,
            earlier=History() if config.method.is_oracle else parent.history(config, inputs),
            discovery=discovery.demand if discovery else None,
            users=user_level(config, has_users),
            trials=config.selection.trials,
            counted=counted,
            scores_held_out=is_scored
            and not (config.trial or mechanism.replaces or config.noise_multiplier == 0),
            workload=_workload(config, built.weights),
            calibration_rounds=ROUNDS * _calibrates(config, data, built),
        )


def chosen_by(plan: PrivacyPlan, config: Config) -> dict[str, Any]:
    """List what a plan has made of `calibrate` and of automatic bands."""
    is_open = config.privacy.bands == "auto" and config.privacy.name != "bisr"
    bands = {"bands": plan.mechanism.parts} if is_open else {}
    return {"calibrate": plan.calibration is not None} | bands


def with_chosen(config: Config, chosen: Mapping[str, Any]) -> Config:
    """Copy a config with these values in place of `auto`."""
    values = dict(chosen)
    if bands := values.pop("bands", None):
        values["privacy"] = config.privacy.model_copy(update={"bands": bands})
    return config.model_copy(update=values)


def _calibrates(config: Config, data: Data | None, built: Built) -> bool:
    """Whether a run ends with a calibration. A table needs none: its automatic clip cuts little."""
    if data is None or config.calibrate is False:
        return False
    is_classifier = data.objective in ("classification", "multilabel")
    is_possible = is_classifier and built.has_last_layer
    if config.calibrate is True and not is_possible:
        raise UsageError(
            "calibrate=true needs a classifier whose logits come straight from a linear layer "
            "with a bias. Leave it out."
        )
    is_table = config.dataset.name == "csv" and not data.source.texts
    is_untuned = config.clip == "auto" and config.loss is None and bool(config.epsilon)
    return config.calibrate is True or (is_possible and is_untuned and not is_table)


def _workload(config: Config, weights: int) -> Workload:
    if not isinstance(build_mechanism(config), Banded):
        return Workload()
    optimizer = optimizers.build(config.optimizer, [nn.Parameter(torch.zeros(1))], 1.0)
    return Workload(momentum_of(optimizer), build_lr_schedule(config), weights)
