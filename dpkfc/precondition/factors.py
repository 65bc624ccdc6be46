"""One side of a Kronecker preconditioner: a symmetric matrix U, applied to rows.

The last coordinate of a layer with a bias travels apart from the others, so that rows are never
copied just to append it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.devices import in_float64
from dpkfc.precondition.moments import Spectrum


class Constant(Enum):
    """A last coordinate that need not be stored, such as the input that a bias multiplies."""

    ONE = 1


Last: TypeAlias = Tensor | Constant | None
AddMm: TypeAlias = Callable[..., Tensor]


def plain_addmm(shift: Tensor | None, rows: Tensor, matrix: Tensor, *, beta: float = 1) -> Tensor:
    """Compute beta x shift + rows @ matrix."""
    return rows @ matrix if shift is None else torch.addmm(shift, rows, matrix, beta=beta)


@dataclass(frozen=True)
class DenseFactor:
    """Stores the symmetric matrix U in full."""

    matrix: Tensor

    def apply(
        self, rows: Tensor, last: Last = None, addmm: AddMm = plain_addmm
    ) -> tuple[Tensor, Tensor | None]:
        """Compute [rows, last] U, and return it split the same way: [n, width] and [n]."""
        matrix = self._coarse if rows.dtype == torch.bfloat16 else self.matrix
        if last is None:
            return addmm(None, rows, matrix), None
        body, edge, corner = matrix[:-1, :-1], matrix[-1, :-1], matrix[-1, -1]
        tail = torch.addmv(corner if last is Constant.ONE else last * corner, rows, edge)
        return _joint_product(rows, last, body, edge, addmm), tail

    def brake(self, exponent: float) -> "DenseFactor":
        """Compute (U / its largest gain)^exponent."""
        gains, vectors = torch.linalg.eigh(in_float64(self.matrix))
        shares = (gains / gains[-1]).clamp(min=0) ** exponent
        return DenseFactor(((vectors * shares) @ vectors.T).to(self.matrix))

    @cached_property
    def _coarse(self) -> Tensor:
        return self.matrix.bfloat16()


@dataclass(frozen=True)
class LowRankFactor:
    """Stores U as a low-rank change to a scaled identity: U = scale I + V diag(offsets) V'."""

    scale: float
    vectors: Tensor
    offsets: Tensor

    def apply(
        self, rows: Tensor, last: Last = None, addmm: AddMm = plain_addmm
    ) -> tuple[Tensor, Tensor | None]:
        """Compute [rows, last] U, and return it split the same way: [n, width] and [n]."""
        into, back, one = self._coarse if rows.dtype == torch.bfloat16 else self._sides
        along = _joint_product(rows, last, into[: rows.shape[1]], into[-1], addmm)
        result = addmm(rows, along, back[: rows.shape[1]].T, beta=self.scale)
        last = one if last is Constant.ONE else last
        return result, None if last is None else torch.addmv(last, along, back[-1], beta=self.scale)

    def brake(self, exponent: float) -> "LowRankFactor":
        """Compute (U / its scale)^exponent, which leaves all but the leading directions alone."""
        shares = (1 + self.offsets / self.scale).clamp(0, 1) ** exponent
        return LowRankFactor(1.0, self.vectors, shares - 1)

    @cached_property
    def _sides(self) -> tuple[Tensor, ...]:
        return self.vectors * self.offsets, self.vectors, self.vectors.new_ones(())

    @cached_property
    def _coarse(self) -> tuple[Tensor, ...]:
        return tuple(x.bfloat16() for x in self._sides)


def _joint_product(rows: Tensor, last: Last, body: Tensor, edge: Tensor, addmm: AddMm) -> Tensor:
    """[rows, last] @ [body; edge]."""
    result = addmm(edge if last is Constant.ONE else None, rows, body)
    return result.addr_(last, edge) if isinstance(last, Tensor) else result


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
