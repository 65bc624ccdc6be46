"""Join the parts of a run. Everything that can be refused is refused here, before training."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim import Adam, AdamW

from dpkfc import registry
from dpkfc.data import Data
from dpkfc.engine.batches import Fetch, device_of, example_losses, trainable_parameters
from dpkfc.engine.devices import as_strict_as_the_cpu
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.independence import evaluating
from dpkfc.engine.lengths import CHECK_LENGTH, is_causal, resized
from dpkfc.engine.numerics import seeded
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.auto import with_numbers
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.inference import check_inference, for_posterior
from dpkfc.experiment.assembly.objective import autocast_of, evaluator_of, objective_of
from dpkfc.experiment.assembly.plan import FAST_STEPS, Built, build_plan, weighing_of
from dpkfc.experiment.assembly.public_phase import public_rows, run_public_phase
from dpkfc.experiment.assembly.reading import Inputs
from dpkfc.experiment.assembly.steps import build_lr_schedule
from dpkfc.experiment.assembly.training import build_training, require_guarantee, seeded_streams
from dpkfc.experiment.config.identity import settings
from dpkfc.experiment.config.schema import Config
from dpkfc.models.additive import Curves
from dpkfc.models.aligning import align_adapters, has_new_adapters
from dpkfc.models.classifier import with_frozen_backbone
from dpkfc.models.features import Features
from dpkfc.models.trainable import head_of, set_trainable
from dpkfc.privacy.plan import PrivacyPlan
from dpkfc.privacy.streams import Streams
from dpkfc.releases.base import Release
from dpkfc.releases.federated.coordinator import Federation
from dpkfc.releases.federated.rounds import Rounds
from dpkfc.releases.posterior.fit import VariationalFit
from dpkfc.releases.posterior.variational import Variational
from dpkfc.releases.sgd.calibrated import CalibratedDescent
from dpkfc.releases.sgd.continual import mix_in
from dpkfc.releases.sgd.descent import Descent
from dpkfc.releases.sgd.pretraining import pretrain
from dpkfc.releases.single import FilledOnce, SingleRelease
from dpkfc.training.augment import Augment
from dpkfc.training.auto import is_linear, mean_noise, momentum_of
from dpkfc.training.heads import Head, last_layer
from dpkfc.training.loop import Hook, LrSchedule
from dpkfc.training.next_token import is_writer
from dpkfc.training.steps import PrivateTraining, Training
from dpkfc.training.unaccounted import permitted

_SITES_NOISE = 5e-4


def build_model(config: Config, data: Data, device: torch.device, channels_last: bool) -> nn.Module:
    """Build a config's model, with its seeded starting weights, and check that it fits the data."""
    with seeded(Streams.create(config.seed).seed("initialisation"), CPU):
        model: nn.Module = registry.models.build(config.model, data)
        if config.parent.path:
            parent.start_from(config, model, partial(_choose_trainable, config, model))
        else:
            _choose_trainable(config, model)
    is_fresh = config.model.name in ("logreg", "additive") or with_frozen_backbone(model)
    if is_fresh and is_linear(model) and not config.parent.path:
        for parameter in trainable_parameters(model).values():
            nn.init.zeros_(parameter)  # the loss is convex, and a random start is noise to undo
    if with_frozen_backbone(model):
        model.backbone.eval()
    model.to(device)
    if is_writer(model) and has_new_adapters(model):
        align_adapters(model, config.seed)
    if channels_last:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
    if trainable_parameters(model):
        _require_fit(config, data, model, device)
    return model


def _choose_trainable(config: Config, model: nn.Module) -> None:
    if config.trainable != "all":  # "all" leaves frozen what the builder froze
        set_trainable(model, config.trainable, lora_rank=config.lora_rank)


def _require_fit(config: Config, data: Data, model: nn.Module, device: torch.device) -> None:
    inputs, targets = synthetic_like(*data.example(device), varied=False)
    if is_causal(model, objective_of(data).loss, inputs, targets):
        inputs, targets = (resized(x, CHECK_LENGTH) for x in (inputs, targets))
    try:
        with torch.no_grad(), evaluating(model), as_strict_as_the_cpu(device):
            last = torch.full_like(targets, data.classes - 1)  # type: ignore[arg-type]
            example_losses(model, objective_of(data).loss, inputs, last)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise UsageError(
            f"model={config.model.name} does not fit dataset={config.dataset.name}, which has "
            f"examples of shape {data.shape} and {data.classes} classes: "
            f"{str(error).splitlines()[0]}. Choose another model."
        ) from error


@dataclass(frozen=True)
class Assembly:
    """The parts of a run. Behind a frozen backbone, `release` fits only the head of `model`.

    Its `config` has a number for each automatic setting.
    """

    config: Config
    inputs: Inputs
    model: nn.Module
    release: Release
    built: Built
    features: Features | None = None
    form: tuple[int, int] | None = None  # the tasks and classes of its calibration

    @property
    def data(self) -> Data:
        """The splits that it trains and is scored on."""
        return self.inputs.data

    @property
    def training(self) -> Training:
        """The steps of a release that descends a gradient."""
        if not isinstance(self.release, Descent):
            raise UsageError(
                f"model={self.config.model.name} takes no steps, which this task needs"
            )
        return self.release.training

    def prepare(self, resuming: bool = False) -> Data:
        """Do the slow work that a launcher leaves to its job, and return what `release` reads."""
        if not resuming:
            self.warm_up()
        if self.config.public_mix and self.config.method.private:
            assert isinstance(self.training, PrivateTraining)
            public = self.public()
            fetch = public.fetcher(public.train, device_of(self.model))
            mix_in(self.training, fetch, len(public.train), self.config.public_mix)
        data = self.data if self.features is None else self.features.of(self.data)
        return data.resident(device_of(self.model))

    @permitted()
    def warm_up(self) -> None:
        """Do all the training that reads no private row."""
        config, pixels = self.config, self.data.pixels
        most = FAST_STEPS if config.fast else sys.maxsize
        self.release.prepare(Path(str(config.cache_root)))
        if config.pretrain_steps and pixels:
            seed, head = Streams.create(config.seed).seed("pretraining"), head_of(self.model)[-1]
            steps = min(config.pretrain_steps, most)
            pretrain(self.model, head, self.data.shape, replace(pixels, top=1), steps, seed)
            Ranks.current().copy_leader(self.model)
        if steps := min(config.public_phase.steps, most):
            run_public_phase(config, self.training, self.public(), steps)

    def fit(self, training: Training, fetch: Fetch, *hooks: Hook) -> None:
        """Run the loop on this or another `training`, with the config's rate and schedule."""
        Descent(training, *_rates(self.config, training)).fit(fetch, *hooks)

    def public(self) -> Data:
        """Load the public rows, as the trained part of the model reads them."""
        return public_rows(self.config, self.data, self.features).resident(device_of(self.model))


def assemble(
    config: Config,
    inputs: Inputs,
    device: torch.device,
    plan_for: Callable[[Built], PrivacyPlan | None] | None = None,
    federation: Federation | None = None,
) -> Assembly:
    """Build all the parts of a run, and refuse it now if they do not fit together."""
    require_guarantee(config)
    # Channels-last convolutions are faster, but Opacus computes wrong gradients for them.
    model = build_model(config, inputs.data, device, channels_last=config.engine != "opacus")
    _check_options(config, inputs.data, model)
    head = _last_layer(config, inputs.data, model, device)
    built = Built(_planned_weights(inputs.data, model), head is not None)
    plan_for = plan_for or (lambda built: build_plan(config, inputs, built=built))
    plan = plan_for(built) if config.method.private else None
    if isinstance(model, FilledOnce):
        check_inference(config, inputs.data, model)
        if plan is None:
            raise UsageError(
                f"method={config.method.name} does not work with model={config.model.name}. For "
                "no noise, set epsilon=inf."
            )
        single = SingleRelease(model, plan, seeded_streams(config), inputs.data.train.owners)
        return Assembly(config, inputs, model, single, built)
    head = head if plan and plan.calibration else None
    kind: Callable[..., Release] = partial(CalibratedDescent, head) if head else Descent
    if isinstance(model, Variational):
        config, kind = for_posterior(config, inputs.data, model), VariationalFit
    elif inputs.data.objective == "density":
        raise UsageError("dataset.objective=density needs model=marginals, mixture or aim")
    elif config.has_sites and config.sites.role != "site":
        kind = partial(Rounds, head)
    if plan and not config.parent.path:
        weight = weighing_of(config, inputs.data).mean
        for curves in (x for x in model.modules() if isinstance(x, Curves)):
            # Sites each have their own noise, and must agree on the features.
            curves.follow_noise(_SITES_NOISE if config.has_sites else mean_noise(plan) / weight)
    features = _features(config, model, device)
    trained = model.get_submodule("head") if features else model
    config = with_numbers(config, inputs.data, trained, features, plan)
    form = head.form if head else None
    training = build_training(
        config, inputs, trained, features, federation=federation, plan=plan, form=form
    )
    release = kind(training, *_rates(config, training))
    return Assembly(config, inputs, model, release, built, features, form)


def _planned_weights(data: Data, model: nn.Module) -> int:
    """A classifier's head is left out: the plan must not depend on the labels that were found."""
    head = head_of(model) if data.objective == "classification" else []
    weights = {*trainable_parameters(model).values()} - {x for y in head for x in y.parameters()}
    return sum(x.numel() for x in weights)


def _last_layer(config: Config, data: Data, model: nn.Module, device: torch.device) -> Head | None:
    """Find the layer that a calibration would change."""
    is_plain = trainable_parameters(model) and not isinstance(model, Variational)
    if not (config.calibrate and is_plain and data.objective in ("classification", "multilabel")):
        return None
    layer = last_layer(model, synthetic_like(*data.example(device), varied=False)[0])
    return Head(layer, data.objective == "multilabel") if layer else None


def _features(config: Config, model: nn.Module, device: torch.device) -> Features | None:
    if not with_frozen_backbone(model) or config.augment.views:  # views have no cached features
        return None
    folder = None if config.fast else Path(str(config.cache_root), "features")
    options = "".join(repr(x) for x in settings(config).items() if x[0].startswith("model."))
    limit = config.physical_batch_size
    return Features(model, folder, device, autocast_of(config), limit, options)


def _rates(config: Config, training: Training) -> tuple[LrSchedule, float]:
    """The schedule of the rates, and what they are divided by."""
    noise = training.plan.noise_multiplier if training.plan and config.lr_over_noise else 0
    schedule = build_lr_schedule(config)
    is_banded = training.plan and training.plan.mechanism.parts > 1
    if not (is_banded and isinstance(training.optimizer, Adam | AdamW)):
        return schedule, noise or 1
    # Adam's bias correction magnifies the first steps, whose noise later ones then fail to cancel.
    beta, steps = momentum_of(training.optimizer), training.steps
    return lambda done: schedule(done) * (1 - beta ** (done * steps + 1)), noise or 1


def _check_options(config: Config, data: Data, model: nn.Module) -> None:
    evaluator_of(config, data)
    if config.public_phase.patience and not config.public_phase.steps:
        raise UsageError("public_phase.patience needs public_phase.steps, as the most to take")
    if config.trains_on_public:
        public_rows(config, data)
    if config.augment.views:
        Augment(**dict(config.augment))(synthetic_like(*data.example(), varied=False)[0])
    if config.pretrain_steps:
        in_head = {p for layer in head_of(model) for p in layer.parameters()}
        if not (data.pixels and in_head and set(trainable_parameters(model).values()) - in_head):
            raise UsageError(
                "pretrain_steps needs images, and a model with trainable layers before a linear "
                "head. Set pretrain_steps=0, or choose a model such as cnn."
            )
