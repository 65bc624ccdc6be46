"""Run a round of trials. One may well diverge or not fit, so its failure stops nothing."""

import contextlib
import io
from collections.abc import Sequence

from dpkfc.config.compose import folders_of
from dpkfc.errors import RunsFailedError, UsageError
from dpkfc.sweep.launch import launch, validated
from dpkfc.sweep.survey import inspect
from dpkfc.tasks.train import train
from dpkfc.tuning.study import Trial


def run_trials(trials: Sequence[Trial], in_this_process: bool) -> bool:
    """Whether all have ended. Each that has, and did not finish, gets its `error`."""
    due, waited = [t for t in trials if inspect(t.folder).state != "finished"], in_this_process
    for trial in due:
        try:
            if in_this_process:
                with contextlib.redirect_stdout(io.StringIO()):
                    train(trial.config)
            else:
                validated([trial.config])
        except UsageError as error:
            trial.error = str(error).splitlines()[-1].strip()
        except Exception:
            if inspect(trial.folder).state != "failed":
                raise
    if not in_this_process and (sound := [trial.config for trial in due if not trial.error]):
        try:
            launch(sound, folders_of(sound[0]), advise=False)
        except RunsFailedError:
            waited = True
    for trial in due:
        run = inspect(trial.folder)
        if run.state == "running" or not (run.state == "finished" or waited or trial.error):
            return False
        if run.state != "finished":
            trial.error = trial.error or run.reason
    return True
