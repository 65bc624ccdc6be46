"""One method's search. It is seeded, so the same command replays it from the run folders."""

from dataclasses import dataclass
from typing import Any

from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.metric_names import LOWER_IS_BETTER
from dpkfc.experiment.tuning.space import Point, Space
from dpkfc.extras import require


@dataclass
class Trial:
    """One point of a search, and what came of it."""

    asked: Any  # Optuna's own trial
    point: Point
    run_id: str = ""
    score: float | None = None
    error: str = ""


class Study:
    """Suggests points of a space, and learns from their scores by `metric`."""

    def __init__(self, space: Space, metric: str, seed: int) -> None:
        self.space, self.metric, self.trials = space, f"validation_{metric}", list[Trial]()
        optuna = self._optuna = require("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        opening = space.opening()
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=len(opening))
        self._sign = -1 if metric in LOWER_IS_BETTER else 1
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        for point in opening:
            self._study.enqueue_trial(point)

    def ask(self) -> Trial:
        """Suggest the next trial."""
        asked = self._study.ask(self.space.ranges)
        self.trials.append(Trial(asked, self.space.overrides(asked.params)))
        return self.trials[-1]

    def tell(self, trial: Trial, folder: RunFolder, error: str) -> None:
        """Record a trial's run. One without a score steers the search as the worst so far does."""
        score = trial.score = None if error else (folder.result() or {})[self.metric]
        trial.run_id = folder.path.name
        trial.error = error or ("its score is not finite" if score is None else "")
        known = [self._sign * other.score for other in self.trials if other.score is not None]
        if score is not None:
            self._study.tell(trial.asked, self._sign * score)
        elif known:
            self._study.tell(trial.asked, min(known))
        else:
            self._study.tell(trial.asked, state=self._optuna.trial.TrialState.FAIL)

    @property
    def best(self) -> Trial | None:
        """The trial with the best score so far."""
        scored = [trial for trial in self.trials if trial.score is not None]
        return max(scored, key=lambda trial: self._sign * (trial.score or 0), default=None)

    def rows(self) -> list[dict[str, Any]]:
        """List the trials, for a table."""
        return [
            {"trial": number, **t.point, "score": t.score, "run_id": t.run_id, "error": t.error}
            for number, t in enumerate(self.trials)
        ]

    def importance(self) -> dict[str, float]:
        """Give each key its share of the variance, or none if the scores do not differ."""
        if len({trial.score for trial in self.trials} - {None}) < 2:
            return {}
        importance = self._optuna.importance
        evaluator = importance.FanovaImportanceEvaluator(seed=0)
        return importance.get_param_importances(self._study, evaluator=evaluator)
