"""The state of every run under a name, from the files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.folder import FINISHED, RunFolder
from dpkfc.files import read_versioned
from dpkfc.terminal import warn

SUBMISSIONS = "_submissions"
MANIFEST_VERSION = 1
State = Literal[
    "finished", "running", "pending", "dead", "failed", "damaged", "trial", "lost steps", "untested"
]


@dataclass(frozen=True)
class RunState:
    """Holds one run's state, the reason for it, and its settings and result."""

    run_id: str
    state: State
    folder: RunFolder
    settings: dict[str, Any]  # as in result.json; empty if that is damaged and no sweep planned it
    result: dict[str, Any] | None
    reason: str = ""


def submitted(submission: Path) -> dict[str, dict[str, Any]]:
    """Read the settings of a submission's runs by id, in the order of its jobs."""
    path = submission / "manifest.json"
    try:
        return dict(read_versioned(path, MANIFEST_VERSION)["runs"]) if path.exists() else {}
    except (UsageError, KeyError) as error:
        warn(f"runs that {path} lists and that never started are not shown: {error}")
        return {}


def states_of(sweep_folder: Path, may_be_empty: bool = False) -> list[RunState]:
    """List the state of every run that has a folder or was ever submitted, in order of id."""
    planned = {
        run_id: settings
        for submission in sorted((sweep_folder / SUBMISSIONS).glob("*"))
        for run_id, settings in submitted(submission).items()
    }
    present = {
        path.parent.name
        for name in ("result.json", "config.yaml")
        for path in sweep_folder.glob(f"*/{name}")
    }
    if not ((ids := sorted(present | planned.keys())) or may_be_empty):
        root = sweep_folder.parent
        names = sorted(path.name for path in root.glob("*") if path.is_dir())
        hint = f"Names there: {', '.join(names)}." if names else "Check name and output_root."
        raise UsageError(f"name={sweep_folder.name} has no runs in {root}. {hint}")
    return [inspect(RunFolder(sweep_folder / run_id), planned.get(run_id)) for run_id in ids]


def inspect(
    folder: RunFolder, planned: dict[str, Any] | None = None, queued: bool = False
) -> RunState:
    """Work out a run's state from its lock and its `result.json`."""
    # The lock first: a run that ends between the two looks is then finished, and not dead.
    busy = queued or folder.is_busy()
    result, reason = None, ""
    state: State
    try:
        result = folder.result()
    except UsageError as error:
        state, reason = "damaged", str(error)
    else:
        if result and result["status"] in FINISHED:
            state = "finished"
            if lost := result["steps_lost"]:
                reason = f"it lost {lost} of its {result['steps']} steps to interruptions"
        elif busy:
            state = "running"
        elif result is None:
            state, reason = "pending", "it has not started"
        elif result["status"] == "failed":
            state, reason = "failed", result["error"] or "it gave no reason"
        else:
            state = "dead"
            reason = (
                f"its process stopped after step {result['steps']}; the same command resumes it"
            )
    settings = result["settings"] if result else planned or {}
    return RunState(folder.path.name, state, folder, settings, result, reason)
