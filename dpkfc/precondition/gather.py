"""Send probes through a model, and gather the second moments at its layers."""

from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from dpkfc.engine.batches import LossFn, forward
from dpkfc.engine.layout import Block
from dpkfc.engine.observe import Observer
from dpkfc.engine.rows import Rows, row_chunks
from dpkfc.precondition.base import ProbeBatch
from dpkfc.precondition.moments import Moment


def gather_moments(
    model: nn.Module,
    loss_fn: LossFn,
    batches: Iterator[ProbeBatch],
    inputs: dict[Block, Moment],
    outputs: dict[Block, Moment],
) -> int:
    """Add the layers' inputs and output gradients on the probes to the given moments.

    The gradients are those of the summed loss. Returns the number of probes.
    """
    count = 0
    for batch in batches:
        mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, Mapping) else None
        on_inputs = partial(_add, inputs, mask, True) if inputs else None
        on_outputs = partial(_add, outputs, mask, False) if outputs else None
        observer = Observer(model, inputs or outputs, on_inputs, on_outputs)
        with observer.watching():
            result = forward(model, batch.inputs)
        if outputs:
            observer.backward(batch.losses(loss_fn, result).sum())
        count += len(batch)
    return count


def _add(
    moments: dict[Block, Moment], mask: Tensor | None, are_inputs: bool, block: Block, rows: Rows
) -> None:
    for chunk in row_chunks(rows):
        flat = rows[chunk].flatten(0, 2)
        if mask is not None and len(flat) == mask.numel():  # one row a token: drop the padding
            flat = flat[mask.flatten().bool()]
        with_ones = are_inputs and block.bias is not None
        moments[block].add(functional.pad(flat, (0, 1), value=1) if with_ones else flat)
