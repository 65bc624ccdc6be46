"""Optimizers. They see only noisy gradients, so any of them keeps the guarantee."""

from typing import Annotated, Literal

from torch import nn, optim

from dpkfc.registry import optimizers, option
from dpkfc.training.optimizers import AdamBC, DiSK

Decay = Annotated[float, option("weight decay", ge=0)]
Beta1 = Annotated[float, option("the decay of the mean", ge=0, lt=1)]
Beta2 = Annotated[float, option("the decay of the mean square", ge=0, lt=1)]
Momentum = Annotated[float, option("heavy-ball momentum", ge=0, lt=1)]
Floor = Annotated[float, option("the least mean square, over the noise's variance", gt=0)]


@optimizers.register("sgd")
def sgd(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    momentum: Momentum = 0.9,
    weight_decay: Decay = 0.0,
) -> optim.Optimizer:
    """Build SGD with momentum."""
    return optim.SGD(parameters, lr, momentum, weight_decay=weight_decay)


@optimizers.register("adam")
def adam(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    beta1: Beta1 = 0.9,
    beta2: Beta2 = 0.999,
    eps: Annotated[float, option("added to the root of the mean square", gt=0)] = 1e-8,
) -> optim.Optimizer:
    """Build Adam."""
    return optim.Adam(parameters, lr, (beta1, beta2), eps)


@optimizers.register("adamw")
def adamw(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    beta1: Beta1 = 0.9,
    beta2: Beta2 = 0.999,
    weight_decay: Decay = 0.01,
) -> optim.Optimizer:
    """Build Adam with decoupled weight decay."""
    return optim.AdamW(parameters, lr, (beta1, beta2), weight_decay=weight_decay)


@optimizers.register("adambc")
def adambc(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    beta1: Beta1 = 0.9,
    beta2: Beta2 = 0.999,
    floor: Floor = 0.3,
) -> optim.Optimizer:
    """Build DP-AdamBC, which subtracts the noise's variance from Adam's second moment."""
    return AdamBC(parameters, lr, (beta1, beta2), floor)


@optimizers.register("disk")
def disk(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    base: Annotated[Literal["sgd", "adam", "adambc"], option("what follows the filter")] = "sgd",
    kappa: Annotated[float, option("the weight of a new gradient", gt=0, le=1)] = 0.7,
    gamma: Annotated[float | None, option("the look ahead; null takes one pass", gt=0)] = 0.5,
) -> optim.Optimizer:
    """Build DiSK's Kalman filter in front of the `base` optimizer, which keeps its defaults."""
    return DiSK(optimizers[base](parameters, lr), kappa, gamma)
