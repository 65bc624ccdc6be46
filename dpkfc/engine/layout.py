"""Where the examples lie in an activation, and how a weight reads as a matrix."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class BatchAxis:
    """Axis `index` of an activation holds `examples` examples, each as a run of adjacent rows."""

    index: int
    examples: int

    def first(self, tensor: Tensor) -> Tensor:
        """[..., examples * m, ...] -> [examples, ..., m, ...]."""
        return tensor.unflatten(self.index, (self.examples, -1)).movedim(self.index, 0)


@dataclass(frozen=True)
class MatrixForm:
    """A weight of `shape`, read as matrices [groups, outputs, inputs].

    The weight's first axis is split into (groups, rest). `output_axes` and `input_axes` then list,
    slowest first, which of the weight's axes make up the matrices' rows and columns.
    """

    shape: tuple[int, ...]
    output_axes: tuple[int, ...]
    input_axes: tuple[int, ...]
    groups: int = 1

    @property
    def outputs(self) -> int:
        return math.prod(self._sizes(self.output_axes))

    @property
    def inputs(self) -> int:
        return math.prod(self._sizes(self.input_axes))

    def to_matrix(self, weights: Tensor) -> Tensor:
        """[batch, *shape] -> [batch, groups, outputs, inputs]."""
        order = [2 + axis for axis in self.output_axes + self.input_axes]
        grouped = weights.unflatten(1, (self.groups, -1)).permute(0, 1, *order)
        return grouped.reshape(len(weights), self.groups, self.outputs, self.inputs)

    def from_matrix(self, matrices: Tensor) -> Tensor:
        """[batch, groups, outputs, inputs] -> [batch, *shape]."""
        axes = self.output_axes + self.input_axes
        grouped = matrices.reshape(len(matrices), self.groups, *self._sizes(axes))
        order = [2 + axes.index(axis) for axis in range(len(axes))]
        return grouped.permute(0, 1, *order).flatten(1, 2)

    def _sizes(self, axes: tuple[int, ...]) -> list[int]:
        return [self.shape[axis] // (1 if axis else self.groups) for axis in axes]


@dataclass(frozen=True)
class Block:
    """A weight and its bias, by name. Their joint gradient is sum_t d_t [a_t, 1]'."""

    weight: str
    bias: str | None
    form: MatrixForm

    @property
    def names(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    @property
    def inputs(self) -> int:
        return self.form.inputs + (self.bias is not None)
