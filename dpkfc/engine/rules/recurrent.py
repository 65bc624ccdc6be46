"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, rewritten so that each weight is in one linear layer.

The recurrent weight's gradient is sum_t d_t h_(t-1)'. So a first pass without gradients finds all
states, one product takes them at once, and the second pass only carries gradients back in time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.engine.rules.table import rewrite

State: TypeAlias = tuple[Tensor, ...]  # the output comes first
# The input's and the state's products with their weights, and the state -> the next state.
Cell: TypeAlias = Callable[[Tensor, Tensor, State], State]


def _lstm(inputs: Tensor, recurrent: Tensor, state: State) -> State:
    enter, keep, new, leave = (inputs + recurrent).chunk(4, 1)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(inputs: Tensor, recurrent: Tensor, state: State) -> State:
    (*gates, new), (*own, earlier) = inputs.chunk(3, 1), recurrent.chunk(3, 1)
    reset, keep = ((x + y).sigmoid() for x, y in zip(gates, own, strict=True))
    return ((1 - keep) * (new + reset * earlier).tanh() + keep * state[0],)


def _layers(cell: Cell, inputs: Tensor, first: Any, weights: Any, *options: Any) -> Any:
    """Compute what torch's own operation does, or decline for packed rows and projections."""
    if len(options) != 6 or not isinstance(options[0], bool):
        return NotImplemented
    has_biases, layers, dropout, training, is_two_way, is_batch_first = options
    firsts, ways = first if cell is _lstm else (first,), 1 + is_two_way
    if len(weights) != layers * ways * (size := 2 + 2 * has_biases):
        return NotImplemented
    rows, lasts = inputs.transpose(0, 1) if is_batch_first else inputs, []
    for layer in range(layers):
        rows, outputs = functional.dropout(rows, dropout, training and layer > 0), []
        for number in range(layer * ways, (layer + 1) * ways):
            own, start = weights[number * size :][:size], tuple(x[number] for x in firsts)
            states, last = _one_way(cell, rows, start, own, is_reversed=number % ways > 0)
            outputs.append(states)
            lasts.append(last)
        rows = torch.cat(outputs, 2)
    return rows.transpose(0, 1) if is_batch_first else rows, *map(
        torch.stack, zip(*lasts, strict=True)
    )


def _one_way(
    cell: Cell, rows: Tensor, start: State, weights: Sequence[Tensor], is_reversed: bool
) -> tuple[Tensor, State]:
    """Run one direction of one layer over `rows`, [positions, batch, width]."""
    weight, recurrent, bias, recurrent_bias = (*weights, None, None)[:4]
    assert weight is not None
    assert recurrent is not None
    inputs = functional.linear(rows.flip(0) if is_reversed else rows, weight, bias).unbind()
    fixed = recurrent.detach().T
    offset = 0 if recurrent_bias is None else recurrent_bias.detach()
    with torch.no_grad():
        states = [start]
        for own in inputs[:-1]:
            states.append(cell(own, states[-1][0] @ fixed + offset, states[-1]))
        earlier = torch.stack([state[0] for state in states])
    state, outputs = start, []
    for own, product in zip(
        inputs, functional.linear(earlier, recurrent, recurrent_bias).unbind(), strict=True
    ):
        state = cell(own, _Through.apply(product, state[0], fixed), state)
        outputs.append(state[0])
    return torch.stack(outputs[:: -1 if is_reversed else 1]), state


class _Through(torch.autograd.Function):
    """Takes the known product of a state and a weight, and passes its gradient to the state too."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, state: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return product.view_as(product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient @ ctx.weight.T.to(gradient), None


rewrite(torch.lstm)(partial(_layers, _lstm))
rewrite(torch.gru)(partial(_layers, _gru))
rewrite(torch.rnn_tanh)(partial(_layers, lambda x, y, state: ((x + y).tanh(),)))
rewrite(torch.rnn_relu)(partial(_layers, lambda x, y, state: ((x + y).relu(),)))
