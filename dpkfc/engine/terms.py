"""One parameter's gradient for every example of a batch, held in a compact form.

Axes are named B (examples), G (groups of a convolution, otherwise 1), T (positions), O (outputs)
and I (inputs).
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor

from dpkfc.engine import pointwise
from dpkfc.engine.layout import MatrixForm
from dpkfc.engine.margins import Extent, gram, single_margin
from dpkfc.engine.numerics import lengths_of, precise, precise_dtype, row_squares
from dpkfc.engine.rows import EVERY, Groups, LazyRows, Rows, chunks, join, product, row_chunks

# Makes values finite, so that a weight of zero removes an example: 0 * NaN would not.
Scrub: TypeAlias = Callable[[Tensor], Tensor]


class Term(ABC):
    """Represents one parameter's gradient for every example of a batch."""

    @abstractmethod
    def dense(self, examples: slice = EVERY) -> Tensor:
        """Form the gradients themselves, [examples, *parameter shape]."""

    @abstractmethod
    def squared_norms(self) -> Tensor:
        """Compute each example's squared norm, [B]. Rounding can only overstate it."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        """Compute sum_i weights_i g_i, as a new tensor of the parameter's shape."""

    @abstractmethod
    def merged(self, groups: Groups) -> "Term":
        """Add up the gradients of each group's examples, which then count as one."""

    def scaled(self, gains: Tensor) -> "Term":
        """Multiply every example's gradient by `gains`, element by element."""
        return Dense(self.dense() * gains)

    def compact(self) -> "Term":
        """Return the same gradients in whichever form is cheapest to hold and to measure."""
        return self

    def stored(self) -> "Dense":
        """Return the same gradients, with the same margin, in full."""
        return Dense(self.dense())

    def kin(self) -> tuple[Hashable, int]:
        """Return a key for the terms that can be measured together, and the workspace of each."""
        return id(self), 0

    @classmethod
    def joint_squares(cls, terms: Sequence[Self]) -> Tensor:
        """Add up the squared norms of terms of one kin, in few operations."""
        (term,) = terms
        return term.squared_norms()


@dataclass
class Dense(Term):
    """Stores the gradients in full: [B, *shape], or [B, G, O, I] if a `form` is given.

    With an `extent`, they get the margin that a batch with less padding would give them.
    """

    values: Tensor
    form: MatrixForm | None = None
    extent: Extent | None = None

    def __add__(self, other: "Dense") -> "Dense":
        if self.form != other.form:
            return Dense(self.dense() + other.dense())
        extent = self.extent + other.extent if self.extent and other.extent else None
        return Dense(self.values + other.values, self.form, extent)

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self._shaped(self.values[examples])

    def stored(self) -> "Dense":
        return self

    def flat(self) -> Tensor:
        """Return the values as one row an example."""
        return self.values.reshape(len(self.values), -1)

    def unflattened(self, row: Tensor) -> Tensor:
        """Give one such row the parameter's shape."""
        return self._shaped(row.view(1, *self.values.shape[1:]))[0]

    def kin(self) -> tuple[Hashable, int]:
        if self.extent is None or self.form is None:
            return super().kin()
        return (self.form.outputs, self.form.inputs, self.extent.dtype), 0

    def squared_norms(self) -> Tensor:
        return self.joint_squares([self])

    @classmethod
    def joint_squares(cls, terms: Sequence[Self]) -> Tensor:
        extents, form = [term.extent for term in terms if term.extent], terms[0].form
        if not extents or form is None:
            return row_squares(terms[0].flat())
        squares = join([row_squares(term.values.flatten(2)) for term in terms], 1)
        return Extent.joined(extents, 1).within(form.gram_positions).bound(squares, form)

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.unflattened(scrub(self.flat()).T @ weights.to(self.values.dtype))

    def merged(self, groups: Groups) -> Term:
        return Dense(
            groups.summed(self.values), self.form, self.extent and self.extent.merged(groups)
        )

    def _shaped(self, values: Tensor) -> Tensor:
        return values if self.form is None else self.form.from_matrix(values)


@dataclass
class Summed(Term):
    """Holds a bias's gradients as the rows [B, G, T, O] whose sum over T they are.

    A Kronecker factor has no use for that sum, so it is put off.
    """

    rows: Tensor

    def compact(self) -> Dense:
        rows, dtype = self.rows, precise_dtype(self.rows)
        return Dense(
            (rows.to(dtype) if rows.shape[2] == 1 else rows.sum(2, dtype=dtype)).flatten(1)
        )

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self.compact().dense(examples)

    def squared_norms(self) -> Tensor:
        return self.compact().squared_norms()

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.compact().weighted_sum(weights, scrub)

    def merged(self, groups: Groups) -> Term:
        return self.compact().merged(groups)


@dataclass
class Outer(Term):
    """Holds a weight's gradients as sums of outer products, without forming them.

    g = sum_t d_t a_t', from output gradients d [B, G, T, O] and inputs a [B, G, T, I].
    """

    outputs: Rows
    inputs: Rows
    form: MatrixForm

    @property
    def positions(self) -> int:
        """The number T of outer products in each example's gradient."""
        return self.inputs.shape[2]

    def matrices(self) -> Tensor:
        """Form each example's gradient as matrices, [B, G, O, I]."""
        if isinstance(self.inputs, LazyRows) and isinstance(self.outputs, Tensor):
            direct = self.inputs.products_with(self.outputs)
            if direct is not None:
                return direct
        return join([_sum_of_products(d, a) for _, d, a in self._pieces()])

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self.form.from_matrix(product(self.outputs[examples].mT, self.inputs[examples]))

    def compact(self) -> Term:
        if self.positions > self.form.gram_positions:
            return self.stored()
        if self.form.gram_positions > 1:
            return self
        # On a GPU, a tiny gradient is stored in fewer operations than it is measured and summed.
        is_tiny = self.inputs.device.type != "cpu" and self.form.outputs * self.form.inputs <= 4096
        return self.stored() if is_tiny else self.precise()

    def stored(self) -> Dense:
        if not self.form.is_switched_by_padding:
            return Dense(self.matrices(), self.form)
        dtype = self.outputs.dtype
        extents = [Extent.of(lengths_of(d), lengths_of(a), dtype) for _, d, a in self._pieces()]
        return Dense(self.matrices(), self.form, Extent.joined(extents, 0))

    def precise(self) -> "Outer":
        """Return it with rows of float32 or better."""
        if self.outputs.dtype != torch.bfloat16:
            return self
        return Outer(precise(self.outputs[EVERY]), precise(self.inputs[EVERY]), self.form)

    def kin(self) -> tuple[Hashable, int]:
        widths = frozenset((self.form.outputs, self.form.inputs)) if self.positions > 1 else None
        key = Outer, widths, self.positions, self.outputs.dtype
        return key, 2 * self.outputs.shape[:3].numel() * self.positions

    def squared_norms(self) -> Tensor:
        return self.joint_squares([self])

    @classmethod
    def joint_squares(cls, terms: Sequence[Self]) -> Tensor:
        if terms[0].positions == 1:
            return _single_squares(terms)
        squares, extent = gram_sums(terms)
        return extent.bound(squares, terms[0].form)

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        total = None
        for examples, d, a in self._pieces():
            part = _weighted_products(d, a, weights[examples], scrub, self.form)
            total = part if total is None else total.add_(part)
        assert total is not None
        return self.form.from_matrix(total[None])[0]

    def merged(self, groups: Groups) -> Term:
        whole, is_long = (
            self.chained(groups),
            self.positions * groups.ceiling > self.form.gram_positions,
        )
        return whole.stored() if is_long else whole.compact()

    def chained(self, groups: Groups) -> "Outer":
        """Lay each group's examples end to end, along the positions."""
        d, a = (
            groups.padded(rows).transpose(1, 2).flatten(2, 3)
            for rows in (self.outputs, self.inputs)
        )
        return Outer(d, a, self.form)

    def scaled(self, gains: Tensor) -> Term:
        if self.positions > self.form.gram_positions:
            return Dense(self.form.from_matrix(self.matrices()) * gains)
        return Scaled(self.precise(), gains, self.inputs.shape[0])

    def _pieces(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for examples in row_chunks(self.outputs, self.inputs):
            yield examples, self.outputs[examples], self.inputs[examples]


def _sum_of_products(d: Tensor, a: Tensor) -> Tensor:
    # Patches of few channels are stored position last, and a CPU multiplies them faster so.
    return product(d.mT, a) if a.stride(-1) == 1 or not a.is_cpu else product(a.mT, d).mT


def _weighted_products(
    d: Tensor, a: Tensor, weights: Tensor, scrub: Scrub, form: MatrixForm
) -> Tensor:
    """sum_it weights_i d_it a_it', [G, O, I]. The weights go on the narrower side."""
    on_outputs, is_split = d.shape[3] <= a.shape[3], d.dtype == torch.bfloat16
    d, a = (
        (scrub(_weighted(d, weights)), scrub(a))
        if on_outputs
        else (scrub(d), scrub(_weighted(a, weights)))
    )
    d, a = d.transpose(0, 1).flatten(1, 2), a.transpose(0, 1).flatten(1, 2)
    if len(d) > 1:
        total = product(d.mT, a)
    elif pointwise.suits(form, a, d.shape[2]):
        total = pointwise.sum_of_products(d[0], a[0])[None]
    else:
        total = product(d[0].T, a[0])[None]
    return torch.add(*total.chunk(2, 1 if on_outputs else 2)) if is_split else total


def _weighted(rows: Tensor, weights: Tensor) -> Tensor:
    """In bfloat16 it gives the rounded rows and, beside them, what the rounding took away.

    Rounding alone would show which formula the padding has chosen, and add up over like examples.
    """
    weights = weights.view(-1, 1, 1, 1)
    if rows.dtype != torch.bfloat16:
        return rows * weights.to(rows.dtype)
    both = rows.new_empty(*rows.shape[:3], 2 * rows.shape[3])
    high, low = both.chunk(2, 3)
    torch.mul(rows, weights, out=high)  # which computes in the weights' type
    torch.addcmul(high.neg(), rows, weights, out=low)
    return both


def gram_sums(terms: Sequence[Outer]) -> tuple[Tensor, Extent]:
    """Compute |sum_t d_t a_t'|^2 = sum_ts (d_t . d_s)(a_t . a_s), with all terms as groups."""
    gram_d = join([_by_chunks(gram, term.outputs) for term in terms], 1)
    gram_a = join([_by_chunks(gram, term.inputs) for term in terms], 1)
    lengths = [x.diagonal(dim1=2, dim2=3).sqrt() for x in (gram_d, gram_a)]
    extent = Extent.of(lengths[0], lengths[1], terms[0].outputs.dtype)
    return gram_d.mul_(gram_a).sum(3).sum(2), extent


def _single_squares(terms: Sequence[Outer]) -> Tensor:
    """|d a'|^2 = |d|^2 |a|^2, in which nothing cancels."""
    sides = [term.outputs for term in terms], [term.inputs for term in terms]
    d, a = ([_by_chunks(lengths_of, rows)[..., 0] for rows in side] for side in sides)
    wide = [(x, term) for x, term in zip(d, terms, strict=True) if term.form.gram_positions > 1]
    if wide:
        factors = [single_margin(term.form, term.outputs.dtype) ** 0.5 for _, term in wide]
        torch._foreach_mul_([x for x, _ in wide], factors)
    both = torch.cat(d + a, 1).unflatten(1, (2, -1))
    least = torch.finfo(both.dtype).tiny ** 0.5  # a square may have underflowed
    return both.add_(least).prod(1).square_().sum(1)


def _by_chunks(measure: Callable[[Tensor], Tensor], rows: Rows) -> Tensor:
    return join([measure(rows[examples]) for examples in row_chunks(rows)])


@dataclass
class Lookup(Term):
    """Holds an embedding table's gradients as the rows that each example looked up.

    Row `ids[i, t]` of a table of `size` rows receives `values[i, t]`: [B, T] and [B, T, D]. If it
    `is_distinct`, no row receives two values of one example, other than zeros.
    """

    ids: Tensor
    values: Tensor
    size: int
    is_distinct: bool = False

    def dense(self, examples: slice = EVERY) -> Tensor:
        return _add_rows(self.values[examples], self.ids[examples], self.size)

    def compact(self) -> "Lookup":
        # Values can cancel, so the norm and the sum must both read them once they are added up.
        if self.is_distinct:
            return self
        ids = self.ids.contiguous()
        ordered = ids.sort(dim=1).values
        places = torch.searchsorted(ordered, ids)  # equal ids share their first place
        return Lookup(ordered, _add_rows(self.values, places, ids.shape[1]), self.size, True)

    def squared_norms(self) -> Tensor:
        return row_squares(self.compact().values).sum(1)

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.add_to(self.values.new_zeros(self.size, self.values.shape[2]), weights, scrub)

    def add_to(self, table: Tensor, weights: Tensor, scrub: Scrub) -> Tensor:
        """Add the weighted sum of the gradients to `table` in place, and return it."""
        rows = scrub(self.values) * weights.to(self.values.dtype).view(-1, 1, 1)
        return table.index_add_(0, self.ids.flatten(), rows.flatten(0, 1))

    def merged(self, groups: Groups) -> "Lookup":
        ids, values = (groups.padded(x).flatten(1, 2) for x in (self.ids, self.values))
        return Lookup(ids, values, self.size, self.is_distinct and groups.size == 1).compact()

    def scaled(self, gains: Tensor) -> Term:
        return replace(self, values=self.values * gains[self.ids])


def _add_rows(values: Tensor, ids: Tensor, size: int) -> Tensor:
    count, _, width = values.shape
    offsets = torch.arange(0, count * size, size, device=ids.device)[:, None]
    table = values.new_zeros(count * size, width)
    return table.index_add_(0, (ids + offsets).flatten(), values.flatten(0, 1)).view(
        count, size, -1
    )


@dataclass
class Tied(Term):
    """Holds the gradients of a table that is both an embedding and the weight of a linear head."""

    lookup: Lookup
    head: Outer

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self.lookup.dense(examples) + self.head.dense(examples)

    def compact(self) -> Term:
        return Tied(self.lookup.compact(), self.head)

    def squared_norms(self) -> Tensor:
        # <g_head, g_lookup> = sum_ts d_t[id_s] (a_t . value_s)
        lookup, (squares, extent) = self.lookup.compact(), gram_sums([self.head])
        d, a = self.head.outputs[EVERY][:, 0], self.head.inputs[EVERY][:, 0]
        picked = d.gather(2, lookup.ids[:, None].expand(-1, d.shape[1], -1))
        cross = (precise(a) @ lookup.values.mT).mul_(picked).sum(2).sum(1, keepdim=True)
        # The two can cancel. Each looked-up row is one more position, whose d has length 1.
        own = lengths_of(lookup.values)[:, None]
        extent += Extent.of(own, torch.ones_like(own), extent.dtype)
        return extent.bound(squares + 2 * cross + own.square().sum(2), self.head.form)

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.lookup.add_to(self.head.weighted_sum(weights, scrub), weights, scrub)

    def merged(self, groups: Groups) -> Term:
        return Tied(self.lookup.merged(groups), self.head.chained(groups))

    def scaled(self, gains: Tensor) -> Term:
        return Scaled(self, gains, len(self.lookup.ids))


@dataclass
class Scaled(Term):
    """Holds another term times `gains`, element by element, where storing it costs too much."""

    term: Term
    gains: Tensor
    examples: int

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self.term.dense(examples) * self.gains

    def squared_norms(self) -> Tensor:
        term = self.term
        if isinstance(term, Outer) and term.positions == 1:
            # sum_oi (gain_oi d_o a_i)^2
            gains = term.form.to_matrix(self.gains[None])[0].square()
            d, a = (rows[EVERY][:, :, 0].transpose(0, 1) for rows in (term.outputs, term.inputs))
            tiny = torch.finfo(d.dtype).tiny
            return (((d.square() + tiny) @ gains) * (a.square() + tiny)).sum((0, 2))
        return join([part.squared_norms() for _, part in self._parts()])

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        if isinstance(self.term, Outer) and self.term.positions == 1:
            return self.term.weighted_sum(weights, scrub).mul_(self.gains)
        # Positions can cancel, so this sums the very values that were measured.
        sums = (part.weighted_sum(weights[examples], scrub) for examples, part in self._parts())
        return functools.reduce(Tensor.add_, sums)

    def merged(self, groups: Groups) -> Term:
        return self.term.merged(groups).scaled(self.gains)

    def _parts(self) -> Iterator[tuple[slice, Dense]]:
        for examples in chunks(self.examples, self.gains.numel(), self.gains.device):
            yield examples, Dense(self.dense(examples))
