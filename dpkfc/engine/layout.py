"""Where the examples lie in an activation, and how a weight reads as a matrix."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

# Up to these many positions, Gram matrices would save too little to pay for their margin.
NARROW, NARROW_SIGNALS = 12, 48


@dataclass(frozen=True)
class BatchAxis:
    """Says that axis `index` of an activation holds `examples` examples, each as adjacent rows."""

    index: int
    examples: int

    def first(self, tensor: Tensor) -> Tensor:
        """Move the examples to the front: [..., examples * m, ...] -> [examples, ..., m, ...]."""
        return tensor.unflatten(self.index, (self.examples, -1)).movedim(self.index, 0)


@dataclass(frozen=True)
class MatrixForm:
    """Describes how a weight of `shape` reads as matrices [groups, outputs, inputs].

    The weight's first axis is split into (groups, rest). `output_axes` and `input_axes` then list,
    slowest first, which of the weight's axes make up the matrices' rows and columns.
    """

    shape: tuple[int, ...]
    output_axes: tuple[int, ...]
    input_axes: tuple[int, ...]
    groups: int = 1

    @cached_property
    def outputs(self) -> int:
        """The number of rows of each group's matrix."""
        return math.prod(self._sizes(self.output_axes))

    @cached_property
    def inputs(self) -> int:
        """The number of columns of each group's matrix."""
        return math.prod(self._sizes(self.input_axes))

    @property
    def gram_positions(self) -> int:
        """The most positions for which Gram matrices are taken, and the gradient is not formed.

        The rows hold T (O + I) values an example and the gradient O I, but their Gram matrices
        take T^2 (O + I) products more. So the gradient is formed until it is a third larger.
        """
        most = 3 * self.outputs * self.inputs // (4 * (self.outputs + self.inputs))
        return most if most > (NARROW_SIGNALS if len(self.shape) == 3 else NARROW) else 1

    @property
    def is_switched_by_padding(self) -> bool:
        """Whether a batch's longest example chooses the formula. An image's size is public."""
        return len(self.shape) <= 3 and self.gram_positions > 1

    def to_matrix(self, weights: Tensor) -> Tensor:
        """Arrange weights as matrices: [batch, *shape] -> [batch, groups, outputs, inputs]."""
        order = [2 + axis for axis in self.output_axes + self.input_axes]
        grouped = weights.unflatten(1, (self.groups, -1)).permute(0, 1, *order)
        return grouped.reshape(len(weights), self.groups, self.outputs, self.inputs)

    def from_matrix(self, matrices: Tensor) -> Tensor:
        """Arrange matrices as weights: [batch, groups, outputs, inputs] -> [batch, *shape]."""
        axes = self.output_axes + self.input_axes
        grouped = matrices.reshape(len(matrices), self.groups, *self._sizes(axes))
        order = [2 + axes.index(axis) for axis in range(len(axes))]
        return grouped.permute(0, 1, *order).flatten(1, 2)

    def _sizes(self, axes: tuple[int, ...]) -> list[int]:
        return [self.shape[axis] // (1 if axis else self.groups) for axis in axes]


@dataclass(frozen=True)
class Block:
    """Names a layer's weight and its bias, whose joint gradient is sum_t d_t [a_t, 1]'."""

    weight: str
    bias: str | None
    form: MatrixForm

    @property
    def names(self) -> tuple[str, ...]:
        """The weight's name, and the bias's if there is one."""
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    @property
    def inputs(self) -> int:
        """The width of the layer's input, plus one if it has a bias."""
        return self.form.inputs + (self.bias is not None)
