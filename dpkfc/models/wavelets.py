"""A linear model on fixed wavelet features, which need no data.

They are scattering coefficients, with two changes. The first layer also keeps the signs of its
responses, and roots are taken, so that faint patterns count nearly as much as bright ones.
"""

import math
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data, Pixels
from dpkfc.models.classifier import Classifier, zero_head
from dpkfc.models.shapes import image_shape
from dpkfc.registry import models, option

_ANGLES, _SECOND_ANGLES = 8, 4
_PATHS = 1 + (2 + 3 + 2 * _SECOND_ANGLES) * _ANGLES
_CELL, _BLUR = 4, 1.3  # in pixels: the spacing of the local averages, and their deviation
_USUAL_WIDTH, _USUAL_HEIGHT = 0.14, 0.2  # deviations of a character's ink, as shares of the side


class Wavelets(nn.Module):
    """Computes local averages of wavelet responses, and normalises each example by itself.

    [B, C, H, W] -> [B, 105 C, H / 4, W / 4].
    """

    def __init__(self, pixels: Pixels, upright: bool) -> None:
        super().__init__()
        self._pixels, self._upright = pixels, upright
        self.fine, self.coarse = Morlet(1, _ANGLES, stride=1), Morlet(2, _ANGLES, stride=2)
        self.after_fine = Morlet(2, _SECOND_ANGLES, stride=2)
        self.after_coarse = Morlet(1, _SECOND_ANGLES, stride=1)

    def forward(self, images: Tensor) -> Tensor:
        ink = images * self._pixels.deviation + self._pixels.mean
        ink = _root(upright(ink) if self._upright else ink, 2)
        even, odd = self.fine(ink)
        fine, coarse = _modulus(even, odd), _modulus(*self.coarse(ink))
        # An even filter's negative part is left out, since its local mean is the positive part's.
        signed = torch.cat([even, odd, -odd], 1).relu()
        second = _modulus(*self.after_fine(fine)), _modulus(*self.after_coarse(coarse))
        height, width = images.shape[2:]
        means = [_averaged(x, height, width) for x in (ink, fine, coarse, signed, *second)]
        return torch.cat([functional.group_norm(_root(x, 3), 1) for x in means], 1)

    def extra_repr(self) -> str:
        return f"mean={self._pixels.mean}, deviation={self._pixels.deviation}, {self._upright}"


class Morlet(nn.Module):
    """Filters each channel with Morlet wavelets, and returns the even and the odd responses.

    [B, C, H, W] -> twice [B, C x angles, H / stride, W / stride].
    """

    filters: Tensor

    def __init__(self, scale: int, angles: int, stride: int) -> None:
        super().__init__()
        deviation, frequency, slant = 0.8 * scale, 0.75 * math.pi / scale, 4 / angles
        self._stride, self._reach = stride, math.ceil(2.5 * deviation / math.sqrt(slant) + 0.5)
        y, x = torch.meshgrid(*[torch.arange(-self._reach, self._reach + 1.0)] * 2, indexing="ij")
        turn = math.pi * torch.arange(angles).view(-1, 1, 1, 1) / angles
        along, across = x * turn.cos() + y * turn.sin(), y * turn.cos() - x * turn.sin()
        envelope = (-(along**2 + (slant * across) ** 2) / (2 * deviation**2)).exp()
        envelope /= envelope.sum((2, 3), keepdim=True)
        even, odd = envelope * (frequency * along).cos(), envelope * (frequency * along).sin()
        even -= envelope * even.sum((2, 3), keepdim=True)  # so that a flat image gives zero
        self.register_buffer("filters", torch.cat([even, odd]), persistent=False)

    def forward(self, maps: Tensor) -> list[Tensor]:
        planes = maps.flatten(0, 1)[:, None]
        both = functional.conv2d(planes, self.filters, stride=self._stride, padding=self._reach)
        return [x.unflatten(0, maps.shape[:2]).flatten(1, 2) for x in both.chunk(2, 1)]


def upright(images: Tensor) -> Tensor:
    """Centre each image's ink, shear away its slant, and bring it towards a usual size."""
    with torch.autocast(images.device.type, enabled=False):
        ink = images.float().clamp(min=0).sum(1) + 1e-9  # a blank image counts as evenly grey
        ink = ink / ink.sum((1, 2), keepdim=True)
        y, x = (_centres(n, ink) * 2 - 1 for n in ink.shape[1:])  # from -1 to 1, as in affine_grid

        def mean(values: Tensor) -> Tensor:
            return (ink * values).sum((1, 2), keepdim=True)

        centre_x, centre_y = mean(x), mean(y[:, None])
        x, y = x - centre_x, y[:, None] - centre_y
        tall = mean(y * y).clamp(min=1e-3)
        slant = mean(x * y) / tall
        wide = mean((x - slant * y) ** 2).clamp(min=1e-3)
        # Only half of the way in width, which is what tells a 1 from a 0.
        zoom_x = (wide.sqrt() / (2 * _USUAL_WIDTH)).sqrt()
        zoom_y = tall.sqrt() / (2 * _USUAL_HEIGHT)
        rows = [zoom_x, slant * zoom_y, centre_x, 0 * slant, zoom_y, centre_y]
        grid = functional.affine_grid(torch.cat(rows, 1).view(-1, 2, 3), [*images.shape], False)
        moved = functional.grid_sample(images.float(), grid, "bicubic", align_corners=False)
        return moved.clamp(min=0).to(images)


def _root(values: Tensor, degree: int) -> Tensor:
    """Keep the sign, and stay linear near zero, where a root would magnify rounding errors."""
    return values * (values.abs() + 1e-4) ** (1 / degree - 1)


def _modulus(even: Tensor, odd: Tensor) -> Tensor:
    return torch.addcmul(even * even, odd, odd).sqrt()


def _averaged(maps: Tensor, height: int, width: int) -> Tensor:
    """Take a Gaussian average round each cell of the image, from maps of any resolution."""

    def weights(side: int, points: int) -> Tensor:
        gaps = (_centres(points, maps)[:, None] - _centres(side // _CELL, maps)) * side
        return (-((gaps / _BLUR) ** 2) / 2).exp() * side / (points * _BLUR * math.sqrt(2 * math.pi))

    across = maps.contiguous() @ weights(width, maps.shape[3])
    return (across.mT.contiguous() @ weights(height, maps.shape[2])).mT


def _centres(count: int, like: Tensor) -> Tensor:
    """The centres of `count` equal parts of [0, 1]."""
    return ((torch.arange(count, device=like.device) + 0.5) / count).to(like.dtype)


@models.register("wavelet_linear")
def wavelet_linear(
    data: Data,
    *,
    upright: Annotated[bool, option("straighten light handwriting on a dark ground")] = False,
) -> nn.Module:
    """Build a linear classifier on wavelet features, with its weights at zero."""
    channels, height, width = image_shape(data, "wavelet_linear", least_side=_CELL)
    features = _PATHS * channels * (height // _CELL) * (width // _CELL)
    head = zero_head(features, data.classes)
    return Classifier(Wavelets(data.pixels or Pixels(mean=0, deviation=1), upright), head)
