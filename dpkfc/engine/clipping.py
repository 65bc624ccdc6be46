"""Bound each example's gradient, and sum."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from dpkfc.checks import require_choice, require_number
from dpkfc.engine.bundles import bundled
from dpkfc.engine.numerics import precise_dtype, rounding_margin
from dpkfc.engine.terms import Scrub, Term
from dpkfc.errors import UsageError

ClippingStyle: TypeAlias = Literal["flat", "automatic"]
# (one example's gradient norm, the bound) -> the factor that its gradient is multiplied by.
ClippingRule: TypeAlias = Callable[[Tensor, float], Tensor]
_LEAST_NORM = 1e-6  # below it, squares may have underflowed, so a rule is told this norm
# Bu et al., "Automatic Clipping": keeps small gradients small.
AUTOMATIC_STABILITY = 0.01


@dataclass(frozen=True)
class Clipping:
    """Scales each example's gradient g so that its norm is at most C, which is `norm`.

    Flat clipping gives g min(1, C / |g|), and automatic clipping g C / (|g| + 0.01). A user's g is
    the sum over their rows, divided by their number or by `weighed_rows`, whichever is larger.
    """

    norm: float
    style: str = "flat"
    weighed_rows: int = 1
    needs_order: ClassVar[bool] = False  # whether it must meet a step's rows as they were drawn

    def __post_init__(self) -> None:
        require_number("clip", self.norm)
        object.__setattr__(self, "norm", float(self.norm))  # NumPy's would not load from a state

    @staticmethod
    def bounds(norms: Tensor) -> Tensor:
        """Bound the true norms from above, allowing for rounding in the computed ones."""
        return norms * (1 + 4 * rounding_margin(norms))

    def weights(self, norms: Tensor) -> Tensor:
        """Compute the factor on each example's gradient: zero if its norm is not finite."""
        bounds = self.bounds(norms)
        if self.style == "flat":
            bounds.clamp_(min=self.norm)
        else:
            bounds.add_(AUTOMATIC_STABILITY)
        return torch.div(self.norm, bounds).nan_to_num_(0)


@dataclass(frozen=True, kw_only=True)
class LayerClipping(Clipping):
    """Clips each parameter's gradient to its own limit. `norm` is the length of all the limits."""

    limits: Mapping[str, float]

    def weights_by_name(self, squares: Mapping[str, Tensor], norms: Tensor) -> dict[str, Tensor]:
        """Compute the factors for each parameter, given its squared norms and the whole norms."""
        return {
            name: Clipping(self.limits[name]).weights(x.sqrt()).where(norms.isfinite(), 0)
            for name, x in squares.items()
        }


@dataclass(frozen=True, kw_only=True)
class CheckedClipping(Clipping):
    """Clips by a user's own rule, which sees one example at a time and is checked at each step."""

    rule: ClippingRule = field(compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weights(self.norm * torch.logspace(-6, 12, 721))  # most faults show before any data

    def weights(self, norms: Tensor) -> Tensor:
        bounds = self.bounds(norms).cpu().double()  # the check below waits for the device anyway
        is_finite = bounds.isfinite()
        bounds = bounds.where(is_finite, self.norm).clamp(min=_LEAST_NORM)
        try:  # under vmap, no example's factor can depend on another's norm, or on chance
            weights = torch.vmap(lambda norm: self.rule(norm, self.norm))(bounds).view(-1)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"the clipping rule {self.style} cannot run on one norm at a time "
                f"({str(error).splitlines()[0]}). Return a tensor, use torch.where for an if, and "
                "keep any tensors of its own on the CPU."
            ) from error
        most = self.norm / bounds
        if weights.shape != most.shape or not (weights.abs() <= most * (1 + 1e-6)).all():
            raise UsageError(
                f"the clipping rule {self.style} lets a gradient through that is longer than "
                f"clip={self.norm:g}, so the step was not taken. Its factor times the norm must "
                "be finite and at most clip."
            )
        return weights.double().clamp(-most, most).where(is_finite, 0).to(norms)


def clipping_of(norm: float, rule: ClippingStyle | ClippingRule, name: str = "") -> Clipping:
    """Make the clipping for the name of a built-in rule, or for a user's function."""
    if callable(rule):
        return CheckedClipping(norm, name or getattr(rule, "__name__", "own"), rule=rule)
    require_choice("clipping", rule, get_args(ClippingStyle))
    return Clipping(norm, rule)


@dataclass
class ClippedSum:
    """Holds the sum of clipped gradients and each example's norm, as `clipped_sum` returns them.

    Neither is private yet. With a preconditioner P, both are of the preconditioned gradients.

    Attributes:
        gradients: sum_i clip(P g_i), by parameter name.
        norms: |P g_i| over all trainable parameters before clipping, one an example or a user.
    """

    gradients: dict[str, Tensor]
    norms: Tensor


def clip_and_sum(
    terms: dict[str, Term],
    clipping: Clipping,
    zeros: Tensor,
    totals: dict[str, Tensor],
    size: int | Tensor = 1,
) -> Tensor:
    """Add the clipped gradients to `totals`, and return each one's norm before clipping.

    A gradient is its term over `size`. It empties `terms`, so that memory is freed as sums appear.
    """
    bundles = bundled(terms, zeros.device, apart=isinstance(clipping, LayerClipping))
    squares = [bundle.squared_norms() for bundle in bundles]
    if is_divided := isinstance(size, Tensor) or size > 1:
        squares = [x / size**2 for x in squares]
    first, *others = squares or [zeros]
    norms = (torch.stack(squares).sum(0) if others[1:] else sum(others, first)).sqrt()
    if isinstance(clipping, LayerClipping):
        by_name = {bundle.names[0]: x for bundle, x in zip(bundles, squares, strict=True)}
        weights = [*clipping.weights_by_name(by_name, norms).values()]
    else:
        weights = [clipping.weights(norms)] * len(bundles)
    scrub = _scrub_for(norms)
    while bundles:
        factors = weights.pop() / size if is_divided else weights.pop()
        parts = bundles.pop().weighted_sums(factors, scrub)
        if known := [name for name in parts if name in totals]:
            torch._foreach_add_([totals[name] for name in known], [*map(parts.pop, known)])
        totals |= parts
    return norms


def _scrub_for(norms: Tensor) -> Scrub:
    # Looking is free on a CPU. On an accelerator it would stall the host, so always scrub there.
    if norms.device.type == "cpu" and bool(norms.isfinite().all()):
        return lambda values: values
    return torch.nan_to_num


def with_zeros(
    totals: Mapping[str, Tensor], parameters: Iterable[tuple[str, Tensor]]
) -> dict[str, Tensor]:
    """Return a contiguous sum for every parameter, in order, with zeros where there is none.

    Parameters without a gradient must get noise too.
    """
    return {
        name: totals[name].contiguous()
        if name in totals
        else p.new_zeros(p.shape, dtype=precise_dtype(p))
        for name, p in parameters
    }
