"""Join the parts of a run. Everything that can be refused is refused here, before training."""

import re
from fractions import Fraction

import torch
from torch import nn

from dpkfc import registry
from dpkfc.allocator import keep_freed_memory
from dpkfc.config.schema import Config
from dpkfc.data import Data
from dpkfc.engine.batches import Batch, example_losses, trainable_parameters
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import seeded
from dpkfc.errors import UsageError
from dpkfc.models.trainable import set_trainable
from dpkfc.parts.methods import build_preconditioner
from dpkfc.privacy.plan import Schedule
from dpkfc.privacy.streams import Streams
from dpkfc.training.api import make_private
from dpkfc.training.losses import cross_entropy
from dpkfc.training.plain import PlainTraining
from dpkfc.training.steps import Training

FAST_STEPS = 3
CPU = torch.device("cpu")


def check_device_name(config: Config) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", config.device):
        raise UsageError(f"device={config.device} is not valid: use auto, cpu, cuda or cuda:N")


def choose_device(config: Config, local_rank: int = 0) -> torch.device:
    check_device_name(config)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "cpu" or (config.device == "auto" and not count):
        keep_freed_memory()
        return CPU
    index = int(config.device.partition(":")[2] or local_rank % max(count, 1))
    if index >= count:
        raise UsageError(
            f"device={config.device}, but torch sees {count} CUDA devices here. "
            "Use device=cpu, or device=auto to take a GPU where there is one."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def epochs_of(config: Config, dataset_size: int) -> float:
    few_steps = Fraction(FAST_STEPS * config.batch_size, dataset_size)
    return min(config.epochs, few_steps) if config.fast else config.epochs


def example_of(data: Data, device: torch.device) -> tuple[Batch, Batch]:
    """No rows, only the shapes and types, from which the engine makes its own examples."""
    return data.fetcher(data.train, device)(torch.zeros(0, dtype=torch.long))


def build_model(config: Config, data: Data, device: torch.device, channels_last: bool) -> nn.Module:
    with seeded(Streams.create(config.seed).seed("initialisation"), CPU):
        model: nn.Module = registry.models.build(config.model, data)
        if config.trainable != "all":  # "all" leaves frozen what the builder froze
            set_trainable(model, config.trainable, lora_rank=config.lora_rank)
    model.to(device)
    if channels_last:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    inputs, targets = synthetic_like(*example_of(data, device), varied=False)
    try:
        with torch.no_grad(), evaluating(model):
            example_losses(model, cross_entropy, inputs, torch.full_like(targets, data.classes - 1))  # type: ignore[arg-type]
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise UsageError(
            f"model={config.model.name} does not fit dataset={config.dataset.name}, which has "
            f"examples of shape {data.shape} and {data.classes} classes: "
            f"{str(error).splitlines()[0]}. Choose another model."
        ) from error
    return model


def build_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    parameters = list(trainable_parameters(model).values())
    return registry.optimizers.build(config.optimizer, parameters, config.lr)


def autocast_of(config: Config) -> torch.dtype | None:
    return torch.bfloat16 if config.precision == "bfloat16" else None


def build_training(config: Config, data: Data, model: nn.Module, device: torch.device) -> Training:
    if config.release and not (config.method.private and config.noise_multiplier != 0):
        raise UsageError("release=true needs noise: choose a private method, or set release=false")
    if config.release and config.diagnostics:
        raise UsageError(
            "diagnostics=true reads the data without noise, which release=true forbids"
        )
    size, optimizer = len(data.train), build_optimizer(config, model)
    epochs, preconditioner = epochs_of(config, size), build_preconditioner(config, data)
    if not config.method.private:
        schedule = Schedule.for_epochs(size, config.batch_size, epochs)
        limit, autocast = config.physical_batch_size, autocast_of(config)
        return PlainTraining(
            model, optimizer, cross_entropy, schedule, config.seed, limit, autocast
        )
    return make_private(
        model,
        optimizer,
        cross_entropy,
        dataset_size=size,
        batch_size=config.batch_size,
        epochs=epochs,
        epsilon=config.epsilon,
        noise_multiplier=config.noise_multiplier,
        delta=config.delta,
        clip=config.clip,
        clipping=config.clipping,
        accountant=config.privacy.accountant,
        preconditioner=preconditioner,
        seed=None if config.release else config.seed,
        physical_batch_size=config.physical_batch_size,
        autocast=autocast_of(config),
        example=example_of(data, device),
        engine=config.engine,
    )


def assemble(config: Config, data: Data, device: torch.device) -> Training:
    # Channels-last convolutions are faster, but Opacus computes wrong gradients for them.
    model = build_model(config, data, device, channels_last=config.engine != "opacus")
    return build_training(config, data, model, device)
