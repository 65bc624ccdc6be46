"""launcher=local: a process for each run, and a bounded number at once.

submitit's local executor starts every job at the same time, so this does without it.
"""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch

from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.leading import headline, scores_of
from dpkfc.experiment.runs.signals import interrupted_by_signals
from dpkfc.experiment.runs.status import inspect
from dpkfc.experiment.sweep.submission import THREAD_VARIABLES, Job, Submission
from dpkfc.registry import launchers, option

# The launcher has built each kind of run, so those that it has imported are those that they need.
_SLOW_IMPORTS = ("torch._dynamo", "dp_accounting", "scipy.optimize", "sklearn.datasets", "pandas")


@dataclass(frozen=True)
class LocalLauncher:
    """Runs a sweep's jobs as processes on this machine, at most `jobs` at once."""

    jobs: int | None

    def queued(self, sweep_folder: Path) -> set[str]:
        """Return no run ids, as no queue outlives a local sweep."""
        return set()

    def run(self, submission: Submission) -> bool:
        """Run the jobs, and return True once every one has ended."""
        jobs, logs = submission.jobs, submission.folder / "logs"
        gpus = _visible_gpus() if any(job.device in ("auto", "cuda") for job in jobs) else []
        slots = min(self.jobs or max(1, len(gpus)), len(jobs))
        print(f"running {slots} at a time; their output is in {logs}", flush=True)
        # All get as many threads, as that count affects rounding.
        threads = str(max(1, torch.get_num_threads() // slots))
        environment = os.environ | submission.environment | dict.fromkeys(THREAD_VARIABLES, threads)
        environment["PYTHONIOENCODING"] = "utf-8"  # on Windows, a log could not hold every name
        environment.pop("WANDB_SERVICE", None)  # each run starts its own
        environment.setdefault("WANDB_ERROR_REPORTING", "false")
        command, pipe = [sys.executable, "-m", "dpkfc.experiment.sweep.pool"], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as pool:
            assert pool.stdin
            assert pool.stdout
            try:
                with interrupted_by_signals():
                    print(json.dumps(orders(submission, slots, gpus)), file=pool.stdin, flush=True)
                    for ended, line in enumerate(pool.stdout, 1):
                        place, code = map(int, line.split())
                        outcome = _outcome(submission, jobs[place], code)
                        print(f"[{ended}/{len(jobs)}] {outcome}", flush=True)
            except BaseException:
                pool.terminate()  # its runs save first
                pool.wait()
                raise
        return True


@launchers.register("local")
def local(
    *, jobs: Annotated[int | None, option("runs at once; null is one a GPU, or one", gt=0)] = None
) -> LocalLauncher:
    """Build the launcher that runs jobs on this machine."""
    return LocalLauncher(jobs)


def orders(submission: Submission, slots: int, gpus: list[str]) -> dict[str, Any]:
    """Describe the work for `pool.serve`. The slots take the GPUs in turn."""
    jobs = [
        {
            "file": str(job.file),
            "log": str(submission.folder / "logs" / f"{job.run_id}.log"),
            "names_its_gpu": job.device.startswith("cuda:"),  # by its place among all that we see
        }
        for job in submission.jobs
    ]
    shares = [{"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {} for n in range(slots)]
    libraries = [*(name for name in _SLOW_IMPORTS if name in sys.modules), *submission.libraries]
    return {"worker": submission.worker, "jobs": jobs, "slots": shares, "libraries": libraries}


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _outcome(submission: Submission, job: Job, code: int) -> str:
    run = inspect(RunFolder(submission.folder.parents[1] / job.run_id))
    text = f"{run.state}: {job.run_id}"
    if code < 0:  # SIGKILL is most often the kernel's, for want of memory
        return f"{text}, killed by {signal.Signals(-code).name}"
    score = headline(scores_of(run.result)) if run.result and run.state == "finished" else ""
    return f"{text}, test {score}" if score else text
