"""The patches that a convolution sees, as rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.layout import BatchAxis
from dpkfc.engine.rows import LazyRows, chunks

_Axes = tuple[tuple[int, int], ...]  # a size and a stride for each axis of a strided view


@dataclass(frozen=True)
class Window:
    """Describes how a convolution's kernel slides over its input."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[tuple[int, int]]  # before and after, an axis
    places: Sequence[int]  # where the window is applied, an axis
    groups: int


class Patches(LazyRows):
    """Unfolds images into the rows [B, G, T, kernel x channels] that a convolution multiplies.

    The rows take many times the memory of their images, so they are formed on demand.
    """

    def __init__(self, window: Window, images: Tensor, batch: BatchAxis) -> None:
        self._window = window
        self._images = batch.first(images).movedim(2, -1)  # [B, frames, *space, channels]
        self._channels = images.shape[1] // window.groups
        positions = self._images.shape[1] * math.prod(window.places)
        width = math.prod(window.kernel) * self._channels
        self.shape = torch.Size((batch.examples, window.groups, positions, width))
        self.device, self.dtype = images.device, images.dtype

    def __getitem__(self, examples: slice) -> Tensor:
        window, channels = self._window, self._channels
        images = _pad(self._images[examples], window.padding)
        count, (places, patch) = len(images), self._view_of(images)
        leading = ((count, images.stride(0)), (window.groups, channels * images.stride(-1)))
        # The copy is fast along a long run of memory: the channels or, if they are few, a line.
        positions_last = channels < 4
        axes = leading + (patch + places if positions_last else places + patch)
        view = images.as_strided([size for size, _ in axes], [stride for _, stride in axes])
        _, groups, positions, width = self.shape
        if positions_last:
            return view.reshape(count, groups, width, positions).mT
        return view.reshape(count, groups, positions, width)

    def products_with(self, outputs: Tensor) -> Tensor | None:
        # With few channels, unfolding costs less than a copy of d. cuDNN is slow with many groups.
        if not (outputs.is_cpu and outputs.dtype == torch.float32 and self._channels >= 8):
            return None
        count, groups, _, width = outputs.shape
        results = outputs.new_empty(count, groups * width, *self._window.kernel, self._channels)
        each = max(outputs[0].numel() + self._images[0].numel(), results[0].numel())
        for part in chunks(count, each, self.device):
            results[part] = self._by_convolution(outputs[part], self._images[part]).movedim(2, -1)
        return results.view(count, groups, width, -1)

    def _view_of(self, images: Tensor) -> tuple[_Axes, _Axes]:
        """The axes of the positions and those of one patch, in images that are padded."""
        window, (_, frame, *space, channel) = self._window, images.stride()
        return (
            ((images.shape[1], frame), *_axes(window.places, window.stride, space)),
            (*_axes(window.kernel, window.dilation, space), (self._channels, channel)),
        )

    def _by_convolution(self, outputs: Tensor, images: Tensor) -> Tensor:
        """The weight gradient of one convolution with a group for each example: [B, O, C, ...]."""
        window, (count, groups, _, _), frames = self._window, outputs.shape, images.shape[1]
        images = _pad(images, [(0, b - a) for a, b in window.padding])
        # Both as [frames, examples x channels, *space].
        images = images.movedim(-1, 2).transpose(0, 1).contiguous().flatten(1, 2)
        d = outputs.unflatten(2, (frames, -1)).permute(2, 0, 1, 4, 3).contiguous()
        d = d.view(frames, -1, *window.places)
        weight = d.new_empty(d.shape[1], self._channels, *window.kernel)
        padding = [before for before, _ in window.padding]
        geometry = (window.stride, padding, window.dilation, False, [0] * len(padding))
        _, gradient, _ = torch.ops.aten.convolution_backward(
            d, images, weight, None, *geometry, count * groups, [False, True, False]
        )
        return gradient.unflatten(0, (count, -1))


def _pad(images: Tensor, padding: Sequence[tuple[int, int]]) -> Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(images, [0, 0, *amounts]) if any(amounts) else images


def _axes(sizes: Sequence[int], steps: Sequence[int], space: list[int]) -> list[tuple[int, int]]:
    return [(size, step * unit) for size, step, unit in zip(sizes, steps, space, strict=True)]
