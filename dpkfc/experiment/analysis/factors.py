"""The exact Kronecker factors of each layer, and how those of two sources compare."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import LossFn, device_of
from dpkfc.engine.independence import evaluating
from dpkfc.engine.numerics import full_precision
from dpkfc.engine.trace import find_blocks
from dpkfc.precondition.base import probe_batches
from dpkfc.precondition.gather import gather_moments
from dpkfc.precondition.moments import Moment
from dpkfc.precondition.probes import ProbeSource


class Factors(NamedTuple):
    """Holds a layer's two Kronecker factors, undamped and in float64.

    A = mean(a a') over its inputs and G = mean(d d') over its output gradients, from a summed loss.
    """

    inputs: Tensor
    outputs: Tensor


def measure_factors(
    model: nn.Module,
    loss_fn: LossFn,
    source: ProbeSource,
    *,
    probes: int,
    seed: int,
    batch_limit: int,
    widest: int,
) -> dict[str, Factors | None]:
    """Compute each layer's exact factors on the probes; a layer wider than `widest` gets None."""
    batches = list(probe_batches(model, probes, seed, batch_limit, source))
    with evaluating(model), full_precision(device_of(model)):
        blocks = find_blocks(model, batches[0][:2].inputs)
        kept = [block for block in blocks if max(block.inputs, block.form.outputs) <= widest]
        inputs = {block: Moment(block.inputs, widest) for block in kept}
        outputs = {block: Moment(block.form.outputs, widest) for block in kept}
        if kept:
            gather_moments(model, loss_fn, iter(batches), inputs, outputs)
    return {
        layer_of(b.weight): Factors(inputs[b].mean(), outputs[b].mean()) if b in inputs else None
        for b in blocks
    }


def layer_of(parameter: str) -> str:
    """Name the layer that a weight or bias belongs to. Any other parameter keeps its own name."""
    layer, _, field = parameter.rpartition(".")
    return (layer or "linear") if field in ("weight", "bias") else parameter


def eigenvalues(factors: Factors) -> Iterator[tuple[str, Tensor]]:
    """Yield the eigenvalues of A, G and their Kronecker product, the largest first."""
    a, g = (torch.linalg.eigvalsh(factor).flip(0).clamp(min=0) for factor in factors)
    yield from (("A", a), ("G", g))
    yield "product", torch.outer(a, g).flatten().sort(descending=True).values


def agreement(found: Factors, reference: Factors) -> Iterator[tuple[str, float, float]]:
    """Compare A, G and their product with a reference: (name, cosine, relative Frobenius error).

    The Kronecker product is never formed, since <A x G, B x H> = <A, B> <G, H>.
    """
    a, g = (
        torch.stack([(x * y).sum(), x.square().sum(), y.square().sum()])
        for x, y in zip(found, reference, strict=True)
    )
    for name, (inner, own, theirs) in (("A", a), ("G", g), ("product", a * g)):
        distance = (own - 2 * inner + theirs).clamp(min=0)
        yield name, float(inner / (own * theirs).sqrt()), float((distance / theirs).sqrt())
