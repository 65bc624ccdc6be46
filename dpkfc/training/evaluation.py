"""Loss and accuracy on held-out rows."""

import torch
from torch import Tensor, nn

from dpkfc.engine import numerics
from dpkfc.engine.batches import device_of, even_slices, forward
from dpkfc.engine.independence import evaluating
from dpkfc.training.losses import accuracy, cross_entropy
from dpkfc.training.ranks import Ranks
from dpkfc.training.steps import Fetch


@torch.no_grad()
def evaluate(
    model: nn.Module, fetch: Fetch, count: int, batch_limit: int, autocast: torch.dtype | None
) -> dict[str, float]:
    """Means over the first `count` rows, which the ranks share between them."""
    device, ranks = device_of(model), Ranks.current()
    rows = ranks.shard(torch.arange(count))
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    with evaluating(model), numerics.autocast(device, autocast):
        for part in even_slices(len(rows), batch_limit):
            inputs, targets = fetch(rows[part])
            assert isinstance(targets, Tensor)
            outputs = forward(model, inputs)
            totals += torch.stack(
                [score(outputs, targets).sum() for score in (accuracy, cross_entropy)]
            )
    ranks.add_up([totals])
    return dict(zip(("accuracy", "loss"), (totals / count).tolist(), strict=True))
