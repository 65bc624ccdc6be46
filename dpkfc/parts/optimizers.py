"""Optimizers. They see only noisy gradients, so any of them keeps the guarantee."""

from typing import Annotated

from torch import nn, optim

from dpkfc.registry import optimizers, option

Decay = Annotated[float, option("weight decay", ge=0)]
Beta1 = Annotated[float, option("the decay of the mean", ge=0, lt=1)]
Beta2 = Annotated[float, option("the decay of the mean square", ge=0, lt=1)]


@optimizers.register("sgd")
def sgd(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    momentum: Annotated[float, option("heavy-ball momentum", ge=0, lt=1)] = 0.9,
    weight_decay: Decay = 0.0,
) -> optim.Optimizer:
    return optim.SGD(parameters, lr, momentum, weight_decay=weight_decay)


@optimizers.register("adam")
def adam(
    parameters: list[nn.Parameter], lr: float, *, beta1: Beta1 = 0.9, beta2: Beta2 = 0.999
) -> optim.Optimizer:
    return optim.Adam(parameters, lr, (beta1, beta2))


@optimizers.register("adamw")
def adamw(
    parameters: list[nn.Parameter],
    lr: float,
    *,
    beta1: Beta1 = 0.9,
    beta2: Beta2 = 0.999,
    weight_decay: Decay = 0.01,
) -> optim.Optimizer:
    return optim.AdamW(parameters, lr, (beta1, beta2), weight_decay=weight_decay)
