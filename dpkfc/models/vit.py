"""A small vision transformer."""

from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.models.shapes import image_shape
from dpkfc.registry import models, option

_HEADS = 4


class Block(nn.Module):
    """Applies self-attention and then an MLP, each after a LayerNorm and with a residual path."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TinyVit(nn.Module):
    """Classifies images by their class token, after some transformer blocks."""

    def __init__(
        self,
        channels: int,
        patch: int,
        patches: int,
        classes: int,
        width: int = 64,
        blocks: int = 2,
    ) -> None:
        super().__init__()
        self.embed = nn.Conv2d(channels, width, patch, stride=patch)
        # At the usual 0.02, a short private run ends before the positions show beside the patches.
        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, patches + 1, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(images), -1, -1), patches], dim=1)
        return self.head(self.blocks(x + self.positions)[:, 0])


@models.register("tiny_vit")
def tiny_vit(
    data: Data,
    *,
    patch: Annotated[
        int | None, option("a patch's side; null is a quarter of the image's", gt=0)
    ] = None,
    width: Annotated[int, option("a multiple of 4", gt=0, multiple_of=_HEADS)] = 64,
    layers: Annotated[int, option("transformer blocks", gt=0)] = 2,
) -> nn.Module:
    """Build a small vision transformer for the data's image size and classes."""
    channels, rows, columns = image_shape(data, "tiny_vit", least_side=patch or 4)
    patch = patch or min(rows, columns) // 4
    patches = (rows // patch) * (columns // patch)
    return TinyVit(channels, patch, patches, data.classes, width, layers)
