"""Convolutions in one to three dimensions: linear layers whose inputs are patches.

Padding modes other than zeros reach this file as an input that is already padded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.layout import BatchAxis, MatrixForm
from dpkfc.engine.numerics import precise
from dpkfc.engine.rules.table import Direct, Part, Product, rule
from dpkfc.engine.terms import Dense

Sizes: TypeAlias = int | Sequence[int]


@dataclass(frozen=True)
class Window:
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[tuple[int, int]]  # before and after, an axis
    places: Sequence[int]  # where the window is applied, an axis
    groups: int


class Patches:
    """The patches of images as rows [B, G, T, kernel x channels], formed only when indexed."""

    def __init__(self, window: Window, images: Tensor, batch: BatchAxis) -> None:
        self.window, self.device = window, images.device
        self.images = batch.first(images.detach())  # [B, images an example, channels, *space]
        count, frames, channels = self.images.shape[:3]
        width = math.prod(window.kernel) * channels // window.groups
        self.shape = torch.Size((count, window.groups, frames * math.prod(window.places), width))

    def __getitem__(self, examples: slice) -> Tensor:
        window = self.window
        images = precise(self.images[examples]).movedim(2, -1)
        padding = [amount for pair in reversed(window.padding) for amount in pair]
        if any(padding):
            images = functional.pad(images, [0, 0, *padding])
        count, frames, *_, channels = images.shape
        channels //= window.groups
        example, frame, *space, channel = images.stride()
        # Each axis of the strided view, as (size, stride).
        leading = [(count, example), (window.groups, channels * channel)]
        places = [(frames, frame), *_axes(window.places, window.stride, space)]
        patch = [*_axes(window.kernel, window.dilation, space), (channels, channel)]
        # The copy is fast along a long run of memory: the channels or, if they are few, a line.
        positions_last = channels < 4
        axes = leading + (patch + places if positions_last else places + patch)
        view = images.as_strided([size for size, _ in axes], [stride for _, stride in axes])
        _, groups, positions, width = self.shape
        if positions_last:
            return view.reshape(count, groups, width, positions).mT
        return view.reshape(count, groups, positions, width)


def _axes(sizes: Sequence[int], steps: Sequence[int], space: list[int]) -> list[tuple[int, int]]:
    return [(size, step * unit) for size, step, unit in zip(sizes, steps, space, strict=True)]


@rule(torch.conv1d, torch.conv2d, torch.conv3d)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> list[Part]:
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
) -> list[Part]:
    """The roles swap: each input pixel meets a patch of the output's gradient."""
    if input.ndim != weight.ndim:
        return []
    kernel = weight.shape[2:]
    pads = [(pad, pad) for pad in _each_axis(padding, kernel)]
    strides, dilations = _each_axis(stride, kernel), _each_axis(dilation, kernel)
    window = Window(kernel, strides, dilations, pads, input.shape[2:], groups)
    form = MatrixForm(tuple(weight.shape), (*range(2, weight.ndim), 1), (0,), groups)
    return [
        Product(weight, None, form, input, partial(_pixels, groups), partial(Patches, window)),
        Direct(bias, lambda d, batch: Dense(_pixels(1, d, batch).sum((1, 2)))),
    ]


def _pixels(groups: int, images: Tensor, batch: BatchAxis) -> Tensor:
    """[B, channels, *space] -> [B, G, T, channels / G]; a view if the images are channels-last."""
    rows = batch.first(precise(images)).movedim(2, -1)
    return rows.reshape(batch.examples, -1, groups, images.shape[1] // groups).transpose(1, 2)


def _each_axis(value: Sizes, kernel: Sequence[int]) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * len(kernel) if len(values) == 1 else values
