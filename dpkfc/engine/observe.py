"""Show a preconditioner each block's inputs and output gradients on a batch of probes."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import trainable_parameters
from dpkfc.engine.intercept import Call, Interceptor, tap
from dpkfc.engine.layout import BatchAxis, Block
from dpkfc.engine.numerics import precise
from dpkfc.engine.rows import Rows

Sink: TypeAlias = Callable[[Block, Rows], None]


class Observer(Interceptor):
    """Sends the inputs and output gradients of some blocks to two callbacks, as rows.

    Factors pool all rows, so it does not matter here which axis holds the examples.
    """

    def __init__(
        self, model: nn.Module, blocks: Collection[Block], inputs: Sink | None, outputs: Sink | None
    ) -> None:
        super().__init__(model, trainable_parameters(model))
        self._blocks, self._inputs, self._outputs = set(blocks), inputs, outputs
        self._anchor = torch.zeros((), requires_grad=True)

    def accepts(self, call: Call) -> bool:
        return True  # detaches every parameter, so that no graph is built without need

    def handle(self, call: Call, output: Tensor) -> Tensor:
        block, product, sink = call.block, call.product, self._outputs
        if block is None or product is None or block not in self._blocks or output.ndim < 2:
            return output
        batch, arrange = BatchAxis(0, len(output)), product.outputs
        if self._inputs is not None:
            self._inputs(block, product.inputs(precise(product.input), batch))
        if sink is None:
            return output
        return tap(output, self._anchor, lambda d: sink(block, arrange(precise(d), batch)))

    def backward(self, loss: Tensor) -> None:
        """Backpropagate to the blocks' outputs, without computing any parameter's gradient."""
        torch.autograd.grad(loss, self._anchor, allow_unused=True)
