"""The state of every run under a name, from the files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dpkfc.errors import UsageError
from dpkfc.files import read_versioned
from dpkfc.runs.folder import RunFolder
from dpkfc.terminal import warn

SUBMISSIONS = "_submissions"
MANIFEST_VERSION = 1
State = Literal["finished", "running", "pending", "dead", "failed", "damaged"]
_RESULT_KEYS = {"status", "settings", "steps", "epsilon", "test_accuracy", "data_fingerprint"}


@dataclass(frozen=True)
class RunState:
    run_id: str
    state: State
    folder: RunFolder
    settings: dict[str, Any]  # as in result.json; empty if that is damaged and no sweep planned it
    result: dict[str, Any] | None
    reason: str = ""


def survey(sweep_folder: Path) -> list[RunState]:
    """Every run that has a folder or was ever submitted, in order of id."""
    planned: dict[str, dict[str, Any]] = {}
    for path in sorted(sweep_folder.glob(f"{SUBMISSIONS}/*/manifest.json")):
        try:
            planned |= read_versioned(path, MANIFEST_VERSION)["runs"]
        except (UsageError, KeyError) as error:
            warn(f"runs that {path} lists and that never started are not shown: {error}")
    present = {
        path.parent.name
        for name in ("result.json", "config.yaml")
        for path in sweep_folder.glob(f"*/{name}")
    }
    if not (ids := sorted(present | planned.keys())):
        root = sweep_folder.parent
        names = (
            sorted(path.name for path in root.iterdir() if path.is_dir()) if root.is_dir() else []
        )
        hint = f"Names there: {', '.join(names)}." if names else "Check name and output_root."
        raise UsageError(f"name={sweep_folder.name} has no runs in {root}. {hint}")
    return [inspect(RunFolder(sweep_folder / run_id), planned.get(run_id, {})) for run_id in ids]


def inspect(folder: RunFolder, planned_settings: dict[str, Any]) -> RunState:
    run_id = folder.path.name
    # The lock first: a run that ends between the two looks is then finished, and not dead.
    busy = folder.is_busy()
    try:
        result = folder.result()
    except UsageError as error:
        return RunState(run_id, "damaged", folder, planned_settings, None, str(error))
    if result is None:
        return RunState(
            run_id,
            "running" if busy else "pending",
            folder,
            planned_settings,
            None,
            "" if busy else "it has not started",
        )
    if missing := _RESULT_KEYS - result.keys():
        reason = f"its result.json lacks {', '.join(sorted(missing))}"
        return RunState(run_id, "damaged", folder, planned_settings, None, reason)
    state: State
    if result["status"] == "complete":
        state, reason = "finished", ""
    elif busy:
        state, reason = "running", ""
    elif result["status"] == "failed":
        state, reason = "failed", str(result.get("error"))
    elif result["status"] != "running":
        state, reason = "damaged", f"its result.json has the unknown status {result['status']!r}"
    else:
        state, reason = (
            "dead",
            f"its process stopped after step {result['steps']}; the same command resumes it",
        )
    return RunState(run_id, state, folder, result["settings"], result, reason)
