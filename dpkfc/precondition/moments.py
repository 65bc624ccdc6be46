"""The second moment mean(x x') of a stream of rows, in memory that does not grow with them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpkfc.engine.devices import in_float64
from dpkfc.precondition.base import require_finite


@dataclass
class Spectrum:
    """Holds all eigenvalues of a second moment, and the eigenvectors of some or all of them.

    The `values` past the columns of `vectors` are all the same.
    """

    values: Tensor
    vectors: Tensor


class Moment:
    """Accumulates the second moment mean(x x') of rows x, exactly up to a width of 3 rank.

    Wider, it keeps the `rank` leading directions. Those come from a Nystrom sketch A S with 2 rank
    random columns S, which is exact whenever the rows span no more directions than that. The others
    share what is left of the trace.
    """

    def __init__(self, width: int, rank: int) -> None:
        self.width, self.rank, self.is_exact = width, rank, width <= 3 * rank
        self._seed = int(torch.randint(2**31, ()))
        self._count = 0
        self._product: Tensor | None = None  # sum of x x', times S if sketched
        self._sketch: Tensor | None = None
        self._trace: Tensor | float = 0.0

    def add(self, rows: Tensor) -> None:
        """Add rows [n, width] to the moment."""
        right = rows
        if not self.is_exact:
            if self._sketch is None:
                generator = torch.Generator().manual_seed(self._seed)
                self._sketch = torch.randn(self.width, 2 * self.rank, generator=generator).to(rows)
            right = rows @ self._sketch
            self._trace += in_float64(torch.linalg.vector_norm(rows, dim=1)).square().sum()
        if self._product is None:
            self._product = rows.new_zeros(self.width, right.shape[1])
        self._product.addmm_(rows.T, right)
        self._count += len(rows)

    def mean(self) -> Tensor:
        """Return the whole matrix in float64. The moment must be exact, and have seen rows."""
        assert self.is_exact
        assert self._product is not None
        return in_float64(self._product) / self._count

    def spectrum(self) -> Spectrum | None:
        """Compute the eigendecomposition, or None if it saw no rows. This empties the moment."""
        product, sketch, self._product, self._sketch = self._product, self._sketch, None, None
        if product is None or not self._count:
            return None
        require_finite(product.div_(self._count))
        if sketch is None:
            return Spectrum(*torch.linalg.eigh(in_float64(product)))
        # A ~ Y (S' Y)^+ Y' = F F', with Y = A S. F'F is small, and has the same eigenvalues.
        values, vectors = _leading(sketch.T @ product, 2 * self.rank)
        del sketch
        root = product @ (vectors * values.rsqrt()).to(product)
        del product
        values, vectors = _leading(root.T @ root, self.rank)
        directions = root @ (vectors * values.rsqrt()).to(root)
        others = self.width - len(values)
        rest = (self._trace / self._count - values.sum()).clamp(min=0) / others
        return Spectrum(torch.cat([values, rest.expand(others)]), directions)


def _leading(matrix: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Up to `limit` leading eigenpairs, without those that are lost in rounding."""
    values, vectors = torch.linalg.eigh(in_float64(matrix))
    kept = min(limit, int((values > 8 * torch.finfo(matrix.dtype).eps * values[-1:]).sum()))
    start = len(values) - kept
    return values[start:], vectors[:, start:]
