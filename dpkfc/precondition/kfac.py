"""DP-KFC: Kronecker factors from probes."""

import copy
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dpkfc.checks import require_choice, require_count, require_number
from dpkfc.engine.batches import LossFn
from dpkfc.engine.layout import Block, MatrixForm
from dpkfc.engine.numerics import precise_dtype
from dpkfc.engine.trace import find_blocks
from dpkfc.engine.uses import Transform
from dpkfc.errors import UsageError
from dpkfc.precondition.base import Draw, Preconditioner
from dpkfc.precondition.factors import load_factor, make_factor
from dpkfc.precondition.gather import gather_moments
from dpkfc.precondition.kronecker import Kronecker
from dpkfc.precondition.moments import Moment
from dpkfc.precondition.probes import ProbeSource


@dataclass(frozen=True, kw_only=True)
class Kfac(Preconditioner):
    """Preconditions by Kronecker factors that are estimated from probes, at no cost in privacy.

    Each example's gradient g of a linear or convolutional layer becomes U_G g U_A before it is
    clipped. Other parameters are left as they are. Up to rescaling,

        U_A = (A + damping I)^-exponent, with A = mean(a a') over the layer's inputs a,
        U_G = (G + damping I)^-exponent, with G = mean(d d') over its output gradients d.

    Both means are over the probes, with every position a row and a 1 appended to a for a bias.
    From Molina Van den Bosch et al., "DP-KFC" (arXiv 2605.13418).

    Attributes:
        source: where the probes come from. `Preconditioner` has the other shared options.
        side: "input" leaves U_G out, so that probes need no labels and no backward pass; "both"
            applies both factors.
        probe_loss: whether G comes from the sum or the mean of the probes' losses.
        rank: a factor holds at most 3 rank x width numbers. One that would be larger keeps
            its `rank` leading directions, and a single gain for all others.
        output_source: other probes for G, which makes a hybrid. It needs side="both".
        trace_damping: the share of a factor's trace that is added to its damping. None follows the
            noise under lr="auto" or with users, and is otherwise 0.
        brake: the optimizer's update goes through (U_A / its largest gain)^brake. That lessens the
            step, and its noise, along the inputs' largest directions, where noise does most harm.

    Example:
        >>> import dpkfc, torch
        >>> _ = torch.manual_seed(0)
        >>> x, y = torch.randn(32, 8), torch.randint(2, (32,))
        >>> model, loss_fn = torch.nn.Linear(8, 2), torch.nn.CrossEntropyLoss(reduction="none")
        >>> private = dpkfc.make_private(
        ...     model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn,
        ...     dataset_size=32, batch_size=16, epochs=1, clip=1.0, noise_multiplier=2.0, seed=0,
        ...     preconditioner=dpkfc.Kfac(dpkfc.PinkNoise((8,))),
        ... )
        >>> for batch in private.batches():
        ...     private.step(x[batch], y[batch])
        >>> private.steps_taken, private.has_guarantee
        (2, True)
    """

    side: Literal["input", "both"] = "input"
    probe_loss: Literal["sum", "mean"] = "sum"
    rank: int = 64
    output_source: ProbeSource | None = None
    trace_damping: float | None = None
    brake: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("side", self.side, ("input", "both"))
        require_choice("probe_loss", self.probe_loss, ("sum", "mean"))
        require_count("rank", self.rank)
        if self.trace_damping is not None:
            require_number("trace_damping", self.trace_damping, zero_allowed=True)
        require_number("brake", self.brake, zero_allowed=True)
        if self.brake and self.repeat:
            raise UsageError(
                "brake and repeat each transform the update. To repeat, set kfac.brake=0."
            )
        if self.output_source is not None and self.side != "both":
            raise UsageError("a source for the output factor needs side=both")

    @property
    def sources(self) -> tuple[ProbeSource, ...]:
        return (self.source,) if self.output_source is None else (self.source, self.output_source)

    @property
    def maps_updates(self) -> bool:
        return self.repeat or self.brake > 0

    def damped(self, trace_damping: float) -> "Kfac":
        """Copy it with this `trace_damping`."""
        return self._with("trace_damping", trace_damping)

    def _with(self, name: str, value: object) -> "Kfac":
        """Copy it with one field changed, without calling a subclass's own constructor."""
        object.__setattr__(other := copy.copy(self), name, value)
        return other

    def transforms(self, state: Any) -> list[Transform]:
        found: list[Transform] = []
        for entry in state:
            outputs = load_factor(entry["outputs"]) if entry["outputs"] else None
            found.append(Kronecker(block_of(entry), load_factor(entry["inputs"]), outputs))
        return found

    def update_transforms(self, state: Any) -> list[Transform]:
        if not self.brake:
            return super().update_transforms(state)
        return [Kronecker(block_of(x), load_factor(x["inputs"]).brake(self.brake)) for x in state]

    def _estimate(self, model: nn.Module, loss_fn: LossFn, draw: Draw) -> Any:
        blocks = find_blocks(model, next(draw(self.source))[:2].inputs)
        if not blocks:
            raise UsageError(
                "Kfac found no trainable linear or convolutional weight to precondition. "
                "Use method=dp_sgd (preconditioner=None) for this model."
            )
        inputs = {b: Moment(b.inputs, self._input_rank) for b in blocks}
        outputs = {b: Moment(b.form.outputs, self.rank) for b in blocks if self.side == "both"}
        if self.output_source is None:
            count = gather_moments(model, loss_fn, draw(self.source), inputs, outputs)
        else:
            gather_moments(model, loss_fn, draw(self.source), inputs, {})
            count = gather_moments(model, loss_fn, draw(self.output_source), {}, outputs)
        loss_scale = 1 / count if self.probe_loss == "mean" else 1
        state = []
        for block, moment in inputs.items():
            dtype = precise_dtype(model.get_parameter(block.weight))
            if factor := self._input_factor(moment, dtype):
                other = self._factor(outputs[block], loss_scale**2, dtype) if outputs else None
                state.append({"block": asdict(block), "inputs": factor, "outputs": other})
        return state

    def _damping(self, moments: Tensor) -> Tensor | float:
        return super()._damping(moments) + (self.trace_damping or 0) * moments.sum()

    @property
    def _input_rank(self) -> int:
        return self.rank

    def _input_factor(self, moment: Moment, dtype: torch.dtype) -> dict[str, Any] | None:
        return self._factor(moment, 1, dtype)

    def _factor(self, moment: Moment, scale: float, dtype: torch.dtype) -> dict[str, Any] | None:
        spectrum = moment.spectrum()
        if spectrum is None:
            return None
        return vars(make_factor(spectrum, self.gains(spectrum.values * scale), dtype))


def block_of(entry: dict[str, Any]) -> Block:
    """Rebuild the block that an entry of a Kfac's state belongs to."""
    fields = entry["block"]
    return Block(fields["weight"], fields["bias"], MatrixForm(**fields["form"]))
