"""A progress bar on a terminal, and plain lines elsewhere."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dpkfc.evaluation.noisy import in_words
from dpkfc.experiment.runs.leading import chooses_well, scores_of
from dpkfc.experiment.runs.metric_names import METRIC_NAMES, TEXT_METRIC_NAMES
from dpkfc.privacy.ledger.account import Total
from dpkfc.privacy.risk import percent
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.terminal import is_quiet, say
from dpkfc.waiting import TimeLeft

WIDTH = 28  # of the names in a summary
_IN_PROGRESS = ("accuracy", "auc", "log_loss", "rmse", "r2", "dice")
_ELSEWHERE = ("loss", "perplexity", "bleu", "rouge_l", "expected_events", "observed_events")
_FORMS = {"rmse": "{:#.4g}", "mae": "{:#.4g}"}  # these are in the label's unit, of any size
_NEIGHBOURS = {"zero-out": ", for zero-out neighbours", "replace-one": ", for replacing one"}


def describe_device(device: torch.device) -> str:
    """Name a device, with the GPU's model or the CPU's threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({(threads := torch.get_num_threads())} thread{'s' * (threads > 1)})"


def describe_metrics(row: Mapping[str, Any]) -> str:
    """Put an evaluation's main metrics on one line."""
    words = [f"epoch {row['epoch']:.1f}"]
    if row["epsilon_spent"] is not None:
        words.append(f"epsilon {format_epsilon(row['epsilon_spent'])}")
    for split in ("validation", "test"):
        scores = [
            f"{METRIC_NAMES[x]} {_score(row, split, x, x in ('log_loss', 'rmse'))}"
            for x in _IN_PROGRESS
            if row.get(f"{split}_{x}") is not None
        ]
        words += [f"{split} {', '.join(scores)}"] * bool(scores)
    return "  ".join([*words, *_text_scores(row)])


def score_lines(result: Mapping[str, Any], split: str) -> dict[str, str]:
    """Write each metric of a split beside that of a constant prediction."""
    present = (key for key, value in result.items() if value is not None)
    keys = [key.removeprefix(f"{split}_") for key in present if key.startswith(f"{split}_")]
    own = [x for x in keys if x not in (*METRIC_NAMES, *_ELSEWHERE) and "constant_" not in x]
    names = [*(name for name in METRIC_NAMES if name in keys), *own]
    lines = {f"{split} {METRIC_NAMES.get(x, x)}": _score(result, split, x, True) for x in names}
    if "observed_events" in keys and "expected_events" in keys:
        expected, observed = (result[f"{split}_{x}_events"] for x in ("expected", "observed"))
        lines[f"{split} rarer class"] = f"{expected:,.0f} expected, {observed:,.0f} observed"
    return lines


def no_better_than_a_constant(result: Mapping[str, Any]) -> str | None:
    """Word the warning for a model whose outputs are worse than none, or return None."""
    for split, name in itertools.product(("test", "validation"), ("log_loss", "rmse", "dice")):
        constant, sign = result.get(f"{split}_constant_{name}"), -1 if name == "dice" else 1
        if constant is not None and not sign * (result[f"{split}_{name}"] or 0) < sign * constant:
            score = f"{split} {METRIC_NAMES[name]} is {_score(result, split, name, True)}"
            if name == "log_loss" and chooses_well(scores_of(result, split)):
                return (
                    f"the model's probabilities are no better than a constant: its {score}. It "
                    "picks classes better, but is too sure of them. Use only its predicted class, "
                    "or train with calibrate=true."
                )
            return (
                f"the model is no better than a constant: its {score}. More rows or a higher "
                "epsilon may help. If you have set lr or clip, try auto for them."
            )
    return None


def _score(row: Mapping[str, Any], split: str, name: str, with_constant: bool) -> str:
    form = "{:.2%}" if name.endswith("accuracy") else _FORMS.get(name, "{:.3f}")
    constant = row.get(f"{split}_constant_{name}") if with_constant else None
    beside = "" if constant is None else f" (a constant: {form.format(constant)})"
    return form.format(row[f"{split}_{name}"]) + beside


def _text_scores(row: Mapping[str, Any]) -> list[str]:
    scores = {name: row.get(f"test_{key}") for key, name in TEXT_METRIC_NAMES.items()}
    return [f"{name} {score:.2f}" for name, score in scores.items() if score is not None]


class Display:
    """Shows a run's steps and evaluations."""

    def __init__(self, steps: int, done: int) -> None:
        self._steps, self._lines = steps, TimeLeft("step", steps, done)
        self._bar = Progress(
            BarColumn(24),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=Console(file=sys.stdout),
            refresh_per_second=4,
            disable=is_quiet.get() or not sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()

    def advance(self, step: int) -> None:
        """Move the bar."""
        self._bar.update(self._task, completed=step)
        if self._bar.disable:
            self._lines.reached(step - 1)  # that one has only begun

    def show(self, row: Mapping[str, Any]) -> None:
        """Show an evaluation."""
        if self._bar.disable:
            say(f"step {row['step']}/{self._steps}  {describe_metrics(row)}")
        self._bar.update(self._task, description=describe_metrics(row))

    def close(self) -> None:
        """Give the terminal back."""
        if not self._bar.disable:
            self._bar.stop()


def summary(result: Mapping[str, Any]) -> str:
    """Write the lines that end a run."""
    lines = score_lines(result, "validation") | score_lines(result, "test")
    if not lines and result.get("test_loss") is not None and result.get("objective") == "density":
        lines["test loss"] = f"{result['test_loss']:.3f}"
    if scores := _text_scores(result):
        lines["test texts"] = ", ".join(scores)
    if shareable := in_words(result.get("noisy_scores", {})):
        name, score = next(iter(shareable.items()))
        lines[f"noisy {name}, to share"] = score
    elif "noisy_scores" in result:
        lines["scores to share"] = "none: the noise drowns those of so few held-out rows"
    if result["epsilon"] is None:
        lines["privacy"] = "no guarantee"
    else:
        lines["privacy"] = (
            f"epsilon {format_epsilon(result['epsilon'])} at delta {result['delta']:g} "
            f"({result['accountant']}; noise multiplier {result['noise_multiplier']:g})"
        )
        if result.get("unit") == "user":
            lines["privacy"] += ", for one user"
        lines["privacy"] += _NEIGHBOURS.get(result.get("adjacency", ""), "")
        if found := result.get("attack_tpr"):
            lines["members found"] = f"at most {percent(found['0.01'])}, at 1% false positives"
        if total := result.get("ledger"):
            lines["epsilon_total"] = str(Total(**total))
        seeded = "follows from the seed; use release=true for weights that you will share"
        lines["noise"] = "cryptographic" if result["secure_noise"] else seeded
    if "total_bytes_up" in result:
        down, up = (decimal(result[f"total_bytes_{way}"]) for way in ("down", "up"))
        lines["sent"] = f"{down} to the sites, and {up} back"
    lines["time"] = f"{result['seconds']:.1f} s for {result['steps']} steps"
    if result["steps_lost"]:
        lines["time"] += f", of which {result['steps_lost']} were lost to interruptions"
    return "\n".join(f"{name:<{WIDTH}} {text}" for name, text in lines.items())
