"""Tie a study to the runs of one config."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dpkfc.data import Data
from dpkfc.engine.batches import IGNORED
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.finding import Run, changed_defaults, find, paid_under_other_defaults
from dpkfc.experiment.assembly.objective import evaluator_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.config.builders import PARTS, options_under
from dpkfc.experiment.config.compose import Point, varied
from dpkfc.experiment.config.identity import settings, with_settings_of
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.leading import is_unbalanced
from dpkfc.experiment.runs.status import inspect
from dpkfc.experiment.tuning.space import Space, space_of
from dpkfc.experiment.tuning.study import Study
from dpkfc.options import flatten
from dpkfc.tasks.rounds import PlannedRun

FOLDER = "tuning"
VALIDATION = 0.1


def space_around(config: Config, stated: Mapping[str, Any], usual: Point | None = None) -> Space:
    """Make the search space around a config's own values."""
    return space_of(partial(_resolve, config), flatten(stated), usual)


@dataclass
class Search:
    """One config's study, whose trials are ordinary runs that are scored on validation rows."""

    config: Config
    space: Space
    metric: str

    def __post_init__(self) -> None:
        config, data = self.config, read(self.config).data
        names = evaluator_of(config, data).names
        self.metric = self.metric or _usual_metric(config, data, names)
        self.study = Study(self.space, self.metric, config.seed)
        if self.metric not in names:
            raise UsageError(
                f"dataset={config.dataset.name} has no {self.study.metric}. Set task.metric to one "
                f"of {', '.join(names)}."
            )
        home = str(config.sweep_folder / FOLDER).replace("${", r"\${")
        self._as_trial: Point = {
            "task": "train",
            "trial": True,
            "name": "trials",
            "output_root": home,
        }
        if data.validation is None:
            self._as_trial["validation"] = VALIDATION
        trial = varied(config, self._as_trial)
        if changed := changed_defaults(trial, self.space.ranges, trial.sweep_folder.glob("*")):
            raise paid_under_other_defaults(changed)

    def run_at(self, point: Point) -> PlannedRun:
        """Plan the run of a trial."""
        return PlannedRun.of(varied(self.config, point | self._as_trial))

    def winner(self, point: Point) -> Config:
        """Make the config of a trial for all rows. A stored one keeps its own settings."""
        config = varied(self.config, point)
        trained = with_settings_of(find(varied(self.config, point | self._as_trial)).config, config)
        return trained.model_copy(update={"validation": config.validation, "trial": False})

    def planned(self, trials: int) -> Iterator[Run]:
        """List the trials that have begun, by replaying the search, and stand-ins for the rest."""
        replay = Study(self.space, self.metric, self.config.seed)
        while trials:
            run = find(varied(self.config, (trial := replay.ask()).point | self._as_trial))
            if not run.folder.path.exists():
                break
            yield run
            trials -= 1
            replay.tell(trial, run.folder, inspect(run.folder).state.removeprefix("finished"))
        fresh = find(varied(self.config, self._as_trial))
        yield from [replace(fresh, folder=RunFolder(self.config.sweep_folder / FOLDER))] * trials


def _usual_metric(config: Config, data: Data, names: Sequence[str]) -> str:
    """On unbalanced classes most trials have a constant's accuracy, so AUC ranks them."""
    has_auc = data.objective == "classification" and "auc" in names
    if has_auc and not _has_paid_by_accuracy(config):
        labels = data.train.targets[data.train.targets != IGNORED]
        shares = labels.bincount(minlength=data.classes) / len(labels)
        if is_unbalanced(float(shares.max()), 1 / data.classes):
            return "auc"
    return next((x for x in ("accuracy", "dice") if x in names), "rmse")


def _has_paid_by_accuracy(config: Config) -> bool:
    """Stored trials that lack this score were ranked so. Another order would pay for new ones."""
    paths = (config.sweep_folder / FOLDER / "trials").glob("*/result.json")
    results = (RunFolder(path.parent).result() or {} for path in paths if config.release)
    return any(
        "validation_auc" in x and "validation_constant_balanced_accuracy" not in x for x in results
    )


def _resolve(config: Config, overrides: Point) -> tuple[Point, Point]:
    config = varied(config, overrides)
    options = {prefix: options_under(config, prefix).model_dump() for prefix in PARTS}
    return flatten(config.model_dump()) | flatten(options), settings(config)
