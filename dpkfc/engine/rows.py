"""A layer's inputs or output gradients as rows [B, G, T, width], and their products.

Axes are named B (examples), G (groups of a convolution, otherwise 1) and T (positions).
"""

import functools
from abc import ABC, abstractmethod
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.batches import even_slices

EVERY = slice(None)


class LazyRows(ABC):
    """Stands for rows that are formed a few examples at a time, by slicing."""

    shape: torch.Size
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def __getitem__(self, examples: slice) -> Tensor: ...

    @abstractmethod
    def products_with(self, outputs: Tensor) -> Tensor | None:
        """Compute outputs.mT @ rows, [B, G, O, I], without forming the rows; None if no faster."""


Rows: TypeAlias = Tensor | LazyRows


def workspace(device: torch.device) -> int:
    """Return a number of values that fits a CPU's cache, or is modest on a GPU."""
    return 2**20 if device.type == "cpu" else 2**25


def chunks(examples: int, elements_each: int, device: torch.device) -> list[slice]:
    """Cut the examples into slices that fit the workspace."""
    return even_slices(examples, max(1, workspace(device) // elements_each))


def row_chunks(*all_rows: Rows) -> list[slice]:
    """Cut the examples into slices for which lazy rows are small. Plain tensors need only one."""
    lazy = sum(rows.shape[1:].numel() for rows in all_rows if not isinstance(rows, Tensor))
    return chunks(all_rows[0].shape[0], lazy, all_rows[0].device) if lazy else [EVERY]


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices [..., m, n] and [..., n, k]. From bfloat16, the result is float32."""
    if left.dtype != torch.bfloat16:
        return left @ right
    if not _has_mixed_products(left.device):
        return left.float() @ right.float()
    if left.ndim == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    flat = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
    return flat.unflatten(0, left.shape[:-2])


@functools.cache
def _has_mixed_products(device: torch.device) -> bool:
    """NVIDIA's tensor cores take bfloat16 and return float32, from Ampere on."""
    one = torch.ones(1, 1, 1, dtype=torch.bfloat16, device=device)
    try:
        torch.bmm(one, one, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True
