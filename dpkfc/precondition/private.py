"""DP-KFC with an input factor that is corrected by a noisy look at the private data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dpkfc.checks import require_count, require_number
from dpkfc.engine.batches import Batch
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.devices import in_float64, moved
from dpkfc.engine.layout import Block
from dpkfc.engine.numerics import precise, row_squares
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.rows import row_chunks
from dpkfc.engine.terms import Outer, Term
from dpkfc.engine.uses import Use, combine
from dpkfc.errors import UnsupportedModelError
from dpkfc.precondition.factors import make_factor
from dpkfc.precondition.kfac import Kfac, block_of
from dpkfc.precondition.moments import Moment, Spectrum

_ROUNDING = 1e-4  # far above what float32 loses in one example's sum of squares
_SECOND_FACTOR: dict[str, Any] = {"damping_mode": "relative", "rescale": True, "trace_damping": 0}


@dataclass(frozen=True, kw_only=True)
class PrivateKfac(Kfac):
    """Preconditions like `Kfac`, and spends some budget to correct the input factor privately.

    Each layer's inputs are whitened by the probes' factor, and then again by a private one. That
    comes from sum_i Y_i' Y_i + Gaussian noise, where Y_i holds example i's whitened inputs as rows,
    scaled to a Frobenius norm of at most 1.

    Every refresh is a release, which the plan charges. It reads rows of its own choosing, so
    training must go through `step_with`. For a head on fixed features, set refresh_epochs=None.

    Attributes:
        directions: the private moment is measured along this many of the probes' leading
            directions. The noise in its eigenvalues grows with the square root of that.
        private_damping: the relative damping of the private factor.

    Example:
        >>> import dpkfc, torch
        >>> _ = torch.manual_seed(0)
        >>> x, y = torch.randn(32, 8), torch.randint(2, (32,))
        >>> model, loss_fn = torch.nn.Linear(8, 2), torch.nn.CrossEntropyLoss(reduction="none")
        >>> private = dpkfc.make_private(
        ...     model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn,
        ...     dataset_size=32, batch_size=16, epochs=1, clip=1.0, noise_multiplier=2.0, seed=0,
        ...     preconditioner=dpkfc.PrivateKfac(dpkfc.WhiteNoise((8,)), refresh_epochs=None),
        ... )
        >>> for _ in private.batches():
        ...     private.step_with(lambda rows: (x[rows], y[rows]))
        >>> private.steps_taken, private.has_guarantee
        (2, True)
    """

    directions: int = 600
    private_damping: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("directions", self.directions)
        require_number("private_damping", self.private_damping)

    def releases(self, refreshes: int) -> int:
        return refreshes

    def moment_sums(
        self, engine: OnePassEngine, estimate: Any, batches: Iterable[tuple[Batch, Batch]]
    ) -> list[Tensor]:
        """Sum the private examples' whitened input moments into a matrix a layer, without noise.

        One example moves all matrices together by at most 1 in norm.
        """
        readers = [_Reader(block_of(entry), _Basis(**entry["inputs"])) for entry in estimate]
        engine.clipped_sum(batches, Clipping(1.0), readers)
        return [reader.total / math.sqrt(len(readers)) for reader in readers]

    def steady_turns(self, estimate: Any) -> list[Tensor]:
        """Find each layer's rotation to a basis that depends only on the span of its directions.

        Rounding can flip or swap eigenvectors, and seeded noise must not turn with them.
        """
        turns = []
        for vectors in (in_float64(entry["inputs"]["vectors"]) for entry in estimate):
            fixed = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0))
            left, _, right = torch.linalg.svd(vectors.T @ fixed.to(vectors))
            turns.append(left @ right)
        return turns

    def corrected(self, estimate: Any, means: Sequence[Tensor] | None, deviation: float) -> Any:
        """Correct the probes' estimate by a release, and return the state that `transforms` needs.

        `means` are the noisy `moment_sums` over the expected number of rows, and `deviation` is
        that of their noise. With None for `means`, the probes' factor stays as it is.
        """
        state, layers = [], math.sqrt(len(estimate))
        for index, entry in enumerate(estimate):
            basis = _Basis(**entry["inputs"])
            whitening, rest = in_float64(basis.gains).diag(), basis.rest
            if means is not None:
                found = denoised(means[index] * layers, deviation * layers, len(basis.vectors))
                second = replace(self, damping=self.private_damping, **_SECOND_FACTOR)
                gains, count = second.gains(found.values), found.vectors.shape[1]
                offsets = (found.vectors * (gains[:count] - gains[-1])) @ found.vectors.T
                whitening = offsets @ whitening + gains[-1] * whitening
                rest *= float(gains[-1])
            state.append(entry | {"inputs": self._symmetric(basis, whitening, rest)})
        return state

    def _symmetric(self, basis: "_Basis", whitening: Tensor, rest: float) -> dict[str, Any]:
        """(W'W)^(1/2) gives every row the norm that W does. A wide one keeps its least gains."""
        squares, turn = torch.linalg.eigh(whitening.T @ whitening)
        width, count = basis.vectors.shape
        squares = torch.cat([squares.clamp(min=1e-30), squares.new_full((width - count,), rest**2)])
        kept = min(count, width if width <= 3 * self.rank else self.rank)
        if kept < width:
            squares[kept:] = 1 / squares[kept:].reciprocal().mean()
        spectrum = Spectrum(squares, in_float64(basis.vectors) @ turn[:, :kept])
        factor = make_factor(spectrum, squares.sqrt(), basis.vectors.dtype)
        return moved(vars(factor), basis.vectors.device)

    @property
    def _input_rank(self) -> int:
        return self.directions

    def _input_factor(self, moment: Moment, dtype: torch.dtype) -> dict[str, Any] | None:
        if (spectrum := moment.spectrum()) is None:
            return None
        gains, count = self.gains(spectrum.values), spectrum.vectors.shape[1]
        leading = slice(max(0, count - self.directions), count)  # they are in ascending order
        others = torch.cat([gains[: leading.start], gains[count:]])
        rest = float(others.pow(-2).mean().rsqrt()) if len(others) else 1.0
        return vars(_Basis(spectrum.vectors[:, leading].to(dtype), gains[leading].to(dtype), rest))


def denoised(mean: Tensor, deviation: float, width: int) -> Spectrum:
    """Estimate a second moment's spectrum from a noisy `mean`, and undo the noise's bias.

    The moment has trace 1 and `width` dimensions, of which `mean` may show only some.

    Noise alone has eigenvalues up to 2 s, and lifts a true w above s to w + s^2 / w.
    """
    values, vectors = torch.linalg.eigh((mean + mean.T) / 2)
    spread = deviation * math.sqrt(len(mean) / 2)
    kept = values > 2.1 * spread
    values = (values[kept] + (values[kept].square() - 4 * spread**2).sqrt()) / 2
    others = width - len(values)
    rest = (1 - values.sum()).clamp(min=0) / max(others, 1)
    return Spectrum(torch.cat([values, rest.expand(others)]), vectors[:, kept])


@dataclass
class _Basis:
    """The probes' factor: `gains` along `vectors` [width, k], and `rest` across them."""

    vectors: Tensor
    gains: Tensor
    rest: float


class _Reader:
    """Takes a transform's place, where the engine hands over each example's own rows."""

    def __init__(self, block: Block, basis: _Basis) -> None:
        self.names, self._block, self._basis = block.names, block, basis
        self.total = in_float64(basis.gains.new_zeros(len(basis.gains), len(basis.gains)))

    def apply(self, uses: Sequence[Use]) -> dict[str, Term]:
        term = combine(uses).get(self._block.weight)
        if not isinstance(term, Outer):
            raise UnsupportedModelError(
                f"'{self._block.weight}' takes the slow path, which does not show its inputs, so "
                "it can have no private factor. Use method=dp_kfac_pink, or freeze it."
            )
        for examples in row_chunks(term.outputs, term.inputs):
            rows = precise(term.inputs[examples]).flatten(1, 2)
            outputs = term.outputs[examples].flatten(1, 2)
            self._add(rows, outputs.any(2))  # padding is where no gradient arrives
        return {}

    def _add(self, rows: Tensor, counted: Tensor) -> None:
        """[B, T, width] and [B, T]. An example's whitened rows Y get |Y| <= 1, so |Y'Y| <= 1."""
        basis, along = self._basis, rows @ self._basis.vectors[: rows.shape[2]]
        squares = row_squares(rows)
        if self._block.bias:
            along, squares = along + basis.vectors[-1], squares + 1
        across = (squares - row_squares(along)).clamp(min=0) * basis.rest**2
        along *= basis.gains
        traces = ((row_squares(along) + across) * counted).sum(1, keepdim=True) * (1 + _ROUNDING)
        weights = (counted * traces.rsqrt()).where(traces.isfinite() & (traces > 0), 0)
        unit = (along.nan_to_num_() * weights[:, :, None]).flatten(0, 1)
        self.total += in_float64(unit.T @ unit)
