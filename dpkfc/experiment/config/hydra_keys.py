"""Hydra's own `hydra.*` keys, and what each of them means here."""

import importlib.util
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpkfc.errors import UsageError
from dpkfc.files import expanded
from dpkfc.options import suggestion

RUN_DIR, SWEEP_DIR = "hydra.run.dir", "hydra.sweep.dir"
LAUNCHERS = {"submitit_slurm": "slurm"} | dict.fromkeys(
    ("basic", "submitit_local", "joblib"), "local"
)
_RENAMED = {"hydra.job.name": "name", "hydra.launcher.n_jobs": "launcher.jobs"}
_AS_HERE = {"hydra.job.chdir": "false", "hydra/sweeper": "basic"}
_LOGS = "A run logs to run.log in its folder, and a sweep's jobs to NAME/_submissions."
_INSTEAD = {  # by how the key begins
    "hydra.launcher.name": "A job is named after its submission, so that it can be found again. "
    "Set name, or launcher.comment.",
    "hydra.launcher.submitit_folder": _LOGS,
    "hydra.launcher.stderr_to_stdout": _LOGS,
    "hydra.sweep.subdir": "Each run's folder is named after its settings, so that it can resume.",
    "hydra.output_subdir": "Each run's folder holds its config.yaml.",
    "hydra.job.chdir": "dpkfc stays in the folder where you start it. Set output_root.",
    "hydra.job.env_": "Set the variable before the command, or in launcher.setup.",
    "hydra.sweeper.params": "Give the values on the command line, or use sweeps=NAME.",
    "hydra.sweeper": "task=tune searches with Optuna.",
    "hydra/sweeper": "task=tune searches with Optuna.",
    "hydra.mode": "Add -m to run a sweep.",
    "hydra.searchpath": "Give it on the command line, or use --config-dir.",
    **dict.fromkeys(("hydra.verbose", "hydra.job_logging", "hydra.hydra_logging"), _LOGS),
    **dict.fromkeys(("hydra/job_logging", "hydra/hydra_logging"), _LOGS),
}
_KNOWN = [RUN_DIR, SWEEP_DIR, "hydra/launcher", *_RENAMED, *_INSTEAD]


def is_hydra_key(key: str) -> bool:
    """Whether a key is under Hydra's own node or groups."""
    return re.match(r"hydra($|[./])", key) is not None


def translated(key: str, value: Any) -> dict[str, Any]:
    """Turn one of Hydra's keys into ours, or raise an error that names our equivalent."""
    if key == "hydra/launcher":
        if value not in LAUNCHERS:
            raise UsageError(f"{key}={value} is not used. Choose from {', '.join(LAUNCHERS)}.")
        return {"launcher": LAUNCHERS[value]}
    if key in (RUN_DIR, SWEEP_DIR, *_RENAMED):
        return {_RENAMED.get(key, key): value}
    if _AS_HERE.get(key) == str(value).lower():
        return {}
    if instead := next((x for start, x in _INSTEAD.items() if key.startswith(start)), None):
        raise UsageError(f"{key} is not used. {instead}")
    if key.startswith("hydra.launcher."):
        return {key.removeprefix("hydra."): value}
    raise UsageError(
        f"unknown key {key}.{suggestion(key, _KNOWN)} --hydra-help lists Hydra's keys."
    )


def at_time(folder: str, started: time.struct_time) -> str:
    """Fill in each ${now:FORMAT}, so that all runs of a command agree on it."""
    return re.sub(r"\$\{now:([^}]*)\}", lambda found: time.strftime(found[1], started), folder)


def placed_in(folder: str, typed: Mapping[str, Any]) -> dict[str, str]:
    """Find the `output_root` and `name` that put runs inside `folder`."""
    path = (expanded(typed.get("output_root", "")) / expanded(folder)).resolve()
    if "name" in typed:
        return {"output_root": str(path)}
    return {"output_root": str(path.parent), "name": path.name}


def search_folder(address: str) -> Path:
    """Find the folder of an entry of `hydra.searchpath`."""
    if not address.startswith("pkg://"):
        return expanded(address.removeprefix("file://"))
    package, *inside = re.split(r"[./]", address.removeprefix("pkg://"))
    if not ((spec := importlib.util.find_spec(package)) and spec.submodule_search_locations):
        raise UsageError(f"hydra.searchpath has {address}, but no package {package} is installed")
    return Path(next(iter(spec.submodule_search_locations)), *inside)
