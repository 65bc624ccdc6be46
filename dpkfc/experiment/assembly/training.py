"""Join a model to its gradient and its optimizer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dpkfc import registry
from dpkfc.data import Split
from dpkfc.engine.batches import LossFn, device_of, trainable_parameters
from dpkfc.engine.core import Engine
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.inference import elbo_ascent
from dpkfc.experiment.assembly.methods import build_preconditioner
from dpkfc.experiment.assembly.objective import autocast_of, build_loss
from dpkfc.experiment.assembly.plan import build_plan, size_of_run, user_level, weighing_of
from dpkfc.experiment.assembly.reading import Inputs
from dpkfc.experiment.assembly.sites import refuse_across_sites, rows_of_sites, site_streams
from dpkfc.experiment.assembly.steps import build_clipping
from dpkfc.experiment.config.schema import Config
from dpkfc.models.features import Features
from dpkfc.precondition.base import Preconditioner
from dpkfc.privacy.counting import Count
from dpkfc.privacy.plan import PrivacyPlan, UserLevel
from dpkfc.privacy.schedule import RoundSchedule, Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.privacy.users import Roster
from dpkfc.releases.federated.coordinator import FederatedGradient, Federation, Simulation
from dpkfc.releases.federated.fedavg import FedAvgGradient
from dpkfc.releases.federated.site import Site
from dpkfc.releases.posterior.variational import Variational
from dpkfc.training.api import checked_engine
from dpkfc.training.augment import Augment
from dpkfc.training.factor_releases import preconditioning
from dpkfc.training.gradient import PlainGradient
from dpkfc.training.physical import Limit
from dpkfc.training.private import PrivateGradient
from dpkfc.training.steps import PrivateTraining, Training


def build_training(
    config: Config,
    inputs: Inputs,
    model: nn.Module,
    features: Features | None = None,
    loss_fn: LossFn | None = None,
    streams: Streams | None = None,
    federation: Federation | None = None,
    plan: PrivacyPlan | None = None,
    form: tuple[int, int] | None = None,
) -> Training:
    """Join the optimizer, the preconditioner and the plan. `config` must have no auto left."""
    data, rows = inputs.data, inputs.data.train
    preconditioner = build_preconditioner(config, data, features)
    seed = streams or seeded_streams(config)
    loss_fn, autocast = loss_fn or build_loss(config, data, model), autocast_of(config)
    weighed_rows = weighing_of(config, data).rows
    if config.has_sites:
        refuse_across_sites(config, inputs, preconditioner)
    if not config.method.private:
        if config.method.fedavg:
            raise UsageError("for local steps without noise, use method=dp_fedavg epsilon=inf")
        schedule = Schedule.for_epochs(*size_of_run(config, rows.units))
        level = user_level(config, rows.users is not None) or UserLevel(1, "users")
        users = rows.owners, level.rows, weighed_rows
        plain = PlainGradient(model, loss_fn, schedule, seed, autocast, *users)
        optimizer = _optimizer(config, model, schedule, None)
        return Training(plain, optimizer, _limit(config), _augment(config), config.averaging)
    clipping = replace(build_clipping(config), weighed_rows=weighed_rows)
    plan = replace(plan or build_plan(config, inputs), clipping=clipping)
    optimizer = _optimizer(config, model, plan.schedule, plan)
    example = (features.view(data) if features else data).example(device_of(model))
    engine = checked_engine(config.engine, model, optimizer, loss_fn, example, autocast)
    parts = _Private(config, engine, optimizer, preconditioner)
    if config.has_sites:
        return parts.across_sites(plan, inputs, seed, federation, form)
    return parts.training(plan, rows, seed, config.averaging)


def seeded_streams(config: Config) -> Streams | None:
    """Give a run its streams, unless it is a release and so needs secret ones."""
    return None if config.release else parent.streams_of(config)


def require_guarantee(config: Config) -> None:
    """Raise if a release run asks for something that has none."""
    if config.release and not (config.method.private and config.noise_multiplier != 0):
        raise UsageError("release=true needs noise: choose a private method, or set release=false")
    if config.release and config.method.is_oracle:
        raise UsageError(
            f"method={config.method.name} has no guarantee, which release=true forbids"
        )
    if config.release and config.diagnostics:
        raise UsageError(
            "diagnostics=true reads the data without noise, which release=true forbids"
        )


def _optimizer(
    config: Config, model: nn.Module, schedule: Schedule, plan: PrivacyPlan | None
) -> torch.optim.Optimizer:
    if isinstance(model, Variational):
        return elbo_ascent(config, model, schedule, plan)
    parameters = [*trainable_parameters(model).values()]
    return registry.optimizers.build(config.optimizer, parameters, config.lr)


def _limit(config: Config) -> Limit:
    return Limit(config.physical_batch_size, "physical_batch_size" not in config._stated)


def _augment(config: Config) -> Augment | None:
    return Augment(**dict(config.augment)) if config.augment.views else None


@dataclass(frozen=True)
class _Private:
    """What a private run and each of its sites are made of."""

    config: Config
    engine: Engine[Any]
    optimizer: torch.optim.Optimizer
    preconditioner: Preconditioner | None

    def training(
        self, plan: PrivacyPlan, rows: Split, seed: Streams | None, averaging: float = 0.0
    ) -> PrivateTraining:
        config, limit = self.config, self.config.physical_batch_size
        parts = self.engine, plan, self.preconditioner, seed, limit, rows.owners
        if not config.method.fedavg:
            gradient = PrivateGradient(*parts)
        elif config.augment.views or config.optimizer.name == "disk":
            raise UsageError("augment and DiSK do not work with local steps. Leave them out.")
        else:
            gradient = FedAvgGradient(*parts, local=config.fedavg, limit=limit)
        return PrivateTraining(
            gradient, self.optimizer, _limit(config), _augment(config), averaging
        )

    def across_sites(
        self,
        plan: PrivacyPlan,
        inputs: Inputs,
        seed: Streams | None,
        federation: Federation | None,
        form: tuple[int, int] | None,
    ) -> Training:
        config, limit = self.config, self.config.physical_batch_size
        rows, counts = inputs.data.train, inputs.counts
        # Probes hold nothing private, so they follow the seed, and all sites draw the same.
        public = Streams.create(config.seed)
        shared = preconditioning(self.preconditioner, self.engine, plan, public, limit, Roster())

        def site(own: Split, number: int = 0) -> PrivateTraining:
            units = counts[number] if counts else own.units
            counted = plan.counted and Count(plan.counted.release, (units,), own.units)
            schedule = RoundSchedule.at_rate(units, plan.schedule.rate, plan.schedule.steps)
            own_plan = replace(plan, schedule=schedule, counted=counted)
            found = self.training(own_plan, own, site_streams(own, seed))
            found.gradient.preconditioning = shared
            return found

        if config.sites.role == "site":
            return site(rows)
        if federation is None:
            kept = {str(n): x for n, x in enumerate(rows_of_sites(config, rows), 1)}
            trainings = {n: site(rows.rows(x), int(n) - 1) for n, x in kept.items()}
            sites = {n: Site(x, config.sites.bits, form=form) for n, x in trainings.items()}
            federation = Simulation(sites, kept)
        parts = self.engine.model, plan, federation, shared, config.sites, config.seed
        return Training(
            FederatedGradient(*parts), self.optimizer, _limit(config), None, config.averaging
        )
