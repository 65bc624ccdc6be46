"""Choose the rate, the clip norm, the loss and the damping, where they are left open."""

import math
from dataclasses import replace
from functools import partial

from torch import nn

from dpkfc import registry
from dpkfc.data import Data
from dpkfc.data.tables.columns import Columns
from dpkfc.data.tables.encoding import table_of
from dpkfc.data.texts.words import BagOfWords
from dpkfc.engine.batches import trainable_parameters
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.methods import build_preconditioner, build_source
from dpkfc.experiment.assembly.objective import objective_of
from dpkfc.experiment.assembly.plan import chosen_by, weighing_of, with_chosen
from dpkfc.experiment.assembly.sites import noise_factor
from dpkfc.experiment.assembly.steps import build_clipping, build_lr_schedule
from dpkfc.experiment.config.schema import KRONECKERS, Config
from dpkfc.models.additive import Curves
from dpkfc.models.features import Features
from dpkfc.precondition.probes import PublicData
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.training import auto
from dpkfc.training.untuned import Untuned

_BATCH_VALUES = 2**23  # of the inputs, in one physical batch


def with_numbers(
    config: Config,
    data: Data,
    model: nn.Module,
    features: Features | None,
    plan: PrivacyPlan | None,
) -> Config:
    """Choose the automatic settings for `model`, from the plan and from probes."""
    is_kronecker = config.method.preconditioner in KRONECKERS
    # Sites each have their own noise, and must agree on one preconditioner.
    if plan and is_kronecker and config.kfac.trace_damping is None and not config.has_sites:
        kfac = config.kfac.model_copy(update={"trace_damping": auto.trace_damping(model, plan)})
        config = config.model_copy(update={"kfac": kfac})
    if plan:  # so that the same plan follows from the numbers
        config = with_chosen(config, chosen_by(plan, config))
    untuned = _untuned(config, data, model, features)
    if plan and plan.calibration and untuned.inputs == "other":
        untuned = replace(untuned, is_calibrated=True)
    if plan and not config.method.fedavg:
        config = config.model_copy(update={"loss": config.loss or untuned.loss()})
    if "auto" in (config.lr, config.clip):
        config = _chosen(config, data, untuned, plan)
    if "physical_batch_size" not in config._stated and auto.is_linear(model) and not features:
        widest = max(x.shape[-1] for x in trainable_parameters(model).values())
        limit = max(config.physical_batch_size, _BATCH_VALUES // max(widest, math.prod(data.shape)))
        config = config.model_copy(update={"physical_batch_size": limit})
    return config.model_copy(update={"lr": float(config.lr) * config.lr_factor, "lr_factor": 1.0})


def _chosen(config: Config, data: Data, untuned: Untuned, plan: PrivacyPlan | None) -> Config:
    if config.method.fedavg:
        raise UsageError("lr=auto and clip=auto are not for local steps. Give numbers.")
    if config.clip == "auto":
        clip = untuned.clip() if plan else 1.0  # which then clips nothing
        config = config.model_copy(update={"clip": clip})
    if config.lr == "auto":
        parameters = [*trainable_parameters(untuned.model).values()]
        optimizer = registry.optimizers.build(config.optimizer, parameters, 1.0)
        plan = replace(plan, clipping=build_clipping(config)) if plan else None
        sites = noise_factor(config, data) if plan else 1.0
        rate = untuned.rate(optimizer, plan, build_lr_schedule(config), sites, config.loss)
        config = config.model_copy(update={"lr": rate, "lr_over_noise": False})
    return config


def _untuned(config: Config, data: Data, model: nn.Module, features: Features | None) -> Untuned:
    """Tell the rule what is public of the data."""
    name = "pink" if data.probes or math.prod(data.shape) > 1 else "white"
    probes = partial(build_source, config, name, data, features)
    untuned = Untuned(model, probes, objective_of(data), weight=weighing_of(config, data).mean)
    if isinstance(data.encoder, BagOfWords):
        return replace(untuned, inputs="words")
    if isinstance(data.encoder, Columns):
        untuned = replace(untuned, inputs="table", longest=partial(_longest, config, data, model))
        has_curves = any(isinstance(x, Curves) for x in model.modules())
        return replace(untuned, inputs="curves") if has_curves else untuned
    return replace(untuned, inputs="table") if table_of(data.encoder) else untuned


def _longest(config: Config, data: Data, model: nn.Module) -> float:
    """A preconditioner stretches rows that its probes lack, as those with missing cells."""
    assert isinstance(data.encoder, Columns)
    built, transforms = build_preconditioner(config, data), []
    if built and not (built.releases(1) or built.reads_private_data):
        state = built.estimate(model, objective_of(data).loss, 0, config.physical_batch_size)
        transforms = built.transforms(state)
    return auto.output_scale(model, PublicData(data.encoder.long_rows(128)), transforms)
