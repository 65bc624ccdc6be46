"""Linear layers on any number of positions, with the weight stored either way round."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.layout import BatchAxis, MatrixForm
from dpkfc.engine.rules.table import Product, rule


@rule(functional.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Product]:
    """Describe `F.linear` as a product with a weight [outputs, inputs]."""
    return _product(input, weight, bias, output_axis=0)


@rule(torch.addmm)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> list[Product]:
    """Describe `addmm`, as in Hugging Face's Conv1D, as a product with a transposed weight."""
    return [] if options else _product(mat1, mat2, input, output_axis=1)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def matmul(input: Tensor, other: Tensor, **options: Any) -> list[Product]:
    """Describe `x @ weight`, or `weight @ x` for a batch of matrices, as a product with no bias."""
    if input.ndim == 2 and other.ndim > 2 and not options:
        form = MatrixForm(tuple(input.shape), (0,), (1,))
        return [Product(input, None, form, other, _columns, _columns)]
    return [] if options else _product(input, other, None, output_axis=1)


def _product(input: Tensor, weight: Tensor, bias: Tensor | None, output_axis: int) -> list[Product]:
    if weight.ndim != 2 or (bias is not None and bias.shape != (weight.shape[output_axis],)):
        return []
    form = MatrixForm(tuple(weight.shape), (output_axis,), (1 - output_axis,))
    return [Product(weight, bias, form, input, _rows, _rows)]


def _columns(tensor: Tensor, batch: BatchAxis) -> Tensor:
    return batch.first(tensor).mT.reshape(batch.examples, 1, -1, tensor.shape[-2])


def _rows(tensor: Tensor, batch: BatchAxis) -> Tensor:
    return batch.first(tensor).reshape(batch.examples, 1, -1, tensor.shape[-1])
