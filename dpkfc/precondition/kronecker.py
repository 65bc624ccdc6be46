"""g -> U_G g U_A for one block."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dpkfc.engine import pointwise
from dpkfc.engine.layout import Block
from dpkfc.engine.numerics import precise
from dpkfc.engine.rows import EVERY, product
from dpkfc.engine.terms import Dense, Outer, Term
from dpkfc.engine.uses import Use, combine
from dpkfc.precondition.factors import Constant, Factor, Last, plain_addmm


@dataclass(frozen=True)
class Kronecker:
    """Maps a layer's per-example gradients g to U_G g U_A. A convolution's groups share both."""

    block: Block
    inputs: Factor
    outputs: Factor | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the block's weight and bias."""
        return self.block.names

    def apply(self, uses: Sequence[Use]) -> dict[str, Term]:
        """Add up the block's uses and precondition them, as outer products where it can."""
        terms = combine(uses)
        weight = terms.get(self.block.weight)
        is_whole = all(use.block == self.block for use in uses)
        # The margin of such a layer is measured on its mapped rows, whichever formula it takes.
        if weight is not None and not (is_whole and self.block.form.is_switched_by_padding):
            weight = weight.compact()
        if isinstance(weight, Outer) and is_whole:
            results = self._on_rows(weight)
        else:
            results = self._on_matrices(weight, terms.get(self.block.bias or ""))
        return dict(zip(self.names, results, strict=False))

    def _on_rows(self, term: Outer) -> list[Term]:
        """U_G (sum_t d_t a_t') U_A = sum_t (U_G d_t)(U_A a_t)'."""
        d, a = term.outputs[EVERY], term.inputs[EVERY]
        if self.outputs is not None:
            d, _ = self._apply(self.outputs, d)
        a, last = self._apply(self.inputs, a, Constant.ONE if self.block.bias else None)
        weight = Outer(d, a, term.form)
        if last is None:
            return [weight]
        bias = precise(last[..., None]) * d if term.positions == 1 else product(last[:, :, None], d)
        return [weight, Dense(bias.flatten(1))]

    def _on_matrices(self, weight: Term | None, bias: Term | None) -> list[Term]:
        form = self.block.form
        column = None if bias is None else bias.dense().unflatten(1, (form.groups, -1))
        if isinstance(weight, Dense) and weight.form == form:
            matrices = weight.values
        elif weight is not None:
            matrices = form.to_matrix(weight.dense())
        else:
            assert column is not None
            matrices = column.new_zeros(*column.shape, form.inputs)
        if self.block.bias and column is None:
            column = matrices.new_zeros(matrices.shape[:-1])
        matrices, column = self._apply(self.inputs, matrices, column)
        if self.outputs is not None:
            matrices = self._apply(self.outputs, matrices.mT)[0].mT
            column = None if column is None else self._apply(self.outputs, column)[0]
        result = Dense(matrices, form)
        return [result] if column is None else [result, Dense(column.flatten(1))]

    def _apply(
        self, factor: Factor, rows: Tensor, last: Last = None
    ) -> tuple[Tensor, Tensor | None]:
        last = last.flatten() if isinstance(last, Tensor) else last
        convolves = pointwise.suits(self.block.form, rows, min(rows.shape[-1], 64))
        flat, tail = factor.apply(
            rows.flatten(0, -2), last, pointwise.addmm if convolves else plain_addmm
        )
        return flat.view(rows.shape), None if tail is None else tail.reshape(rows.shape[:-1])
