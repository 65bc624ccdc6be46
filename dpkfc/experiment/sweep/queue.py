"""SLURM's queue: what is in it, and how to feed it a grid that is past the cluster's limits."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from submitit.core.utils import FailedJobError

from dpkfc.errors import UsageError

_USUAL_ARRAY_LIMIT = 1001
_SQUEUE_TRIES = 10
_LONGEST_PAUSE = 30.0  # seconds
# How sbatch words a limit on the jobs in the queue: the user's, the account's, or the cluster's.
_QUEUE_IS_FULL = re.compile(r"MaxSubmit|GrpSubmit|Resource temporarily unavailable")
_NAME = re.compile(r"dpkfc-([^ +]+)(?:\+(\d+))? (\S+) (\d+)")


class QueuedJob(NamedTuple):
    """Holds a job's submission, its place in that, and SLURM's id of its array."""

    submission: str
    place: int
    array: str


def job_name(submission: str, first_place: int) -> str:
    """Name an array so that `queued_jobs` can tell which runs it has."""
    return f"dpkfc-{submission}" + f"+{first_place}" * bool(first_place)


def queued_jobs(tries: int = 1) -> list[QueuedJob]:
    """List this user's jobs from dpkfc that are waiting or running."""
    command = [
        "squeue",
        "--all",
        "--array",
        "--noheader",
        "--format=%j %K %F",
        f"--user={os.getuid()}",
    ]
    for attempt in range(tries):
        time.sleep(min(_LONGEST_PAUSE, 2**attempt - 1))
        queue = subprocess.run(command, capture_output=True, text=True, check=False)
        if queue.returncode == 0:
            rows = (
                found.groups() for found in map(_NAME.fullmatch, queue.stdout.splitlines()) if found
            )
            # A lone job is no array, and has no index.
            return [
                QueuedJob(name, int(first or 0) + int(index if index.isdigit() else 0), array)
                for name, first, index, array in rows
            ]
    raise UsageError(
        f"squeue failed ({queue.stderr.strip()}). Any jobs go on; try again once SLURM answers."
    )


def is_running(job: str) -> bool:
    """Tell whether SLURM still counts a job as running. In doubt, it does."""
    command = ["scontrol", "--oneliner", "show", "job", job]
    about = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    # An array's last job has the array's id, under which the others are listed too.
    own = re.search(rf"^JobId={job} .*?JobState=(\w+)", about, re.MULTILINE)
    return own is None or own[1] == "RUNNING"


def array_limit() -> int:
    """Ask the cluster for the most jobs in one array."""
    try:
        settings = subprocess.check_output(["scontrol", "show", "config"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return _USUAL_ARRAY_LIMIT
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)
    return max(1, min(map(int, limits), default=_USUAL_ARRAY_LIMIT))


def wait_for(submission: str, most: int) -> list[QueuedJob]:
    """Wait until the queue holds at most so many of a submission's jobs, and list those."""
    pause = 1.0
    while True:
        jobs = [job for job in queued_jobs(_SQUEUE_TRIES) if job.submission == submission]
        if len(jobs) <= most:
            return jobs
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 1.1)


@dataclass
class Feeder:
    """Submits a grid in parts, each as soon as the queue has room for it.

    Attributes:
        size: the most jobs in a part. It shrinks if the cluster refuses that many.
        parallelism: the most jobs that may run at once, in all parts together.
        max_queued: the most jobs in the queue, if the user has stated it.
    """

    submission: str
    count: int
    size: int
    parallelism: int
    max_queued: int | None
    submitted: int = 0
    _has_said: bool = False

    def feed(self, submit: Callable[[range, list[str]], None]) -> None:
        """Call `submit` with each part's places, and the arrays that must end before it starts."""
        room = self.max_queued or self.count
        if room < self.count:  # in halves, so that one can wait while the other runs
            self.size = min(self.size, max(1, room // 2))
        while self.submitted < self.count:
            part = range(self.submitted, min(self.count, self.submitted + self.size))
            if self.submitted + len(part) > room:
                self._say_why()
            queued = wait_for(self.submission, room - len(part)) if self.submitted else []
            is_crowded = len(queued) + len(part) > self.parallelism
            try:
                submit(part, sorted({job.array for job in queued}) if is_crowded else [])
                self.submitted = part.stop
            except FailedJobError as error:
                if not _QUEUE_IS_FULL.search(str(error)):
                    raise
                self._make_room(len(part), len(queued))

    def _make_room(self, refused: int, queued: int) -> None:
        self._say_why()
        if refused > max(1, queued // 2):
            self.size = refused // 2
        elif queued:
            wait_for(self.submission, queued - 1)
        else:  # the user's other jobs fill it
            time.sleep(_LONGEST_PAUSE)

    def _say_why(self) -> None:
        if not self._has_said:
            print(
                "the queue cannot take all jobs at once, so this command stays to feed it. If you "
                "stop it, the same command submits the rest.",
                flush=True,
            )
        self._has_said = True
