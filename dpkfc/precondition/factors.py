"""One side of a Kronecker preconditioner: a symmetric matrix U, applied to rows.

The last coordinate of a layer with a bias travels apart from the others, so that rows are never
copied just to append it.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.numerics import plus_product, product
from dpkfc.precondition.moments import Spectrum


class Constant(Enum):
    """A last coordinate that need not be stored, such as the input that a bias multiplies."""

    ONE = 1


Last: TypeAlias = Tensor | Constant | None


@dataclass(frozen=True)
class DenseFactor:
    """Stores the symmetric matrix U in full."""

    matrix: Tensor

    def apply(self, rows: Tensor, last: Last = None) -> tuple[Tensor, Tensor | None]:
        """Compute [rows, last] U, and return it split the same way: [n, width] and [n]."""
        if last is None:
            return product(rows, self.matrix), None
        body, edge, corner = self.matrix[:-1, :-1], self.matrix[-1, :-1], self.matrix[-1, -1]
        tail = torch.addmv(corner if last is Constant.ONE else last * corner, rows, edge)
        return _joint_product(rows, last, body, edge), tail


@dataclass(frozen=True)
class LowRankFactor:
    """Stores U as a low-rank change to a scaled identity: U = scale I + V diag(offsets) V'."""

    scale: float
    vectors: Tensor
    offsets: Tensor

    def apply(self, rows: Tensor, last: Last = None) -> tuple[Tensor, Tensor | None]:
        """Compute [rows, last] U, and return it split the same way: [n, width] and [n]."""
        body, edge = self.vectors[: rows.shape[1]], self.vectors[-1]
        along = _joint_product(rows, last, body, edge).mul_(self.offsets)
        result = plus_product(rows, self.scale, along, body.T)
        last = rows.new_ones(len(rows)) if last is Constant.ONE else last
        return result, None if last is None else torch.addmv(last, along, edge, beta=self.scale)


def _joint_product(rows: Tensor, last: Last, body: Tensor, edge: Tensor) -> Tensor:
    """[rows, last] @ [body; edge]."""
    if last is Constant.ONE:
        return product(rows, body, edge)
    return product(rows, body) if last is None else product(rows, body).addr_(last, edge)


Factor: TypeAlias = DenseFactor | LowRankFactor


def make_factor(spectrum: Spectrum, gains: Tensor, dtype: torch.dtype) -> Factor:
    """Build the factor that scales each eigenvector by its gain; low-rank unless all are known."""
    vectors = spectrum.vectors
    width, rank = vectors.shape
    if rank == width:
        return DenseFactor(((vectors * gains) @ vectors.T).to(dtype))
    offsets = gains[:rank] - gains[-1]
    return LowRankFactor(float(gains[-1]), vectors.to(dtype), offsets.to(dtype))


def load_factor(fields: dict[str, Any]) -> Factor:
    """Rebuild a factor from its saved fields."""
    return (DenseFactor if "matrix" in fields else LowRankFactor)(**fields)
