"""Metrics on held-out rows."""

import math

import torch
from torch import Tensor, nn

from dpkfc.engine import numerics
from dpkfc.engine.batches import device_of, even_slices, forward
from dpkfc.engine.independence import evaluating
from dpkfc.training.losses import IGNORED, accuracy, cross_entropy
from dpkfc.training.ranks import Ranks
from dpkfc.training.steps import Fetch


@torch.no_grad()
def evaluate(
    model: nn.Module,
    fetch: Fetch,
    rows: Tensor,
    batch_limit: int,
    autocast: torch.dtype | None,
    by_class: bool = False,
) -> dict[str, float]:
    """The ranks share `rows` between them. `by_class` adds metrics that weigh all classes alike."""
    device, ranks = device_of(model), Ranks.current()
    own, predictions = ranks.shard(rows), []
    totals = torch.zeros(4, dtype=torch.float64, device=device)
    with evaluating(model), numerics.autocast(device, autocast):
        for part in even_slices(len(own), batch_limit):
            inputs, targets = fetch(own[part])
            assert isinstance(targets, Tensor)
            outputs = forward(model, inputs)
            losses, is_text = cross_entropy(outputs, targets), _is_text(targets)
            tokens = (targets[:, 1:] != IGNORED).sum(1) if is_text else torch.zeros_like(losses)
            sums = accuracy(outputs, targets), losses, losses * tokens, tokens.to(losses)
            totals += torch.stack([part.sum() for part in sums])
            if by_class:
                logits = getattr(outputs, "logits", outputs)
                predictions.append((logits.double().cpu(), targets.cpu()))
    ranks.add_up([totals])
    metrics = dict(zip(("accuracy", "loss"), (totals[:2] / len(rows)).tolist(), strict=True))
    if totals[3]:  # over all target tokens, where the loss is a mean over texts
        metrics["perplexity"] = float((totals[2] / totals[3]).exp())
    if by_class:
        everyone = [pair for pairs in ranks.gather(predictions) for pair in pairs]
        metrics |= class_metrics(*(torch.cat(parts) for parts in zip(*everyone, strict=True)))
    return metrics


def _is_text(targets: Tensor) -> bool:
    return targets.ndim == 2 and not targets.is_floating_point()


def class_metrics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Means over the classes that occur in `labels`: of recall, and of one-against-the-rest AUC.

    Where several labels can hold at once, each is a task with two classes.
    """
    from sklearn.metrics import roc_auc_score

    if labels.is_floating_point():
        pairs = torch.stack([torch.zeros_like(logits), logits], dim=2)
        tasks = [class_metrics(pairs[:, n], labels[:, n].long()) for n in range(labels.shape[1])]
        return {key: float(torch.tensor([t[key] for t in tasks]).nanmean()) for key in tasks[0]}
    present, scores, predicted = labels.unique().tolist(), logits.log_softmax(1), logits.argmax(1)
    recall = [float((predicted[labels == c] == c).double().mean()) for c in present]
    defined = len(present) > 1 and bool(scores.isfinite().all())
    auc = [
        float(roc_auc_score(labels == c, scores[:, c])) if defined else math.nan for c in present
    ]
    return {"balanced_accuracy": sum(recall) / len(present), "auc": sum(auc) / len(present)}
