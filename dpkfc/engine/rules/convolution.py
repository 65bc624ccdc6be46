"""Convolutions in one to three dimensions: linear layers whose inputs are patches.

Padding modes other than zeros reach this file as an input that is already padded.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.layout import BatchAxis, MatrixForm
from dpkfc.engine.numerics import precise
from dpkfc.engine.patches import Patches, Window
from dpkfc.engine.rules.table import Component, Direct, Product, rule
from dpkfc.engine.terms import Dense

Sizes: TypeAlias = int | Sequence[int]


@rule(torch.conv1d, torch.conv2d, torch.conv3d)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> list[Component]:
    """Describe a batched convolution as the product of its weight with its input's patches."""
    if input.ndim != weight.ndim:
        return []
    kernel = weight.shape[2:]
    strides, dilations = _each_axis(stride, kernel), _each_axis(dilation, kernel)
    reach = [gap * (size - 1) for size, gap in zip(kernel, dilations, strict=True)]
    if padding == "same":
        pads = [(total // 2, total - total // 2) for total in reach]
    else:
        pads = [
            (pad, pad) for pad in _each_axis(0 if isinstance(padding, str) else padding, kernel)
        ]
    places = [
        (size + sum(pad) - span - 1) // step + 1
        for size, pad, span, step in zip(input.shape[2:], pads, reach, strides, strict=True)
    ]
    window = Window(kernel, strides, dilations, pads, places, groups)
    form = MatrixForm(tuple(weight.shape), (0,), (*range(2, weight.ndim), 1), groups)
    return [Product(weight, bias, form, input, partial(Patches, window), partial(_pixels, groups))]


@rule(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> list[Component]:
    """Describe a transposed convolution as a product in which the roles swap.

    Each input pixel meets a patch of the output's gradient.
    """
    if input.ndim != weight.ndim:
        return []
    kernel = weight.shape[2:]
    pads = [(pad, pad) for pad in _each_axis(padding, kernel)]
    strides, dilations = _each_axis(stride, kernel), _each_axis(dilation, kernel)
    window = Window(kernel, strides, dilations, pads, input.shape[2:], groups)
    form = MatrixForm(tuple(weight.shape), (*range(2, weight.ndim), 1), (0,), groups)
    return [
        Product(weight, None, form, input, partial(_pixels, groups), partial(Patches, window)),
        Direct(bias, lambda d, batch: Dense(_pixels(1, precise(d), batch).sum((1, 2)))),
    ]


def _pixels(groups: int, images: Tensor, batch: BatchAxis) -> Tensor:
    """[B, channels, *space] -> [B, G, T, channels / G]; a view if the images are channels-last."""
    rows = batch.first(images).movedim(2, -1)
    return rows.reshape(batch.examples, -1, groups, images.shape[1] // groups).transpose(1, 2)


def _each_axis(value: Sizes, kernel: Sequence[int]) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * len(kernel) if len(values) == 1 else values
