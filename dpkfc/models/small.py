"""The small networks of the DP literature."""

import itertools
import math
from typing import Annotated

import torch
from pydantic import PositiveInt
from torch import nn

from dpkfc.data import Data
from dpkfc.models.shapes import feature_count, grid_shape, image_shape
from dpkfc.registry import models, option

GROUPS = 4


@models.register("logreg")
def logreg(data: Data) -> nn.Module:
    """Build one linear layer."""
    return nn.Sequential(nn.Flatten(), nn.Linear(feature_count(data, "logreg"), data.classes))


@models.register("mlp")
def mlp(
    data: Data,
    *,
    hidden: Annotated[list[PositiveInt], option("the hidden layers' widths")] = [512, 256],  # noqa: B006
) -> nn.Module:
    """Build a perceptron with ReLU."""
    widths = [feature_count(data, "mlp"), *hidden]
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], data.classes))


@models.register("cnn")
def cnn(
    data: Data,
    *,
    pool_first: Annotated[bool, option("pool before ReLU: the same results, sooner")] = False,
) -> nn.Module:
    """Build the DP-KFC paper's CNN for images, or a strided one for signals or volumes."""
    channels, *space = grid_shape(data, "cnn", least_side=4)
    if len(space) != 2:
        return _strided(channels, space, data.classes)
    height, width = space

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        after = [nn.MaxPool2d(2), nn.ReLU()] if pool_first else [nn.ReLU(), nn.MaxPool2d(2)]
        return [nn.Conv2d(inputs, outputs, 3, padding=1), *after]

    return nn.Sequential(
        *block(channels, 16),
        *block(16, 32),
        *(nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128), nn.ReLU()),
        nn.Linear(128, data.classes),
    )


def normalised(
    axes: int, inputs: int, outputs: int, kernel: int = 3, stride: int = 1
) -> list[nn.Module]:
    """Make a convolution, a GroupNorm and a ReLU, which divide sizes by `stride`, rounding up."""
    convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    layer = convolution(inputs, outputs, kernel, stride, kernel // 2)
    return [layer, nn.GroupNorm(GROUPS, outputs), nn.ReLU()]


def _strided(channels: int, space: list[int], classes: int) -> nn.Module:
    """It shrinks any input to a few positions, or the noise in a wide head would drown it."""
    kernel, enough = (9, 8) if len(space) == 1 else (3, 4)
    layers: list[nn.Module] = []
    for width in itertools.chain([16], itertools.repeat(32)):
        layers += normalised(len(space), channels, width, kernel, stride=2)
        channels, space = width, [-(-size // 2) for size in space]
        if len(space) == 1 and space[0] > 64:  # a sound's pitch shows in its peaks, in any phase
            layers.append(nn.MaxPool1d(4))
            space = [space[0] // 4]
        if width > 16 and max(space) <= enough:
            break
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(space), classes))


@models.register("tanh_cnn")
def tanh_cnn(data: Data) -> nn.Module:
    """Build the CNN of Tramer and Boneh (arXiv 2011.11660)."""
    shape = image_shape(data, "tanh_cnn", least_side=16)
    features = nn.Sequential(
        *(nn.Conv2d(shape[0], 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        nn.Flatten(),
    )
    width = features(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(*features, nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, data.classes))
