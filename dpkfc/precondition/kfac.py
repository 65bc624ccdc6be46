"""DP-KFC: Kronecker factors from probes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.checks import require_choice, require_count
from dpkfc.engine.batches import LossFn, forward
from dpkfc.engine.layout import Block, MatrixForm
from dpkfc.engine.numerics import precise_dtype
from dpkfc.engine.observe import Observer
from dpkfc.engine.terms import Rows, row_chunks
from dpkfc.engine.trace import find_blocks
from dpkfc.engine.uses import Transform
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Preconditioner, ProbeBatch
from dpkfc.precondition.factors import load_factor, make_factor
from dpkfc.precondition.kronecker import Kronecker
from dpkfc.precondition.moments import Moment


@dataclass(frozen=True, kw_only=True)
class Kfac(Preconditioner):
    """Replaces each example's gradient g of a linear or convolutional layer by U_G g U_A.

    U_A whitens A = mean(a a') over the layer's inputs on the probes, with a 1 appended for a bias
    and every position a row. U_G does the same for the gradients of its outputs. Other parameters
    are left as they are. From Molina Van den Bosch et al., "DP-KFC" (arXiv 2605.13418).

    Attributes:
        side: "input" leaves U_G out, so that probes need no labels and no backward pass.
        probe_loss: whether G comes from the sum or the mean of the probes' losses.
        rank: a factor holds at most 3 rank x width numbers. One that would be larger keeps
            its `rank` leading directions, and a single gain for all others.
    """

    side: Literal["input", "both"] = "input"
    probe_loss: Literal["sum", "mean"] = "sum"
    rank: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("side", self.side, ("input", "both"))
        require_choice("probe_loss", self.probe_loss, ("sum", "mean"))
        require_count("rank", self.rank)

    def transforms(self, state: Any) -> list[Transform]:
        found: list[Transform] = []
        for entry in state:
            block, inputs = entry["block"], load_factor(entry["inputs"])
            assert inputs is not None
            block = Block(block["weight"], block["bias"], MatrixForm(**block["form"]))
            found.append(Kronecker(block, inputs, load_factor(entry["outputs"])))
        return found

    def _moments(
        self, model: nn.Module, loss_fn: LossFn, batches: Iterator[ProbeBatch]
    ) -> tuple[dict[Block, Moment], dict[Block, Moment], int]:
        """A and, with both sides, G of the summed loss, by block; and the number of probes."""
        first = next(batches)
        blocks = find_blocks(model, first[:2].inputs)
        if not blocks:
            raise UsageError(
                "Kfac found no trainable linear or convolutional weight to precondition. "
                "Use method=dp_sgd (preconditioner=None) for this model."
            )
        both, count = self.side == "both", 0
        inputs = {b: Moment(b.form.inputs + (b.bias is not None), self.rank) for b in blocks}
        outputs = {b: Moment(b.form.outputs, self.rank) for b in blocks if both}
        for batch in itertools.chain([first], batches):
            mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, Mapping) else None
            on_outputs = partial(_add, outputs, mask, False) if both else None
            observer = Observer(model, blocks, partial(_add, inputs, mask, True), on_outputs)
            with observer.watching():
                result = forward(model, batch.inputs)
            if both:
                observer.backward(batch.losses(loss_fn, result).sum())
            count += len(batch)
        return inputs, outputs, count

    def _estimate(self, model: nn.Module, loss_fn: LossFn, batches: Iterator[ProbeBatch]) -> Any:
        inputs, outputs, count = self._moments(model, loss_fn, batches)
        loss_scale = 1 / count if self.probe_loss == "mean" else 1
        state = []
        for block, moment in inputs.items():
            dtype = precise_dtype(model.get_parameter(block.weight))
            if factor := self._factor(moment, 1, dtype):
                other = self._factor(outputs[block], loss_scale**2, dtype) if outputs else None
                state.append({"block": asdict(block), "inputs": factor, "outputs": other})
        return state

    def _factor(self, moment: Moment, scale: float, dtype: torch.dtype) -> dict[str, Any] | None:
        spectrum = moment.spectrum()
        if spectrum is None:
            return None
        return vars(make_factor(spectrum, self.gains(spectrum.values * scale), dtype))


def _add(
    moments: dict[Block, Moment], mask: Tensor | None, are_inputs: bool, block: Block, rows: Rows
) -> None:
    for chunk in row_chunks(rows):
        flat = rows[chunk].flatten(0, 2)
        if mask is not None and len(flat) == mask.numel():  # one row a token: drop the padding
            flat = flat[mask.flatten().bool()]
        with_ones = are_inputs and block.bias is not None
        moments[block].add(functional.pad(flat, (0, 1), value=1) if with_ones else flat)
