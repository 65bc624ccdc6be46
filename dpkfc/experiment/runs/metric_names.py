"""What the metrics are called, and which way is better. It loads without torch."""

METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "brier": "Brier score",
    "calibration_error": "calibration error",
    "macro_ap": "macro AP",
    "micro_ap": "micro AP",
    "anls": "ANLS",
    "exact_match": "exact match",
    "dice": "Dice",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R squared",
}
TEXT_METRIC_NAMES = {"perplexity": "perplexity", "bleu": "BLEU", "rouge_l": "ROUGE-L"}
LOWER_IS_BETTER = ("loss", "log_loss", "brier", "calibration_error", "rmse", "mae", "perplexity")


def name_of(metric: str) -> str:
    """Spell out a metric's name, which may be a plugin's."""
    return (METRIC_NAMES | TEXT_METRIC_NAMES).get(metric, metric.replace("_", " "))
