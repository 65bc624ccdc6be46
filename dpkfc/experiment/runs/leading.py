"""Which metric leads a comparison, and whether a run beats a constant. It loads without torch."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.metric_names import LOWER_IS_BETTER, name_of

# One split's metrics by name, such as auc and constant_auc. None is one that was not finite.
Scores: TypeAlias = Mapping[str, float | None]

NO_BETTER = "no better than a constant"
BEATEN = "test_constant_beaten"  # the verdict as 1 or 0, for a tracker that cannot work it out
_MOST_TELLING_FIRST = ("dice", "bleu", "perplexity", "anls", "rmse", "auc", "accuracy", "loss")
_OF_OBJECTIVE = {
    "segmentation": "dice",
    "next_token": "perplexity",
    "answer": "anls",
    "regression": "rmse",
    "density": "loss",
}
_LEAST_MAJORITY = 0.2  # below it, the commonest class earns too little accuracy to mislead
_RANKINGS = ("auc", "pr_auc")
_CLEAR_GAIN = 0.02  # in accuracy; a few rows can be luck


def scores_of(result: Mapping[str, Any], split: str = "test") -> dict[str, float | None]:
    """Pick a split's exact metrics from a result, or from a row of `metrics.jsonl`."""
    return {
        key.removeprefix(f"{split}_"): value if value is None or math.isfinite(value) else None
        for key, value in result.items()
        if key.startswith(f"{split}_") and isinstance(value, int | float | None)
    }


def shareable_scores_of(result: Mapping[str, Any]) -> Scores:
    """Like `scores_of`, but of a release run only the noisy scores, so that a choice may be shown.

    The exact class shares would otherwise show in which metric leads.
    """
    if not result.get("secure_noise"):
        return scores_of(result)
    scores = {name: x["value"] for name, x in result.get("noisy_scores", {}).items()}
    if (rate := scores.get("observed_rate")) is not None:
        scores |= {"constant_accuracy": max(rate, 1 - rate), "constant_pr_auc": rate}
    return scores


def usual_metric(result: Mapping[str, Any]) -> str:
    """Name the metric of a run's objective, which is public, for when no score can be read."""
    return _OF_OBJECTIVE.get(result.get("objective", ""), "accuracy")


def data_of(result: Mapping[str, Any]) -> str:
    """Make a key that is equal for the runs that share a leading metric."""
    return f"{result.get('dataset')} {result.get('data_fingerprint')}"


def leading_metric(runs: Collection[Scores], wanted: str | None = None) -> str | None:
    """Choose the metric by which to compare runs on the same data, or None if they have none.

    It is `wanted` if any has that. Otherwise it is the most telling one that all have recorded,
    so that no run of an earlier version drops out. AUC counts only on unbalanced classes.
    """
    known = {name for scores in runs for name, x in scores.items() if x is not None}
    if wanted in known:
        return wanted
    if not any(map(_are_unbalanced, runs)):
        known.discard("auc")
    names = [name for name in _MOST_TELLING_FIRST if name in known]
    scored = [scores for scores in runs if any(x is not None for x in scores.values())]
    shared = [name for name in names if all(name in scores for scores in scored)]
    return next(iter(shared or names), None)


def is_unbalanced(commonest: float, mean: float) -> bool:
    """Whether the commonest class has over twice the share of the other, or of an average one."""
    return commonest > max(2 * min(mean, 1 - commonest), _LEAST_MAJORITY)


def _are_unbalanced(scores: Scores) -> bool:
    # A constant's PR-AUC is the rarer share of two classes, and the mean share of more.
    commonest, other = scores.get("constant_accuracy"), scores.get("constant_pr_auc")
    return commonest is not None and other is not None and is_unbalanced(commonest, other)


def require_recorded(metric: str, runs: Iterable[Scores]) -> None:
    """Refuse a `task.metric` that none of the runs has."""
    known = {name for scores in runs for name, x in scores.items() if x is not None}
    if known and metric not in known:
        listed = ", ".join(sorted(name for name in known if "constant_" not in name))
        raise UsageError(f"no run has task.metric={metric}. They have {listed}.")


def beats_constant(scores: Scores, metric: str | None = None) -> bool | None:
    """Tell whether scores are better than the best constant prediction's, or None if unknown.

    They are judged by `metric` if both sides have recorded it, and else by the leading metric.
    A ranking counts only with better probabilities or classes, which are what the model predicts.
    """
    if metric not in scores or scores.get(f"constant_{metric}") is None:
        # A run that diverged has no score by its leading metric, but the constant still has.
        metric = leading_metric([{k: scores.get(f"constant_{k}", x) for k, x in scores.items()}])
    own, constant = scores.get(f"{metric}"), scores.get(f"constant_{metric}")
    if constant is None:
        return None
    if own is None or math.isclose(own, constant, rel_tol=1e-6):  # some means are float32
        return False
    if metric in _RANKINGS and scores.get("constant_log_loss") is not None:
        return own > constant and (beats_constant(scores, "log_loss") or chooses_well(scores))
    return own < constant if metric in LOWER_IS_BETTER else own > constant


def chooses_well(scores: Scores) -> bool:
    """Tell whether the predicted classes are clearly better than always the commonest."""
    own, constant = scores.get("accuracy"), scores.get("constant_accuracy")
    return own is not None and constant is not None and own > constant + _CLEAR_GAIN


def headline(scores: Scores, metric: str | None = None) -> str:
    """Word a run's score by a metric, or by its leading one, and say if a constant does as well."""
    metric, words = metric or leading_metric([scores]), []
    if metric and (score := scores.get(metric)) is not None:
        number = f"{score:.2%}" if metric.endswith("accuracy") else f"{score:#.4g}"
        words.append(f"{name_of(metric)} {number}")
    return ", ".join(words + [NO_BETTER] * (beats_constant(scores, metric) is False))
