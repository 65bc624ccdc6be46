"""One row of `metrics.jsonl`: a model's scores on each split that the run may read."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dpkfc.data import Data
from dpkfc.data.schema import Schema
from dpkfc.engine.batches import device_of
from dpkfc.engine.ranks import Ranks
from dpkfc.evaluation.answers import answer_scores, answers_of
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.evaluation.generation import overlap_scores, write_texts
from dpkfc.experiment.runs.options import SessionOptions
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.models.coefficients import coefficients
from dpkfc.privacy.users import WholeUsers
from dpkfc.training.objectives import Objective
from dpkfc.training.steps import PrivateTraining, Training

_FAST_ROWS, _FAST_PROMPTS = 512, 4
_DIAGNOSTIC_ROWS = 256


@dataclass(frozen=True)
class Scorer:
    """Scores a training run as it stands. `beams` is the width of the search that writes texts."""

    options: SessionOptions
    data: Data
    evaluator: Evaluator
    beams: int

    def row(self, training: Training, recorder: Recorder | None) -> dict[str, Any]:
        """Evaluate now. `recorder` saves any texts that the model writes."""
        options, device = self.options, device_of(training.model)
        row = {
            "step": training.steps_taken,
            "epoch": training.schedule.epochs_at(training.steps_taken),
            "epsilon_spent": spent if (spent := training.epsilon()) < math.inf else None,
            "lr": training.optimizer.param_groups[0]["lr"],
        }
        wanted = {"train": options.diagnostics, "validation": True, "test": not options.trial}
        for name, split in self.data.splits.items():
            if wanted[name]:
                rows = _spread(len(split), _FAST_ROWS if options.fast else len(split))
                kept = self.evaluator.outputs(
                    training.model, self.data.fetcher(split, device), rows
                )
                scores = self.evaluator.scores(kept)
                if (
                    recorder
                    and name == "test"
                    and scores
                    and training.steps_taken == training.steps
                ):
                    self._save_details(training, kept, recorder)
                prefix = "nonprivate/" * (name == "train") + name
                row |= {f"{prefix}_{score}": value for score, value in scores.items()}
        row |= self._writing_scores(training, recorder) | self._answer_scores(training)
        return row | self._noisy_score(training) | self._norms(training) | training.gradient.notes()

    def _noisy_score(self, training: Training) -> dict[str, float]:
        """Make the release by which a selection compares its trials. Higher is better."""
        plan, split = training.plan, self.data.validation
        if (
            not (plan and plan.selection and split is not None)
            or training.steps_taken < training.steps
        ):
            return {}
        total, split = torch.zeros(1, dtype=torch.float64), split.one_row_each()
        if len(split):
            fetch = self.data.fetcher(split, device_of(training.model))
            kept = self.evaluator.outputs(training.model, fetch, torch.arange(len(split)))
            total += _merits(self.evaluator.objective, self.options.selection.metric, *kept).sum()
        streams = training.gradient.streams.branch("score")
        noisy = plan.guarantee(training.steps).noisy_sum(plan.selection.score, 1, streams)
        noisy.add_noise([total], 0)
        return {"validation_noisy_score": float(total)}

    def _save_details(self, training: Training, kept: list[Tensor], recorder: Recorder) -> None:
        objective = self.evaluator.objective
        if (objective.is_detailed or objective.target_range) and kept[0].isfinite().all():
            named = coefficients(training.model, Schema.of(self.data))
            recorder.save_details(
                {"reliability": objective.reliability(*kept), "coefficients": named}
            )

    def _writing_scores(self, training: Training, recorder: Recorder | None) -> dict[str, float]:
        """Decoding is slow, so it is left to the first and the last evaluation."""
        prompts, score = self.data.prompts, self.evaluator
        if prompts is None or self.options.trial or 0 < training.steps_taken < training.steps:
            return {}
        if self.options.fast:
            prompts = prompts.first(_FAST_PROMPTS)
        texts = write_texts(training.model, prompts, self.beams, score.batch_limit, score.autocast)
        if recorder:
            pairs = zip(prompts.sources, texts, strict=True)
            recorder.save_texts([{"source": source, "text": text} for source, text in pairs])
        return {f"test_{name}": x for name, x in overlap_scores(texts, prompts.references).items()}

    def _answer_scores(self, training: Training) -> dict[str, float]:
        questions, data, scores = self.data.questions, self.data, dict[str, float]()
        if questions is None or 0 < training.steps_taken < training.steps:
            return {}
        for name, split in data.splits.items():
            if name == "validation" or (name == "test" and not self.options.trial):
                rows = _spread(len(split), _FAST_PROMPTS if self.options.fast else len(split))
                fetch, score = data.fetcher(split, device_of(training.model)), self.evaluator
                given = answers_of(training.model, fetch, rows, questions.tokenizer, score)
                found = answer_scores(given, questions.answers(split.rows(rows)))
                scores |= {f"{name}_{key}": float(x.mean()) for key, x in found.items()}
        return scores

    def _norms(self, training: Training) -> dict[str, float]:
        if not (self.options.diagnostics and isinstance(training, PrivateTraining)):
            return {}
        fetch = self.data.fetcher(self.data.train, device_of(training.model))
        rows, roster = (
            _spread(training.plan.schedule.dataset_size, _DIAGNOSTIC_ROWS),
            training.gradient.roster,
        )
        is_by_user = isinstance(roster, WholeUsers)
        rows = roster.rows(rows, 0, Ranks()) if is_by_user else roster.one_each(rows)
        batches = map(fetch, rows.split(self.evaluator.batch_limit))
        norms = training.unprotected_sum(batches, roster.sizes(rows)).norms
        return {
            "nonprivate/median_norm": float(norms.median()),
            "nonprivate/clipped_share": float((norms > training.plan.clipping.norm).float().mean()),
        }


def _merits(objective: Objective, metric: str, outputs: Tensor, targets: Tensor) -> Tensor:
    """Score each row within [0, 1], whatever the model gives."""
    if metric == "accuracy":
        return (outputs.argmax(1) == targets).double()
    if metric == "rmse":  # in units of half the range
        errors = (outputs - targets).square().mean(1)
    elif targets.ndim > 1:
        errors = (objective.predictions(outputs) - targets).square().mean(1)
    else:
        truth = functional.one_hot(targets, objective.classes)
        errors = (objective.predictions(outputs) - truth).square().sum(1) / 2
    return (1 - errors.double()).nan_to_num(0).clamp(0, 1)


def _spread(size: int, most: int) -> torch.Tensor:
    """Rows from all over a split, which may be sorted by label."""
    return torch.arange(count := min(size, most)) * size // count
