"""Estimate a step's time on a GPU from its recorded operations. It is good to a factor of two.

An operation takes as long as its arithmetic or its memory traffic at the card's peak, whichever is
longer. The host launches ahead of the card, so the step takes as long as the slower of the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

LAUNCH_SECONDS = 10e-6  # of the host, for one operation from Python
_NOISE_FLOPS = 100  # in float64 for one value: half of a logarithm, a root, a sine and a cosine
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_"}  # never read their first argument
_GATHERING = {"embedding", "index", "index_select", "gather"}  # read only what they return


class Card(NamedTuple):
    """Holds a GPU's peak rates, from its maker's data sheet, without sparsity."""

    bytes_a_second: float
    flops: dict[torch.dtype, float]


CARDS = {
    "H100": Card(3.35e12, {torch.bfloat16: 989e12, torch.float32: 67e12, torch.float64: 34e12}),
    "L4": Card(300e9, {torch.bfloat16: 121e12, torch.float32: 30.3e12, torch.float64: 0.47e12}),
}


class Work(NamedTuple):
    """Describes one operation: its arithmetic, the type of that, and the bytes that it moves."""

    name: str
    flops: float
    dtype: torch.dtype
    traffic: int

    def seconds_on(self, card: Card) -> float:
        """Estimate its time."""
        rate = card.flops.get(self.dtype, card.flops[torch.bfloat16])
        return max(self.flops / rate, self.traffic / card.bytes_a_second)


@dataclass(frozen=True)
class Estimate:
    """Holds the seconds that a card works for a step, and that the host takes to launch it."""

    device: float
    host: float

    @property
    def seconds(self) -> float:
        """The time of the step."""
        return max(self.device, self.host)


def estimates(work: Sequence[Work]) -> dict[str, Estimate]:
    """Estimate the time of some operations on each card."""
    return {
        name: Estimate(sum(x.seconds_on(card) for x in work), LAUNCH_SECONDS * len(work))
        for name, card in CARDS.items()
    }


def work_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    """Count the arithmetic and the traffic of one of torch's operations."""
    name = func.overloadpacket.__name__
    read = _tensors((args, {key: x for key, x in kwargs.items() if key != "out"}))
    written = _tensors(args[0] if result is None else result)
    if name in _OVERWRITING or name.startswith("new_") or name.endswith("_like"):
        read = _tensors(args[1:])
    elif name in _GATHERING:
        read = written
    elif name == "index_add_":
        read, written = [args[3]] * 2, [args[3]]
    traffic = sum(
        min(x.nbytes, x.untyped_storage().nbytes()) for x in read + written if not x.is_sparse
    )
    dtype = torch.float64 if name == "plus_normal" else read[0].dtype if read else torch.float32
    return Work(name, _flops(name, args, written), dtype, traffic)


def _flops(name: str, args: Any, results: list[Tensor]) -> float:
    """Only products and the secret noise are bound by arithmetic."""
    if name in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
        return float(2 * results[0].numel() * args["add" in name].shape[-1])
    if name == "convolution":
        return float(2 * results[0].numel() * args[1].shape[1:].numel())
    if name == "convolution_backward":
        return float(2 * args[0].numel() * args[2].shape[1:].numel() * sum(args[-1][:2]))
    if name.startswith("_scaled_dot_product"):  # two products, and five on the way back
        query, key = args[1:3] if "backward" in name else args[:2]
        return float((10 if "backward" in name else 4) * query.numel() * key.shape[-2])
    return _NOISE_FLOPS * results[0].numel() if name == "plus_normal" else 0


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
