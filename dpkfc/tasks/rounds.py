"""Run what another task needs next. One run may well diverge, so its failure stops nothing."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass

from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.assembly.plugins import warn_of_changed_code
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.status import inspect
from dpkfc.tasks.multirun import launch, validated
from dpkfc.tasks.train import train


@dataclass
class PlannedRun:
    """A run that a task wants, and the reason if it could not finish."""

    config: Config
    folder: RunFolder
    error: str = ""

    @classmethod
    def of(cls, config: Config) -> "PlannedRun":
        """Find a config's folder."""
        return cls(config, find(config).folder)


def runs_here(config: Config) -> bool:
    """Unless the launcher has options, runs take turns in this process, and share loaded data."""
    return config.launcher.model_dump(exclude_none=True) == {"name": "local"}


def run_round(attempts: Sequence[PlannedRun], in_this_process: bool) -> bool:
    """Whether all have ended. Each that has, and did not finish, gets its `error`."""
    for attempt in attempts:
        warn_of_changed_code(attempt.config, inspect(attempt.folder).result)
    due, waited = [a for a in attempts if inspect(a.folder).state != "finished"], in_this_process
    for attempt in due:
        try:
            if in_this_process:
                with contextlib.redirect_stdout(io.StringIO()):
                    train(attempt.config)
            else:
                validated([attempt.config])
        except UsageError as error:
            attempt.error = str(error).splitlines()[-1].strip()
        except Exception:
            if inspect(attempt.folder).state != "failed":
                raise
    if not in_this_process and (sound := [a.config for a in due if not a.error]):
        try:
            launch(sound, advise=False)
        except RunsFailedError:
            waited = True
    for attempt in due:
        run = inspect(attempt.folder)
        if run.state == "running" or not (run.state == "finished" or waited or attempt.error):
            return False
        if run.state != "finished":
            attempt.error = attempt.error or run.reason
    return True
