"""The one pass on a model that FSDP2 has sharded.

Each layer gathers its weights from all ranks, so all must make the same passes in the same order.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial

from dpkfc.engine import numerics
from dpkfc.engine.batches import (
    GATHERED,
    Batch,
    LossFn,
    count_examples,
    device_of,
    map_batch,
    to_device,
    trainable_parameters,
)
from dpkfc.engine.capture import Capture
from dpkfc.engine.clipping import ClippedSum, Clipping
from dpkfc.engine.examples import synthetic_like
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.engine.ranks import Ranks
from dpkfc.engine.trace import Route
from dpkfc.engine.uses import Transform
from dpkfc.engine.views import PLAIN, View
from dpkfc.errors import UnsupportedModelError, UsageError


class ShardedEngine(OnePassEngine):
    """Returns sums over all ranks' examples, of which each rank holds its own shard.

    No rank holds more than one parameter's whole sum at a time.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn, **options: Any) -> None:
        if not isinstance(model, FSDPModule) or not all(
            isinstance(p, DTensor) for p in model.parameters()
        ):
            raise UsageError(
                "call fully_shard on the whole model too, after its layers, and ignore no parameter"
            )
        self._ranks, GATHERED[model] = Ranks.current(), _gathered_parameters(model)
        super().__init__(model, loss_fn, **options)

    @numerics.plain_autograd()
    def clipped_sum(
        self,
        batches: Iterable[tuple[Batch, Batch]],
        clipping: Clipping,
        transforms: Sequence[Transform] = (),
        views: Sequence[View] = PLAIN,
        sizes: Tensor | None = None,
    ) -> ClippedSum:
        if tuple(views) != PLAIN:
            raise UsageError("augment and DiSK do not work under FSDP2. Leave them out.")
        if sizes is not None:
            raise UsageError("FSDP2 cannot clip a user's rows together. Use sampling='examples'.")
        device, shards = device_of(self.model), dict(self.model.named_parameters())
        totals = {
            name: torch.zeros_like(shards[name], dtype=numerics.precise_dtype(shards[name]))
            for name in trainable_parameters(self.model)
        }
        norms, remaining = (
            [torch.zeros(0, device=device)],
            (x for x in batches if count_examples(*x)),
        )
        while True:
            own = next(remaining, None)
            forms = [
                *filter(None, self._ranks.gather(own and [map_batch(_no_rows, x) for x in own]))
            ]
            if not forms:
                return ClippedSum(totals, torch.cat(norms))
            for form in forms:
                self._setup_for(*(to_device(x, device) for x in form))
            # A rank whose rows have run out keeps step on synthetic ones, which count for nothing.
            inputs, targets = (
                to_device(x, device)
                for x in own or synthetic_like(forms[0][0], forms[0][1], varied=False)
            )
            ((count, terms),) = self._terms(
                self._setup_for(inputs, targets), inputs, targets, transforms
            )
            with numerics.full_precision(device):
                squares = sum(
                    (x.squared_norms() for x in terms.values()), torch.zeros(count, device=device)
                )
                norms += [squares.sqrt()] * bool(own)
                weights = clipping.weights(squares.sqrt()) if own else torch.zeros_like(squares)
                for name, total in totals.items():
                    term = terms.pop(name, None)
                    part = (
                        term.weighted_sum(weights, torch.nan_to_num)
                        if term
                        else torch.zeros(total.shape, dtype=total.dtype, device=device)
                    )
                    total.add_(_scattered(part, total))

    def _set_up(self, inputs: Batch, targets: Batch) -> Route:
        route = super()._set_up(inputs, targets)
        if self._drifting:
            self._refuse([*self._drifting])
        return route

    def _vectorises(self, slow: Any, inputs: Batch, targets: Batch) -> bool:
        self._refuse([*slow])
        return False

    def _backward(
        self, route: Route, capture: Capture, losses: Tensor, inputs: Batch, targets: Batch
    ) -> list[str]:
        if any(self._ranks.gather(capture.path not in route.cleared)):
            capture.strays += self._search(route, capture.path, inputs, targets)
        if any(self._ranks.gather(capture.strays)):
            return self._agreed(capture.strays)
        with numerics.no_autocast(device_of(self.model)):
            capture.backward(losses)
        return self._agreed(capture.strays)

    def _completed(self, setup: Route, collector: Any, strays: list[str], *rest: Any) -> Any:
        self._refuse(strays)
        return super()._completed(setup, collector, strays, *rest)

    def _agreed(self, strays: list[str]) -> list[str]:
        return [name for names in self._ranks.gather(strays) for name in names]

    @staticmethod
    def _refuse(names: list[str]) -> None:
        if names:
            raise UnsupportedModelError(
                f"'{names[0]}' needs the slow path, whose passes the ranks of FSDP2 cannot keep in "
                "step. Freeze it, register a rule for it, or train without sharding."
            )


def _gathered_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """FSDP2 keeps one object for each whole parameter, and frees only its memory."""
    found: dict[str, nn.Parameter] = {}
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.set_reshard_after_forward(True, recurse=False)
            unit.unshard()
            found |= {n: p for n, p in model.named_parameters() if not isinstance(p, DTensor)}
            unit.reshard()
    return found


def _no_rows(tensor: Tensor) -> Tensor:
    return torch.empty(0, *tensor.shape[1:], dtype=tensor.dtype)


def _scattered(part: Tensor, like: Any) -> Tensor:
    """Add up the ranks' parts, and leave each with its shard."""
    mesh = like.device_mesh
    return DTensor.from_local(part.contiguous(), mesh, [Partial()] * mesh.ndim).redistribute(
        mesh, like.placements
    )
