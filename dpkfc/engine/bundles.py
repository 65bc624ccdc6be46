"""Measure and sum the terms of many parameters at once, since each operation has a fixed cost."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from more_itertools import constrained_batches, map_reduce
from torch import Tensor

from dpkfc.engine.rows import workspace
from dpkfc.engine.terms import Dense, Scrub, Term


@dataclass
class Kin:
    """Holds terms whose norms are taken together, and whose sums are taken one by one."""

    names: list[str]
    terms: list[Term]

    def squared_norms(self) -> Tensor:
        """Compute each example's squared norm over all of them."""
        return self.terms[0].joint_squares(self.terms)

    def weighted_sums(self, weights: Tensor, scrub: Scrub) -> dict[str, Tensor]:
        """Compute sum_i weights_i g_i for each, and let go of each term as its sum appears."""
        return {name: self.terms.pop(0).weighted_sum(weights, scrub) for name in self.names}


class Row:
    """Holds small stored gradients side by side, as one row an example."""

    def __init__(self, names: list[str], terms: list[Dense]) -> None:
        self.names, rows = names, [term.flat() for term in terms]
        self._widths = [row.shape[1] for row in rows]
        self._whole = Dense(torch.cat(rows, 1))
        # Only their shapes are still needed.
        self._shapes = [Dense(x.values.new_empty(0, *x.values.shape[1:]), x.form) for x in terms]

    def squared_norms(self) -> Tensor:
        """Compute each example's squared norm over all of them."""
        return self._whole.squared_norms()

    def weighted_sums(self, weights: Tensor, scrub: Scrub) -> dict[str, Tensor]:
        """Compute sum_i weights_i g_i for each."""
        sums = self._whole.weighted_sum(weights, scrub).split_with_sizes(self._widths)
        return dict(zip(self.names, map(Dense.unflattened, self._shapes, sums), strict=True))


def bundled(terms: dict[str, Term], device: torch.device, apart: bool = False) -> list[Kin | Row]:
    """Move the terms into bundles that fit the workspace, or with `apart` into one each."""
    if apart:
        return [Kin([name], [terms.pop(name)]) for name in [*terms]]
    limit = workspace(device)
    # On a CPU, a copy of more values costs more than the operations that it saves.
    small = 2**15 if device.type == "cpu" else limit // 4

    def kin(term: Term) -> tuple[Hashable, int]:
        if isinstance(term, Dense) and not term.extent and term.values.numel() <= small:
            return term.values.dtype, term.values.numel()
        return term.kin()

    kins, bundles = {name: kin(term) for name, term in terms.items()}, list[Kin | Row]()
    for key, names in map_reduce(kins, lambda name: kins[name][0]).items():
        for batch in constrained_batches(names, limit, get_len=lambda x: kins[x][1], strict=False):
            own = [*map(terms.pop, batch)]
            is_row = isinstance(key, torch.dtype) and len(own) > 1
            bundles.append(
                Row([*batch], [x.stored() for x in own]) if is_row else Kin([*batch], own)
            )
    return bundles
