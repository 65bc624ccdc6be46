"""One side of a Kronecker preconditioner: a symmetric matrix U, applied to rows.

The last coordinate of a layer with a bias travels apart from the others, so that rows are never
copied just to append it.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.precondition.moments import Spectrum


@dataclass(frozen=True)
class DenseFactor:
    matrix: Tensor

    def apply(self, rows: Tensor, last: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """[rows, last] U, split the same way: [n, width] and [n]."""
        if last is None:
            return rows @ self.matrix, None
        body, edge, corner = self.matrix[:-1, :-1], self.matrix[-1, :-1], self.matrix[-1, -1]
        return (rows @ body).addr_(last, edge), torch.addmv(last * corner, rows, edge)


@dataclass(frozen=True)
class LowRankFactor:
    """U = scale (I + V diag(offsets) V')."""

    scale: float
    vectors: Tensor
    offsets: Tensor

    def apply(self, rows: Tensor, last: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        body, edge = self.vectors[: rows.shape[1]], self.vectors[-1]
        along = rows @ body if last is None else (rows @ body).addr_(last, edge)
        along *= self.offsets
        scales = {"beta": self.scale, "alpha": self.scale}
        if last is not None:
            last = torch.addmv(last, along, edge, **scales)  # type: ignore[call-overload]
        return torch.addmm(rows, along, body.T, **scales), last  # type: ignore[call-overload]


Factor: TypeAlias = DenseFactor | LowRankFactor


def make_factor(spectrum: Spectrum, gains: Tensor, dtype: torch.dtype) -> Factor:
    vectors = spectrum.vectors
    width, rank = vectors.shape
    if rank == width:
        return DenseFactor(((vectors * gains) @ vectors.T).to(dtype))
    offsets = gains[:rank] / gains[-1] - 1
    return LowRankFactor(float(gains[-1]), vectors.to(dtype), offsets.to(dtype))


def load_factor(fields: dict[str, object] | None) -> Factor | None:
    if fields is None:
        return None
    return (DenseFactor if "matrix" in fields else LowRankFactor)(**fields)  # type: ignore[arg-type]
