"""Metrics on held-out rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat, TypeAlias

import torch
from torch import Tensor, nn

from dpkfc.engine import numerics
from dpkfc.engine.batches import Fetch, device_of, fetched
from dpkfc.engine.independence import evaluating
from dpkfc.engine.ranks import Ranks
from dpkfc.training.objectives import Objective

# A whole split's outputs and targets -> a score.
Metric: TypeAlias = Callable[[Tensor, Tensor], SupportsFloat]


@dataclass(frozen=True)
class Evaluator:
    """Runs a model on rows, at most `batch_limit` at a time, and scores it by an objective."""

    objective: Objective
    batch_limit: int
    autocast: torch.dtype | None = None
    further: Mapping[str, Metric] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The metrics that it computes."""
        return [*self.objective.names, *self.further]

    def __call__(self, model: nn.Module, fetch: Fetch, rows: Tensor) -> dict[str, float]:
        return self.scores(self.outputs(model, fetch, rows))

    def scores(self, kept: Sequence[Tensor]) -> dict[str, float]:
        """Compute all metrics from what `outputs` has collected."""
        if not len(kept[0]):  # every label was too rare
            return {}
        own = {name: float(metric(*kept)) for name, metric in self.further.items()}
        return self.objective.metrics(*kept) | own

    @torch.no_grad()
    def outputs(self, model: nn.Module, fetch: Fetch, rows: Tensor) -> list[Tensor]:
        """Collect what the objective keeps of each row. The ranks share the rows between them."""
        own, kept = (ranks := Ranks.current()).shard(rows), []
        with evaluating(model), numerics.autocast(device_of(model), self.autocast):
            for inputs, targets in fetched(fetch, own, self.batch_limit):
                assert isinstance(targets, Tensor)
                kept.append([x.cpu() for x in self.objective.kept(model, inputs, targets)])
        everyone = [batch for batches in ranks.gather(kept) for batch in batches]
        return [torch.cat(parts) for parts in zip(*everyone, strict=True)]
