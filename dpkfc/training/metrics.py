"""Scores of predictions, each beside that of the best constant prediction on the same rows."""

import math
from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

OF_CLASSES = ("balanced_accuracy", "auc", "pr_auc", "log_loss", "brier", "calibration_error")
_BINS = 10
_SHARES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 1.0)  # from all that is ever marked, to nothing
_VALUES_AT_ONCE = 2**24


def of_classes(logits: Tensor, labels: Tensor, event: int | None = None) -> dict[str, float]:
    """Score class probabilities.

    Recall, AUC and PR-AUC are means over the classes that occur, each against the rest. With two
    classes, PR-AUC, the Brier score and the events are those of `event`, or of the rarer class.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    logs, present = logits.double().log_softmax(1), labels.unique().tolist()
    truth = functional.one_hot(labels, logs.shape[1]).double()
    shares, is_binary = truth.mean(0), logs.shape[1] == 2
    event = _rarer(labels) if event is None else event
    is_ranked = len(present) > 1 and bool(logs.isfinite().all())
    ranked = [event] if is_binary else present
    halved = 2 if is_binary else 1  # or both classes would count the same error

    def mean_of(score: Callable[..., float]) -> float:
        return fmean(score(truth[:, c], logs[:, c]) for c in ranked) if is_ranked else math.nan

    bins = reliability(*forecasts(logs.exp(), labels, event))
    found = {
        "balanced_accuracy": float(
            ((logs.argmax(1) == labels).double() @ truth / truth.sum(0)).nanmean()
        ),
        "auc": mean_of(roc_auc_score),
        "pr_auc": mean_of(average_precision_score),
        "log_loss": float(functional.nll_loss(logs, labels)),
        "brier": float((logs.exp() - truth).square().sum(1).mean()) / halved,
        "calibration_error": sum(x["share"] * abs(x["predicted"] - x["observed"]) for x in bins),
        "constant_accuracy": float(shares.max()),
        "constant_balanced_accuracy": 1 / len(present),
        "constant_auc": 0.5,
        "constant_pr_auc": float(shares[ranked].mean()),
        "constant_log_loss": float(torch.special.entr(shares).sum()),
        "constant_brier": float(1 - shares.square().sum()) / halved,
    }
    events = {
        "expected_events": logs[:, event].exp().sum(),
        "observed_events": truth[:, event].sum(),
    }
    return found | {name: float(count) for name, count in events.items() if is_binary}


def average_precisions(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Score several labels a row: by the mean over the labels that occur, and by all as one."""
    from sklearn.metrics import average_precision_score

    truth = labels > 0.5
    if not (truth.any() and logits.isfinite().all()):
        return dict.fromkeys(("macro_ap", "micro_ap"), math.nan)
    each = (
        average_precision_score(t, x) for t, x in zip(truth.T, logits.T, strict=True) if t.any()
    )
    pooled = average_precision_score(truth.flatten(), logits.flatten())
    return {"macro_ap": fmean(each), "micro_ap": float(pooled)}


def of_numbers(predicted: Tensor, observed: Tensor) -> dict[str, float]:
    """Score a regression, in the label's own unit."""
    errors, spread = predicted - observed, (observed - observed.mean()).square().mean()
    scores = {
        "rmse": errors.square().mean().sqrt(),
        "mae": errors.abs().mean(),
        "r2": 1 - errors.square().mean() / spread,
        "constant_rmse": spread.sqrt(),
        "constant_mae": (observed - observed.median()).abs().mean(),
    }
    return {name: float(score) for name, score in scores.items()} | {"constant_r2": 0.0}


def dice(predicted: Tensor, masks: Tensor, classes: int) -> Tensor:
    """Score each mask P against the true T by 2 |P and T| / (|P| + |T|).

    That is averaged over the foreground classes that either has. Two empty masks score 1.
    """
    total, present = torch.zeros(2, len(masks), device=masks.device)
    for place in range(1, classes):
        ours, theirs = ((x == place).flatten(1) for x in (predicted, masks))
        sizes = ours.sum(1) + theirs.sum(1)
        total += 2 * (ours & theirs).sum(1) / sizes.clamp(min=1)
        present += sizes > 0
    return (total / present).where(present > 0, 1)


def constant_dice(masks: Tensor, classes: int) -> float:
    """Score the best of several masks that are the same for all rows.

    Each gives a position its commonest foreground class, if over some share of the rows have that.
    """
    parts = masks.split(max(1, _VALUES_AT_ONCE // masks[0].numel()))
    counts = [torch.stack([(x == c).sum(0) for x in parts]).sum(0) for c in range(1, classes)]
    count, commonest = torch.stack(counts).max(0, keepdim=True)
    constants = ((commonest + 1) * (count > share * len(masks)) for share in _SHARES)
    return max(float(torch.cat([dice(c, x, classes) for x in parts]).mean()) for c in constants)


def forecasts(chances: Tensor, labels: Tensor, event: int | None = None) -> tuple[Tensor, Tensor]:
    """Pick one forecast from each row, and whether it came true.

    With two classes it is the chance of `event`. With more, it is that of the likeliest class.
    """
    if chances.shape[1] == 2:
        event = _rarer(labels) if event is None else event
        return chances[:, event], labels == event
    return chances.amax(1), chances.argmax(1) == labels


def reliability(chances: Tensor, came_true: Tensor) -> list[dict[str, float]]:
    """Cut forecasts at their deciles, and set each group's mean beside what was observed."""
    ordered = chances.sort().values
    groups = torch.bucketize(
        chances.contiguous(), ordered[torch.arange(1, _BINS) * len(chances) // _BINS]
    )
    return [
        {
            "share": float(rows.double().mean()),
            "predicted": float(chances[rows].mean()),
            "observed": float(came_true[rows].double().mean()),
        }
        for rows in (groups == group for group in groups.unique())
    ]


def _rarer(labels: Tensor) -> int:
    return int(2 * labels.sum() <= len(labels))
