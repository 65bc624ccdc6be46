"""Freeze a run as a job, and run such a job."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.assembly.plugins import outside_code, plugin_places
from dpkfc.experiment.assembly.record import initial_result
from dpkfc.experiment.config.builders import load_builders
from dpkfc.experiment.config.compose import folders_of
from dpkfc.experiment.config.schema import Config
from dpkfc.experiment.runs.folder import FINISHED, RunFolder
from dpkfc.experiment.runs.group import launched_as
from dpkfc.experiment.runs.recorder import record_failure
from dpkfc.experiment.runs.tracker import mode_of
from dpkfc.files import private_files, read_versioned
from dpkfc.options import flatten, validate
from dpkfc.tasks.train import stored_result, train

JOB_VERSION = 1


def job_of(config: Config) -> dict[str, Any]:
    """Describe a run so that another process can make it, whatever changes in the meantime."""
    result = initial_result(config, find(config).hashes)
    paths = *folders_of(config), *(place.parent for place in plugin_places(config))
    return {
        "format_version": JOB_VERSION,
        "run_id": result["run_id"],
        "initial_result": result,
        # A requeued job must resume, and not start anew once more.
        "config": config.model_dump() | {"rerun": False},
        "command": config._command,
        "stated": sorted(config._stated),
        "stored_id": config._stored_id,
        "import_paths": [*map(str, paths)],
        "outside_code": outside_code(config),
    }


def libraries_of(configs: Iterable[Config]) -> list[str]:
    """List the slow imports that these runs make after their first step."""
    is_tracked = any(mode_of(config.wandb) != "disabled" for config in configs)
    return ["sklearn.metrics", *["wandb"] * is_tracked]


def work(job_file: Path) -> None:
    """Train the run that a job's file describes."""
    job = read_versioned(job_file, JOB_VERSION)
    config = validate(Config, job["config"])
    config._command, config._stored_id = job.get("command", []), job.get("stored_id", "")
    config._stated = frozenset(job.get("stated", ()))
    sys.path += [path for path in job["import_paths"] if path not in sys.path]
    if launched_as().rank > 0:
        _train(config, job)
        return
    folder = RunFolder(config.sweep_folder / job["run_id"])
    with private_files(config.release), folder.locked():
        result = stored_result(folder) or job["initial_result"]
        if result["status"] not in FINISHED:
            # At once, so that a job that is killed while it sets up is dead, and not pending.
            folder.create()
            folder.write_result(result | {"status": "running", "error": None})
        try:
            _train(config, job)
        except Exception as error:
            # SLURM reports a job that raised as completed, so the run folder has to say it.
            result = stored_result(folder) or result
            if result["status"] == "running":
                record_failure(folder, result, error)
            raise


def give_up(job_file: Path, error: UsageError) -> None:
    """Mark a job's stopped run as failed, since nothing will start it again."""
    job = read_versioned(job_file, JOB_VERSION)
    config = validate(Config, job["config"])
    folder = RunFolder(config.sweep_folder / job["run_id"])
    with private_files(config.release), folder.locked():
        record_failure(folder, stored_result(folder) or job["initial_result"], error)


def _train(config: Config, job: dict[str, Any]) -> None:
    load_builders(flatten(config.model_dump()))
    _refuse_changes(config, job)
    train(config)


def _refuse_changes(config: Config, job: dict[str, Any]) -> None:
    now = outside_code(config)
    changed = [name for name, version in job["outside_code"].items() if now.get(name) != version]
    result, keys = initial_result(config, find(config).hashes), ("run_id", "data_fingerprint")
    if not changed and any(result[key] != job["initial_result"][key] for key in keys):
        changed = ["the data"]
    if changed:
        raise UsageError(f"{changed[0]} changed after this job was submitted. Submit it again.")
