"""One row of `metrics.jsonl`: a model's scores on each split that the run may read."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dpkfc.data import Data, Split
from dpkfc.data.schema import Schema
from dpkfc.data.types import Weighing
from dpkfc.engine.batches import Fetch, device_of
from dpkfc.engine.ranks import Ranks
from dpkfc.evaluation.answers import answer_scores, answers_of
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.evaluation.generation import overlap_scores, write_texts
from dpkfc.evaluation.noisy import noisy_scores
from dpkfc.experiment.runs.leading import BEATEN, beats_constant, scores_of
from dpkfc.experiment.runs.options import SessionOptions
from dpkfc.experiment.runs.recorder import Recorder
from dpkfc.models.coefficients import coefficients
from dpkfc.models.effects import effects_of
from dpkfc.privacy.streams import Streams
from dpkfc.privacy.users import WholeUsers
from dpkfc.releases.base import Release
from dpkfc.training.objectives import Objective
from dpkfc.training.steps import PrivateTraining

_FAST_ROWS, _FAST_PROMPTS = 512, 4
_DIAGNOSTIC_ROWS = 256


@dataclass(frozen=True)
class Scorer:
    """Scores a training run as it stands. `beams` is the width of the search that writes texts."""

    options: SessionOptions
    data: Data
    evaluator: Evaluator
    beams: int

    def row(self, release: Release, recorder: Recorder | None) -> dict[str, Any]:
        """Evaluate now. `recorder` saves any texts that the model writes."""
        options, model, spending = self.options, release.model, release.spending
        step, is_last = spending.steps_taken, spending.steps_taken == spending.schedule.steps
        row: dict[str, Any] = {
            "step": step,
            "epoch": spending.schedule.epochs_at(step),
            "epsilon_spent": spent if (spent := spending.epsilon()) < math.inf else None,
        } | release.figures()
        wanted = {"train": options.diagnostics, "validation": True, "test": not options.trial}
        for name, split in self.data.splits.items():
            if wanted[name] and release.predicts:
                rows = _spread(len(split), _FAST_ROWS if options.fast else len(split))
                kept = self.evaluator.outputs(model, self._fetcher(model, split), rows)
                scores = self.evaluator.scores(kept)
                if recorder and name == "test" and scores and is_last:
                    self._save_details(model, kept, recorder)
                prefix = "nonprivate/train" if name == "train" else name
                row |= {f"{prefix}_{score}": value for score, value in scores.items()}
        if is_last or not step:  # decoding is slow
            row |= self._writing_scores(model, recorder) | self._answer_scores(model)
        if (beats := beats_constant(scores_of(row))) is not None:
            row[BEATEN] = int(beats)
        if is_last and release.plan and release.plan.scores_held_out:
            self._share_scores(release, recorder)
        return row | (self._noisy_score(release) if is_last else {}) | self._norms(release)

    def _fetcher(self, model: nn.Module, split: Split) -> Fetch:
        return self.data.fetcher(split, device_of(model))

    def _noisy_score(self, release: Release) -> dict[str, float]:
        """Make the release by which a selection compares its trials. Higher is better."""
        plan, model, split = release.plan, release.model, self.data.validation
        if not (plan and plan.selection and split is not None):
            return {}
        total, split = torch.zeros(1, dtype=torch.float64), split.one_row_each()
        if len(split):
            kept = self.evaluator.outputs(
                model, self._fetcher(model, split), torch.arange(len(split))
            )
            total += _merits(self.evaluator.objective, self.options.selection.metric, *kept).sum()
        streams = release.spending.streams.branch("score")
        noisy = plan.guarantee(plan.schedule.steps).noisy_sum(plan.selection.score, 1, streams)
        noisy.add_noise([total], 0)
        return {"validation_noisy_score": float(total)}

    def _share_scores(self, release: Release, recorder: Recorder | None) -> None:
        """Release the noisy scores of the held-out units, once for all copies of a run."""
        assert release.plan
        guarantee, split = release.plan.whole, self.data.test
        assert guarantee.held_out
        fetch = self._fetcher(release.model, split)
        outputs, targets = self.evaluator.outputs(release.model, fetch, torch.arange(len(split)))
        if recorder and recorder.may_release_scores():
            noisy = guarantee.noisy_sum(guarantee.held_out, split.units, Streams.create(None))
            least, mean = self.data.weighing or Weighing()
            expected, weights = mean * release.plan.schedule.dataset_size / 4, split.shares(least)
            objective = self.evaluator.objective
            recorder.add_scores(noisy_scores(objective, outputs, targets, noisy, expected, weights))

    def _save_details(self, model: nn.Module, kept: list[Tensor], recorder: Recorder) -> None:
        objective = self.evaluator.objective
        if (objective.is_detailed or objective.target_range) and kept[0].isfinite().all():
            schema = Schema.of(self.data)
            effects = effects_of(model, schema)
            recorder.save_details(
                {
                    "reliability": objective.reliability(*kept),
                    "coefficients": coefficients(model, schema),
                    "effects": effects and effects.model_dump(),
                }
            )

    def _writing_scores(self, model: nn.Module, recorder: Recorder | None) -> dict[str, float]:
        prompts, score = self.data.prompts, self.evaluator
        if prompts is None or self.options.trial:
            return {}
        if self.options.fast:
            prompts = prompts.first(_FAST_PROMPTS)
        texts = write_texts(model, prompts, self.beams, score.autocast)
        if recorder:
            pairs = zip(prompts.sources, texts, strict=True)
            recorder.save_texts([{"source": source, "text": text} for source, text in pairs])
        return {f"test_{name}": x for name, x in overlap_scores(texts, prompts.references).items()}

    def _answer_scores(self, model: nn.Module) -> dict[str, float]:
        questions, data, scores = self.data.questions, self.data, dict[str, float]()
        if questions is None:
            return {}
        for name, split in data.splits.items():
            if name == "validation" or (name == "test" and not self.options.trial):
                rows = _spread(len(split), _FAST_PROMPTS if self.options.fast else len(split))
                fetch, score = self._fetcher(model, split), self.evaluator
                given = answers_of(model, fetch, rows, questions.tokenizer, score)
                found = answer_scores(given, questions.answers(split.rows(rows)))
                scores |= {f"{name}_{key}": float(x.mean()) for key, x in found.items()}
        return scores

    def _norms(self, release: Release) -> dict[str, float]:
        training = getattr(release, "training", None)
        if not (self.options.diagnostics and isinstance(training, PrivateTraining)):
            return {}
        fetch, roster = self._fetcher(release.model, self.data.train), release.spending.roster
        rows = _spread(training.plan.schedule.dataset_size, _DIAGNOSTIC_ROWS)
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
