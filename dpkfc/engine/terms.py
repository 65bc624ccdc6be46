"""One parameter's gradient for every example of a batch, held in a compact form.

Axes are named B (examples), G (groups of a convolution, otherwise 1), T (positions), O (outputs)
and I (inputs).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from dpkfc.engine.batches import even_slices
from dpkfc.engine.devices import in_float64
from dpkfc.engine.layout import MatrixForm
from dpkfc.engine.numerics import (
    is_large_product,
    product,
    rounding_margin,
    row_squares,
    sum_per_example,
)
from dpkfc.kernels import loops

EVERY = slice(None)
# Makes values finite, so that a weight of zero removes an example: 0 * NaN would not.
Scrub: TypeAlias = Callable[[Tensor], Tensor]


class LazyRows(ABC):
    """Stands for rows [B, G, T, width] that are formed a few examples at a time, by slicing."""

    shape: torch.Size
    device: torch.device

    @abstractmethod
    def __getitem__(self, examples: slice) -> Tensor: ...

    @abstractmethod
    def products_with(self, outputs: Tensor) -> Tensor | None:
        """Compute outputs.mT @ rows, [B, G, O, I], without forming the rows; None if no faster."""


Rows: TypeAlias = Tensor | LazyRows  # [B, G, T, width]


def chunks(examples: int, elements_each: int, device: torch.device) -> list[slice]:
    """Cut the examples into slices whose workspace fits a CPU's cache, or is modest on a GPU."""
    budget = 2**20 if device.type == "cpu" else 2**25
    return even_slices(examples, max(1, budget // elements_each))


def row_chunks(*all_rows: Rows) -> list[slice]:
    """Cut the examples into slices for which lazy rows are small. Plain tensors need only one."""
    lazy = sum(rows.shape[1:].numel() for rows in all_rows if not isinstance(rows, Tensor))
    return chunks(all_rows[0].shape[0], lazy, all_rows[0].device) if lazy else [EVERY]


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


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
    def merged(self, examples: slice, size: int) -> "Term":
        """Add up the gradients of each `size` adjacent examples, which then count as one."""

    def scaled(self, gains: Tensor) -> "Term":
        """Multiply every example's gradient by `gains`, element by element."""
        return Dense(self.dense() * gains)

    def compact(self) -> "Term":
        """Return the same gradients in whichever form is cheapest to hold and to measure."""
        return self


@dataclass
class Dense(Term):
    """Stores the gradients in full: [B, *shape], or [B, G, O, I] if a `form` is given."""

    values: Tensor
    form: MatrixForm | None = None

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self._shaped(self.values[examples])

    def squared_norms(self) -> Tensor:
        return row_squares(self.values.reshape(len(self.values), -1))

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        flat = scrub(self.values.reshape(len(self.values), -1))
        total = weights.to(flat.dtype) @ flat
        return self._shaped(total.view(1, *self.values.shape[1:]))[0]

    def merged(self, examples: slice, size: int) -> Term:
        values = self.values[examples]
        return Dense(values if size == 1 else values.unflatten(0, (-1, size)).sum(1), self.form)

    def _shaped(self, values: Tensor) -> Tensor:
        return values if self.form is None else self.form.from_matrix(values)


@dataclass
class Summed(Term):
    """Holds a bias's gradients as the rows [B, G, T, O] whose sum over T they are.

    A Kronecker factor has no use for that sum, so it is put off.
    """

    rows: Tensor

    def compact(self) -> Dense:
        return Dense((self.rows if self.rows.shape[2] == 1 else self.rows.sum(2)).flatten(1))

    def dense(self, examples: slice = EVERY) -> Tensor:
        return self.compact().dense(examples)

    def squared_norms(self) -> Tensor:
        return self.compact().squared_norms()

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.compact().weighted_sum(weights, scrub)

    def merged(self, examples: slice, size: int) -> Term:
        return self.compact().merged(examples, size)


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
        return self.form.from_matrix(self.outputs[examples].mT @ self.inputs[examples])

    def compact(self) -> Term:
        # Gram matrices cost T^2 (O + I) an example and the gradient T O I; memory compares alike.
        outputs, inputs = self.form.outputs, self.form.inputs
        if self.positions * (outputs + inputs) > outputs * inputs:
            return Dense(self.matrices(), self.form)
        return self

    def squared_norms(self) -> Tensor:
        return join([_gram_norms(d, a) for _, d, a in self._pieces()])

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        total = None
        for examples, d, a in self._pieces():
            part = _weighted_products(scrub(d), scrub(a), weights[examples].to(d.dtype))
            total = part if total is None else total.add_(part)
        assert total is not None
        return self.form.from_matrix(total[None])[0]

    def merged(self, examples: slice, size: int) -> Term:
        return self.chained(examples, size).compact()

    def chained(self, examples: slice, size: int) -> "Outer":
        """Lay each `size` adjacent examples end to end, along the positions."""
        d, a = (
            rows[examples].unflatten(0, (-1, size)).transpose(1, 2).flatten(2, 3)
            for rows in (self.outputs, self.inputs)
        )
        return Outer(d, a, self.form)

    def scaled(self, gains: Tensor) -> Term:
        compact = self.compact()
        return (
            Scaled(self, gains, self.inputs.shape[0]) if compact is self else compact.scaled(gains)
        )

    def _pieces(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for examples in row_chunks(self.outputs, self.inputs):
            yield examples, self.outputs[examples], self.inputs[examples]


def _sum_of_products(d: Tensor, a: Tensor) -> Tensor:
    # Patches of few channels are stored position last, and multiply several times faster so.
    return d.mT @ a if a.stride(-1) == 1 else (a.mT @ d).mT


def _weighted_products(d: Tensor, a: Tensor, weights: Tensor) -> Tensor:
    """sum_it weights_i d_it a_it', [G, O, I]. The weights go on the narrower side."""
    is_narrower, scale = d.shape[3] <= a.shape[3], weights.view(-1, 1, 1, 1)
    if d.shape[1] == 1 and is_large_product(d, a):
        if not is_narrower:
            return _weighted_products(a, d, weights).mT
        columns, by_row = d.flatten(0, 2).T, scale.expand(-1, 1, d.shape[2], 1).flatten()
        # In the layout to which oneDNN would copy it anyway.
        columns = torch.mul(columns, by_row, out=d.new_empty(columns.shape))
        return product(columns, a.flatten(0, 2))[None]
    d, a = (d * scale, a) if is_narrower else (d, a * scale)
    d, a = d.transpose(0, 1).flatten(1, 2), a.transpose(0, 1).flatten(1, 2)
    return (d[0].T @ a[0])[None] if len(d) == 1 else d.mT @ a


def _gram_norms(d: Tensor, a: Tensor) -> Tensor:
    """|sum_t d_t a_t'|^2 = sum_ts (d_t . d_s)(a_t . a_s).

    The addends can cancel, and then the error is in proportion to S = (sum_t |d_t| |a_t|)^2: at
    worst width x eps x S here, and a few eps x sqrt(S) in the clipped sum.
    """
    positions, width, limits = d.shape[2], d.shape[3] + a.shape[3], torch.finfo(d.dtype)
    if positions == 1:
        return sum_per_example(row_squares(d) * row_squares(a))
    # S is up to T times the result. Float32 is faster, but its margin must stay slight: padding
    # lets one example choose T, and with it the formula and the margin of all the others.
    dtype = torch.float64 if width * limits.eps * positions > 1e-5 else d.dtype
    squares, lengths = loops.gram_sums(d, a) or _gram_sums(d, a, dtype)
    margin = width * torch.finfo(dtype).eps + rounding_margin(d)
    return squares.abs().add(lengths.square().sum(1), alpha=margin).to(d)


def _gram_sums(d: Tensor, a: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each example's squared norm, [B], and sum_t |d_t| |a_t| for each of its groups, [B, G]."""
    gram_d, gram_a = _gram(d, dtype), _gram(a, dtype)
    squares = [gram.diagonal(dim1=2, dim2=3) for gram in (gram_d, gram_a)]
    if dtype == d.dtype:  # they may have underflowed
        lengths = torch.mul(*(x.add(torch.finfo(dtype).tiny).sqrt() for x in squares))
    else:
        lengths = torch.mul(*squares).sqrt()
    lengths = lengths.sum(2)
    return sum_per_example(gram_d.mul_(gram_a)), lengths


def _gram(rows: Tensor, dtype: torch.dtype) -> Tensor:
    parts = chunks(len(rows), 4 * rows.shape[1:].numel(), rows.device)
    pieces = (rows[part] if dtype == rows.dtype else in_float64(rows[part]) for part in parts)
    return join([piece @ piece.mT for piece in pieces])


@dataclass
class Lookup(Term):
    """Holds an embedding table's gradients as the rows that each example looked up.

    Row `ids[i, t]` of a table of `size` rows receives `values[i, t]`: [B, T] and [B, T, D].
    """

    ids: Tensor
    values: Tensor
    size: int

    def dense(self, examples: slice = EVERY) -> Tensor:
        return _add_rows(self.values[examples], self.ids[examples], self.size)

    def squared_norms(self) -> Tensor:
        # Equal ids share their first place in sorted order, so T rows hold the whole gradient.
        ids = self.ids.contiguous()
        places = torch.searchsorted(ids.sort(dim=1).values, ids)
        return row_squares(_add_rows(self.values, places, ids.shape[1])).sum(1)

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.add_to(self.values.new_zeros(self.size, self.values.shape[2]), weights, scrub)

    def add_to(self, table: Tensor, weights: Tensor, scrub: Scrub) -> Tensor:
        """Add the weighted sum of the gradients to `table` in place, and return it."""
        rows = scrub(self.values) * weights.to(self.values.dtype).view(-1, 1, 1)
        return table.index_add_(0, self.ids.flatten(), rows.flatten(0, 1))

    def merged(self, examples: slice, size: int) -> "Lookup":
        ids, values = (
            x[examples].unflatten(0, (-1, size)).flatten(1, 2) for x in (self.ids, self.values)
        )
        return Lookup(ids, values, self.size)

    def scaled(self, gains: Tensor) -> Term:
        return Lookup(self.ids, self.values * gains[self.ids], self.size)


def _add_rows(values: Tensor, ids: Tensor, size: int) -> Tensor:
    count, _, width = values.shape
    offsets = size * torch.arange(count, device=ids.device)[:, None]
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

    def squared_norms(self) -> Tensor:
        # <g_head, g_lookup> = sum_ts d_t[id_s] (a_t . value_s)
        d, a = self.head.outputs[EVERY][:, 0], self.head.inputs[EVERY][:, 0]
        picked = d.gather(2, self.lookup.ids[:, None].expand(-1, d.shape[1], -1))
        picked, a, values = map(in_float64, (picked, a, self.lookup.values))
        cross = sum_per_example(picked * (a @ values.mT))
        apart = self.lookup.squared_norms() + self.head.squared_norms()
        # The two can cancel, which would leave their own rounding errors.
        return (in_float64(apart) + 2 * cross).abs().to(apart) + 8 * rounding_margin(apart) * apart

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.lookup.add_to(self.head.weighted_sum(weights, scrub), weights, scrub)

    def merged(self, examples: slice, size: int) -> Term:
        return Tied(self.lookup.merged(examples, size), self.head.chained(examples, size))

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
        parts = chunks(self.examples, self.gains.numel(), self.gains.device)
        return join([Dense(self.dense(part)).squared_norms() for part in parts])

    def weighted_sum(self, weights: Tensor, scrub: Scrub) -> Tensor:
        return self.term.weighted_sum(weights, scrub).mul_(self.gains)

    def merged(self, examples: slice, size: int) -> Term:
        return self.term.merged(examples, size).scaled(self.gains)
