"""A convolutional layer's matrix products, as 1 x 1 convolutions.

On a CPU, torch convolves with another library than it multiplies with, which can be twice as fast.
A plain step has that library for these layers, and so should a private one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from dpkfc.engine.layout import MatrixForm

_LEAST_PRODUCTS = 2**23  # a smaller job never repays the preparation for its shape


def suits(form: MatrixForm, rows: Tensor, outputs: int) -> bool:
    """Tell whether a product of this layer's rows with `outputs` columns should be convolved."""
    backend: Any = torch.backends.mkldnn
    is_large = len(form.shape) > 2 and rows.numel() * outputs >= _LEAST_PRODUCTS
    is_plain = rows.is_cpu and rows.dtype == torch.float32 and backend.is_available()
    return is_large and is_plain and backend.conv.fp32_precision in ("none", "ieee")


def addmm(shift: Tensor | None, rows: Tensor, matrix: Tensor, *, beta: float = 1) -> Tensor:
    """Compute beta x shift + rows @ matrix."""
    result = functional.conv2d(_as_image(rows), matrix.T[:, :, None, None])[0, :, :, 0].T
    return result if shift is None else result.add_(shift, alpha=beta)


def sum_of_products(d: Tensor, a: Tensor) -> Tensor:
    """Compute d.T @ a."""
    shape = (d.shape[1], a.shape[1], 1, 1)
    found: Tensor = grad.conv2d_weight(_as_image(a), shape, _as_image(d))
    return found.flatten(1)


def _as_image(rows: Tensor) -> Tensor:
    """[n, width] -> [1, width, n, 1], with the channels last."""
    return rows[None, :, None].permute(0, 3, 1, 2)
