"""A small residual network, with group normalisation in place of batch normalisation."""

from typing import Annotated

from torch import Tensor, nn

from dpkfc.data import Data
from dpkfc.models.shapes import image_shape
from dpkfc.registry import models, option

_GROUPS = 8


class Residual(nn.Module):
    """Adds two convolutions to its input, which is projected if the shape changes."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first, second = _normalised(inputs, outputs, 3, stride), _normalised(outputs, outputs, 3, 1)
        self.path = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu()


def _normalised(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(_GROUPS, outputs))


@models.register("small_resnet")
def small_resnet(
    data: Data,
    *,
    width: Annotated[int, option("the first stage's channels", gt=0, multiple_of=_GROUPS)] = 32,
    blocks: Annotated[int, option("in each of three stages", gt=0)] = 1,
) -> nn.Module:
    """Build a ResNet of three stages, which double the channels and halve the side."""
    channels, _, _ = image_shape(data, "small_resnet", least_side=4)
    layers, inputs = [_normalised(channels, width, 3, 1), nn.ReLU()], width
    for outputs in (width * 2**stage for stage in range(3) for _ in range(blocks)):
        layers.append(Residual(inputs, outputs, outputs // inputs))
        inputs = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, data.classes)
    return nn.Sequential(*layers, *head)
