"""Join the parts of a run. Everything that can be refused is refused here, before training."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dpkfc import registry
from dpkfc.data import Data
from dpkfc.data.tables.roles import Roles
from dpkfc.engine.batches import Fetch, device_of, example_losses, trainable_parameters
from dpkfc.engine.devices import as_strict_as_the_cpu
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import seeded
from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly import parent
from dpkfc.experiment.assembly.auto import with_numbers
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.inference import check_inference
from dpkfc.experiment.assembly.objective import autocast_of, evaluator_of, objective_of
from dpkfc.experiment.assembly.plan import FAST_STEPS
from dpkfc.experiment.assembly.public_phase import public_rows, run_public_phase
from dpkfc.experiment.assembly.steps import build_lr_schedule
from dpkfc.experiment.assembly.training import build_training
from dpkfc.experiment.config.identity import settings
from dpkfc.experiment.config.schema import Config
from dpkfc.files import expanded
from dpkfc.models.classifier import with_frozen_backbone
from dpkfc.models.features import Features
from dpkfc.models.trainable import head_of, set_trainable
from dpkfc.privacy.streams import Streams
from dpkfc.releases.federated.coordinator import Federation
from dpkfc.releases.posterior.variational import Variational
from dpkfc.releases.sgd.continual import mix_in
from dpkfc.releases.sgd.pretraining import pretrain
from dpkfc.releases.single import SingleRelease
from dpkfc.training.augment import Augment
from dpkfc.training.auto import is_linear
from dpkfc.training.loop import Hook, train
from dpkfc.training.steps import PrivateTraining, Training
from dpkfc.training.unaccounted import permitted


def build_model(config: Config, data: Data, device: torch.device, channels_last: bool) -> nn.Module:
    """Build a config's model, with its seeded starting weights, and check that it fits the data."""
    with seeded(Streams.create(config.seed).seed("initialisation"), CPU):
        model: nn.Module = registry.models.build(config.model, data)
        if config.parent.path:
            parent.load_weights(config, model)
        if config.trainable != "all":  # "all" leaves frozen what the builder froze
            set_trainable(model, config.trainable, lora_rank=config.lora_rank)
    is_fresh = config.model.name == "logreg" or with_frozen_backbone(model)
    if config.lr == "auto" and is_fresh and is_linear(model) and not config.parent.path:
        for parameter in trainable_parameters(model).values():
            nn.init.zeros_(parameter)  # the loss is convex, and a random start is noise to undo
    if with_frozen_backbone(model):
        model.backbone.eval()
    model.to(device)
    if channels_last:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
    inputs, targets = synthetic_like(*data.example(device), varied=False)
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
    return model


@dataclass(frozen=True)
class Assembly:
    """The parts of a run. Behind a frozen backbone, `training` holds only the head of `model`."""

    config: Config
    model: nn.Module
    training: Training
    data: Data
    features: Features | None

    def prepare(self, resuming: bool = False) -> Data:
        """Do the slow work that a launcher leaves to its job, and return what `training` reads."""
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
        if isinstance(self.model, SingleRelease):
            self.model.prepare(Path(str(config.cache_root)))
        if config.pretrain_steps and pixels:
            seed, head = Streams.create(config.seed).seed("pretraining"), head_of(self.model)[-1]
            steps = min(config.pretrain_steps, most)
            pretrain(self.model, head, self.data.shape, replace(pixels, top=1), steps, seed)
            Ranks.current().copy_leader(self.model)
        if steps := min(config.public_phase.steps, most):
            run_public_phase(config, self.training, self.public(), steps)

    def fit(self, training: Training, fetch: Fetch, *hooks: Hook) -> None:
        """Run the loop on `training`, with the config's learning rate and schedule."""
        noise = training.plan.noise_multiplier if training.plan and self.config.lr_over_noise else 0
        rates = [rate / (noise or 1) for rate in training.base_rates]
        train(training, fetch, rates, build_lr_schedule(self.config), *hooks)
        if isinstance(training.model, Variational):
            training.model.settle()

    def public(self) -> Data:
        """Load the public rows, as the trained part of the model reads them."""
        return public_rows(self.config, self.data, self.features).resident(device_of(self.model))


def assemble(
    config: Config, data: Data, device: torch.device, federation: Federation | None = None
) -> Assembly:
    """Build all the parts of a run, and refuse it now if they do not fit together."""
    _check_roles_file(config)
    # Channels-last convolutions are faster, but Opacus computes wrong gradients for them.
    model = build_model(config, data, device, channels_last=config.engine != "opacus")
    check_inference(config, data, model)
    _check_image_options(config, data, model)
    evaluator_of(config, data)
    if config.public_phase.patience and not config.public_phase.steps:
        raise UsageError("public_phase.patience needs public_phase.steps, as the most to take")
    if config.trains_on_public:
        public_rows(config, data)
    features, trained = None, model
    if with_frozen_backbone(model) and not config.augment.views:  # views have no cached features
        folder = None if config.fast else Path(str(config.cache_root), "features")
        options = "".join(repr(x) for x in settings(config).items() if x[0].startswith("model."))
        limit, trained = config.physical_batch_size, model.head
        features = Features(model, folder, device, autocast_of(config), limit, options)
    config = with_numbers(config, data, trained, features)
    training = build_training(config, data, trained, device, features, federation=federation)
    return Assembly(config, model, training, data, features)


def _check_roles_file(config: Config) -> None:
    path = config.dataset.name == "csv" and (config.dataset.model_extra or {}).get("roles")
    if path and config.release and Roles.read(expanded(path)).unprotected:
        raise UsageError(
            f"dataset.roles={path} was found by a run without release=true, and can give "
            "rows away. "
            "Leave it out, so that this run pays for the roles."
        )


def _check_image_options(config: Config, data: Data, model: nn.Module) -> None:
    if config.augment.views:
        Augment(**dict(config.augment))(synthetic_like(*data.example(), varied=False)[0])
    if config.pretrain_steps:
        in_head = {p for layer in head_of(model) for p in layer.parameters()}
        if not (data.pixels and in_head and set(trainable_parameters(model).values()) - in_head):
            raise UsageError(
                "pretrain_steps needs images, and a model with trainable layers before a linear "
                "head. Set pretrain_steps=0, or choose a model such as cnn."
            )
