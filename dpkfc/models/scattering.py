"""Models on 2-D scattering features (Tramer and Boneh, arXiv 2011.11660), which need no data."""

from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data, Pixels
from dpkfc.extras import require
from dpkfc.models.classifier import Classifier, zero_head
from dpkfc.models.shapes import image_shape
from dpkfc.registry import models

_SCALES, _PATHS, _GROUPS = 2, 81, 27  # two scales and eight angles give 81 paths


class Scattering(nn.Module):
    """Computes a scattering transform, and normalises each example by itself.

    [B, C, H, W] -> [B, 81 C, H / 4, W / 4].
    """

    def __init__(self, pixels: Pixels, height: int, width: int) -> None:
        # kymatio's usual entry point loads its 3-D module too, which current SciPy breaks.
        kymatio = require("kymatio.scattering2d.frontend.torch_frontend", "scattering")
        super().__init__()
        self._pixels, self.transform = pixels, kymatio.ScatteringTorch2D(_SCALES, (height, width))

    def forward(self, images: Tensor) -> Tensor:
        brightness = images * self._pixels.deviation + self._pixels.mean
        return functional.group_norm(self.transform(brightness.contiguous()).flatten(1, 2), _GROUPS)

    def extra_repr(self) -> str:
        return f"mean={self._pixels.mean}, deviation={self._pixels.deviation}"


@models.register("scatter_linear")
def scatter_linear(data: Data) -> nn.Module:
    """Build a linear classifier on scattering features, with its weights at zero."""
    backbone, (channels, height, width) = _backbone(data, "scatter_linear", least_side=8)
    return Classifier(backbone, zero_head(channels * height * width, data.classes))


@models.register("scatter_cnn")
def scatter_cnn(data: Data) -> nn.Module:
    """Build a small convolutional network with tanh activations on scattering features."""
    backbone, (channels, height, width) = _backbone(data, "scatter_cnn", least_side=20)
    left = ((height + 1) // 2 - 2) * ((width + 1) // 2 - 2)
    head = nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, stride=2, padding=1), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(32 * left, 32), nn.Tanh(), nn.Linear(32, data.classes)),
    )
    return Classifier(backbone, head)


def _backbone(data: Data, model: str, least_side: int) -> tuple[Scattering, tuple[int, int, int]]:
    channels, height, width = image_shape(data, model, least_side)
    backbone = Scattering(data.pixels or Pixels(mean=0, deviation=1), height, width)
    return backbone, (_PATHS * channels, height >> _SCALES, width >> _SCALES)
