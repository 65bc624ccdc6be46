"""How far rounding can move the norm of g = sum_t d_t a_t', where the addends may cancel.

Every error is in proportion to L = sum_t |d_t| |a_t|. With u the unit of rounding, and n the
example's positions that have a gradient:

- an entry of a Gram matrix is off by depth x u x |a_t| |a_s|, where depth counts the additions in
  a row, so the sum over their products is off by (depth_d + depth_a) u L^2;
- that sum, taken by rows and then by columns, adds (2 n + 1) u L^2;
- the example's share of the clipped sum is off by (n + 1) u L, which is 2 (n + 1) u L^2 in |g|^2;
- in bfloat16 a weighted d_t is held in two parts, which moves that share by 2^-16 L more.

Padding adds zeros to L and nothing to n. So where it chooses between the formulas, both get this
margin, and one long example cannot change the weights of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpkfc.engine.layout import MatrixForm
from dpkfc.engine.rows import Groups, join, product

_DEEPEST = 2048  # additions in a row. A wider product is taken in pieces.


def gram(rows: Tensor) -> Tensor:
    """Compute the inner products of each example's rows: [B, G, T, width] -> [B, G, T, T]."""
    first, *others = rows.split(_DEEPEST, 3)
    total = product(first, first.mT)
    for piece in others:
        total.add_(product(piece, piece.mT))
    return total


@dataclass(frozen=True)
class Extent:
    """Holds each example's L and n, [B, G], and the type of the rows that they are of."""

    lengths: Tensor
    counts: Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, d: Tensor, a: Tensor, dtype: torch.dtype) -> "Extent":
        """Measure it from the norms of the rows, [B, G, T]."""
        least = torch.finfo(d.dtype).tiny ** 0.5  # their squares may have underflowed
        return cls(torch.linalg.vecdot(d + least, a + least), d.sign().sum(2), dtype)

    @staticmethod
    def joined(parts: Sequence["Extent"], dim: int) -> "Extent":
        """Concatenate those of several parts of a batch, or of several layers as groups."""
        lengths, counts = (
            join([x.lengths for x in parts], dim),
            join([x.counts for x in parts], dim),
        )
        return Extent(lengths, counts, parts[0].dtype)

    def __add__(self, other: "Extent") -> "Extent":
        return replace(
            self, lengths=self.lengths + other.lengths, counts=self.counts + other.counts
        )

    def merged(self, groups: Groups) -> "Extent":
        """Add up those of each group's examples."""
        return Extent(groups.summed(self.lengths), groups.summed(self.counts), self.dtype)

    def within(self, positions: int) -> "Extent":
        """Drop the margin of examples with more positions, which always have their g stored."""
        return replace(self, lengths=self.lengths * (self.counts <= positions))

    def bound(self, squares: Tensor, form: MatrixForm) -> Tensor:
        """Bound each example's squared norm, [B], from the computed ones of its groups, [B, G]."""
        least, each = _least_share(form, self.dtype), 4 * _unit(self.dtype)
        share = torch.addcmul(self.lengths * least, self.lengths, self.counts, value=each)
        return torch.addcmul(squares.abs(), share, self.lengths).sum(1)


def single_margin(form: MatrixForm, dtype: torch.dtype) -> float:
    """Return the factor that `bound` puts on |g|^2 for one position, where L = |g|."""
    return 1 + _least_share(form, dtype) + 4 * _unit(dtype)


def _unit(dtype: torch.dtype) -> float:
    """Tensor cores truncate their float32 sums, which costs twice what rounding does."""
    return torch.finfo(torch.float32).eps if dtype == torch.bfloat16 else torch.finfo(dtype).eps / 2


def _least_share(form: MatrixForm, dtype: torch.dtype) -> float:
    """The share of L^2 that does not grow with n. The 8 stands for single roundings."""
    depth = sum(min(width, _DEEPEST) + width // _DEEPEST for width in (form.outputs, form.inputs))
    return (depth + 8) * _unit(dtype) + 2.0**-15 * (dtype == torch.bfloat16)
