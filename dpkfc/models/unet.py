"""A U-Net for masks of images and volumes, with group normalisation."""

import itertools
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.errors import UsageError
from dpkfc.models.small import GROUPS, normalised
from dpkfc.registry import models, option


class UNet(nn.Module):
    """Halves its input at each level, and joins each on the way back (arXiv 1505.04597).

    It maps [B, channels, *space] of any size to the logits [B, classes, *space].
    """

    def __init__(self, axes: int, channels: int, classes: int, widths: list[int]) -> None:
        super().__init__()
        steps = [*itertools.pairwise(widths)]
        self.first = nn.Sequential(*normalised(axes, channels, widths[0]))
        self.down = nn.ModuleList(
            nn.Sequential(*normalised(axes, a, b, stride=2), *normalised(axes, b, b))
            for a, b in steps
        )
        self.up = nn.ModuleList(nn.Sequential(*normalised(axes, a + b, a)) for a, b in steps[::-1])
        self.head = (nn.Conv2d if axes == 2 else nn.Conv3d)(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.first(x), []
        for down in self.down:
            skipped.append(x)
            x = down(x)
        for up, skip in zip(self.up, skipped[::-1], strict=True):
            x = up(torch.cat([skip, functional.interpolate(x, skip.shape[2:])], 1))
        return self.head(x)


@models.register("unet")
def unet(
    data: Data,
    *,
    width: Annotated[int, option("the first level's channels", gt=0, multiple_of=GROUPS)] = 8,
    levels: Annotated[int, option("each has twice the channels of the last", ge=2, le=6)] = 3,
) -> nn.Module:
    """Build a U-Net. It is narrow, since the noise grows with the number of weights."""
    if data.objective != "segmentation":
        raise UsageError(
            "model=unet predicts masks. Set dataset.objective=segmentation, or choose model=cnn."
        )
    channels, *space = data.shape
    return UNet(len(space), channels, data.classes, [width << level for level in range(levels)])
