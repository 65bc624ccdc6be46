"""A frozen sweep: resolved configs and a copy of the code, which later edits cannot reach."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpkfc.experiment.runs.folder import timestamp
from dpkfc.experiment.runs.status import MANIFEST_VERSION, SUBMISSIONS
from dpkfc.files import write_json, writing

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Job:
    """Names a run, the file that holds its frozen job, and the `device` that it asks for."""

    run_id: str
    file: Path
    device: str


@dataclass(frozen=True)
class Submission:
    """Holds the jobs for a launcher. The module named `worker` runs one, with `work(job.file)`.

    Its `give_up(job.file, error)` records why a job that has stopped will not start again.

    `libraries` are slow to import, and are worth importing once for all jobs.
    """

    folder: Path
    jobs: list[Job]
    worker: str
    libraries: Sequence[str] = ()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that make a job import the frozen copy of the code.

        That copy goes ahead of a checkout in the working directory too.
        """
        path = [str(self.folder / "code"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}


def freeze(
    sweep_folder: Path, runs: Mapping[str, Mapping[str, Any]], worker: str, libraries: Sequence[str]
) -> Submission:
    """Write a file for each run's job, by run id, beside a copy of dpkfc's code."""
    folder, jobs = sweep_folder / SUBMISSIONS / timestamp(), []
    with writing(folder):
        for name in ("jobs", "logs"):
            (folder / name).mkdir(parents=True)
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(__file__).parents[2], folder / "code" / "dpkfc", ignore=ignored)
    for index, (run_id, job) in enumerate(runs.items()):
        jobs.append(Job(run_id, folder / "jobs" / f"{index}.json", job["config"]["device"]))
        write_json(jobs[-1].file, job)
    planned = {run_id: job["initial_result"]["settings"] for run_id, job in runs.items()}
    write_json(folder / "manifest.json", {"format_version": MANIFEST_VERSION, "runs": planned})
    return Submission(folder, jobs, worker, libraries)
