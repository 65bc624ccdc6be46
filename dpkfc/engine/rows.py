"""A layer's inputs or output gradients as rows [B, G, T, width], and their products.

Axes are named B (examples), G (groups of a convolution, otherwise 1) and T (positions).
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.batches import even_slices, send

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


class Groups:
    """Says which adjacent examples count as one: from `start` on, so many for each of `sizes`.

    Attributes:
        ceiling: chooses the formulas. It follows from any one size, so no group depends on another.
    """

    def __init__(self, start: int, sizes: Sequence[int], device: torch.device) -> None:
        self.examples, self.sizes = slice(start, start + sum(sizes)), sizes
        self.size, self.ceiling = max(sizes), ceiling_of(sizes[0])
        self._places = None
        if min(sizes) < self.size:
            is_filled = torch.arange(self.size) < torch.tensor(sizes)[:, None]
            self._places = send(is_filled.flatten().nonzero()[:, 0], device)

    def padded(self, values: Rows) -> Tensor:
        """Arrange them by group, with zeros after the shorter: [B, ...] -> [groups, size, ...]."""
        own = values[self.examples]
        if self._places is not None:
            whole = own.new_zeros(len(self.sizes) * self.size, *own.shape[1:])
            own = whole.index_copy_(0, self._places, own)
        return own.unflatten(0, (-1, self.size))

    def summed(self, values: Tensor) -> Tensor:
        """Add up each group's: [B, ...] -> [groups, ...]."""
        own = values[self.examples]
        if self._places is None:
            return own if self.size == 1 else self.padded(values).sum(1)
        total = own.new_zeros(len(self.sizes), *own.shape[1:])
        return total.index_add_(0, self._places // self.size, own)


def ceiling_of(size: int) -> int:
    """Round up to a power of two. Groups with the same result may be padded to one size."""
    return 1 << (size - 1).bit_length()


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
