"""Learn where the examples lie at each site, by running the model at two batch sizes.

A shape alone cannot tell: with as many positions as examples, time-first and batch-first look the
same, and so do a table of positions and a batch of rows.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpkfc.engine.batches import (
    Batch,
    LossFn,
    device_of,
    example_losses,
    forward,
    take,
    trainable_parameters,
)
from dpkfc.engine.intercept import Call, Interceptor, Site
from dpkfc.engine.layout import Block
from dpkfc.engine.numerics import alike
from dpkfc.engine.paths import Path


class Placement(NamedTuple):
    """Says that axis `axis` of an output with `ndim` axes holds `rows` rows for each example."""

    ndim: int
    axis: int
    rows: int


@dataclass(frozen=True)
class Route:
    """Records how a model's per-example gradients are computed, for inputs of one shape."""

    placements: dict[Site, Placement | None]  # None: the output does not grow with the batch
    slow: tuple[str, ...] = ()  # parameters with a use that no rule covers, or after a selection
    vectorised: bool = False  # whether torch.func can run the model for those
    # The paths on which no parameter on the fast path follows a selection. Training adds to them.
    cleared: list[Path] = field(default_factory=list)
    derived: frozenset[str] = frozenset()  # parameters that are followed through any operation
    shared: frozenset[Site] = frozenset()  # the results of those that do not grow with the batch

    def stretched(self, checked: int, length: int) -> "Route":
        """Return the route for texts of another length. A wrong guess shows as a stray use."""
        placements = {
            site: x._replace(rows=x.rows // checked * length) if x and not x.rows % checked else x
            for site, x in self.placements.items()
        }
        return replace(self, placements=placements)


class Tracer(Interceptor):
    """Records the output's shape at each use of a parameter, and the blocks that it is used in."""

    follows_every_view = True  # which lookups are shared by the batch is not known yet

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], derived: Collection[str] = ()
    ) -> None:
        super().__init__(model, parameters, derived)
        self.shapes: dict[Site, torch.Size] = {}
        self.blocks: dict[str, set[Block | None]] = {}

    def accepts(self, call: Call) -> bool:
        return True

    def is_shared(self, site: Site, output: Tensor) -> bool:
        self.shapes[site] = output.shape
        return True

    def handle(self, call: Call, output: Tensor) -> Tensor:
        self.shapes[call.site] = output.shape
        for name in call.names:
            self.blocks.setdefault(name, set()).add(call.block)
        return output


def find_route(
    model: nn.Module,
    parameters: Mapping[str, Tensor],
    loss_fn: LossFn,
    inputs: Batch,
    targets: Batch,
    derived: frozenset[str],
) -> Route:
    """Find the batch axis of the output at each use of a parameter. It needs three examples."""
    shapes = []
    for count in (2, 3):
        tracer, rows = Tracer(model, parameters, derived), slice(count)
        with alike(device_of(model)), tracer.watching():
            example_losses(model, loss_fn, take(inputs, rows), take(targets, rows))
        shapes.append(tracer.shapes)
    two, three = shapes
    placements = {site: _placement(x, three[site]) for site, x in two.items() if site in three}
    shared = frozenset(site for site in placements if two[site] == three[site])
    return Route(placements, derived=derived, shared=shared)


def _placement(two: torch.Size, three: torch.Size) -> Placement | None:
    if len(two) != len(three):
        return None
    grown = [axis for axis in range(len(two)) if two[axis] != three[axis]]
    if len(grown) != 1 or 3 * two[grown[0]] != 2 * three[grown[0]]:
        return None
    return Placement(len(two), grown[0], two[grown[0]] // 2)


def find_blocks(model: nn.Module, inputs: Batch) -> list[Block]:
    """Find the weights, with their biases, whose every use is the same kind of matrix product."""
    tracer = Tracer(model, trainable_parameters(model))
    with torch.enable_grad(), tracer.watching():
        forward(model, inputs)
    candidates = dict.fromkeys(block for kinds in tracer.blocks.values() for block in kinds)
    return [
        block
        for block in candidates
        if block and all(tracer.blocks[name] == {block} for name in block.names)
    ]
