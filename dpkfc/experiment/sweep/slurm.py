"""launcher=slurm: job arrays, through submitit."""

import importlib
import logging
import os
import shlex
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.signals import Interrupted
from dpkfc.experiment.runs.status import SUBMISSIONS, submitted
from dpkfc.experiment.sweep.queue import (
    Feeder,
    array_limit,
    is_running,
    job_name,
    queued_jobs,
    wait_for,
)
from dpkfc.experiment.sweep.submission import THREAD_VARIABLES, Submission
from dpkfc.registry import launchers, option
from dpkfc.terminal import reporting_errors


class FrozenJob(submitit.helpers.Checkpointable):
    """Runs a job from its frozen config. After a requeue it is called again, and resumes."""

    def __call__(self, worker: str, job_file: str) -> None:
        with reporting_errors():
            module = importlib.import_module(worker)
            try:
                module.work(Path(job_file))
            except Interrupted as stop:
                if signal.SIGUSR2 in stop.signals and (reason := _requeue()):
                    error = UsageError(
                        f"the run is saved, but its job was not requeued: {reason}. The same "
                        "command resumes it."
                    )
                    module.give_up(Path(job_file), error)
                    raise error from None
                raise


def _requeue() -> str | None:
    """Hand the warning signal on to submitit, which exits if it can requeue. Else say why not."""
    handler: Any = signal.getsignal(signal.SIGUSR2)
    try:
        handler(signal.SIGUSR2, None)
    except UncompletedJobError:
        return "it met its time limit more than launcher.max_num_timeout times"
    except FileNotFoundError:
        return "its node has no scontrol. Raise launcher.timeout_min"
    except subprocess.SubprocessError:
        if not is_running(os.environ["SLURM_JOB_ID"]):  # preempted, and so requeued already
            raise SystemExit(1) from None
        return "SLURM refused `scontrol requeue`. Raise launcher.timeout_min"
    return None  # only the first process asks


@dataclass(frozen=True)
class SlurmLauncher:
    """Submits a sweep's jobs to SLURM, in as few arrays as the cluster allows."""

    parameters: dict[str, Any]  # of submitit's executor
    max_num_timeout: int
    max_queued: int | None
    wait: bool

    def queued(self, sweep_folder: Path) -> set[str]:
        """Ask SLURM for the ids of this sweep's runs that are still waiting or running."""
        earlier = {folder.name: folder for folder in (sweep_folder / SUBMISSIONS).glob("*")}
        if not (earlier and shutil.which("squeue")):
            return set()
        jobs = [job for job in queued_jobs() if job.submission in earlier]
        runs = {name: [*submitted(earlier[name])] for name in {job.submission for job in jobs}}
        return {runs[job.submission][job.place] for job in jobs if runs[job.submission]}

    def run(self, submission: Submission) -> bool:
        """Submit the jobs, and return whether it has waited for them to end."""
        name, parallelism = submission.folder.name, self.parameters["array_parallelism"]
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise _refused(
                submission,
                "this machine has no sbatch. Submit from a login node, or use launcher=local",
            )
        if "%" in str(submission.folder):
            raise _refused(
                submission, "it reads % in a path as a pattern. Change name or output_root"
            )
        feeder = Feeder(name, len(submission.jobs), array_limit(), parallelism, self.max_queued)
        try:
            feeder.feed(lambda places, after: self._submit(submission, places, after))
        except (FailedJobError, ValueError) as error:
            reason = f"{' '.join(str(error).split()).rstrip('.')}. Check the launcher.* keys"
            if feeder.submitted:
                raise UsageError(
                    f"launcher=slurm submitted {feeder.submitted} jobs, which go on, and no more: "
                    f"{reason}. The same command submits the rest."
                ) from None
            raise _refused(submission, reason) from None
        if self.wait:
            print("waiting; Ctrl-C stops only the waiting", flush=True)
            wait_for(name, most=0)
        return self.wait

    def _submit(self, submission: Submission, places: range, after: list[str]) -> None:
        """Submit some jobs as one array, which starts once the arrays in `after` have ended."""
        stated = self.parameters
        extra = dict(stated["additional_parameters"])
        if not {"no_requeue", "no-requeue"} & extra.keys():
            extra["requeue"] = True  # a cluster with JobRequeue=0 allows it only if asked
        if after:
            conditions = [*filter(None, [extra.get("dependency")]), ":".join(["afterany", *after])]
            extra["dependency"] = ",".join(conditions)
        cores = stated["cpus_per_task"]
        threads = dict.fromkeys(THREAD_VARIABLES, str(cores)) if cores else {}
        logging.getLogger("submitit").disabled = True
        executor = submitit.SlurmExecutor(submission.folder / "logs", self.max_num_timeout)
        changes = {
            "job_name": job_name(submission.folder.name, places.start),
            "stderr_to_stdout": True,
            "additional_parameters": extra,
            "setup": [*_exports(threads), *stated["setup"], *_exports(submission.environment)],
            # Since SLURM 22.05, srun does not take this from the job.
            "srun_args": [*[f"--cpus-per-task={cores}"] * bool(cores), *stated["srun_args"]],
        }
        executor.update_parameters(**{k: x for k, x in (stated | changes).items() if x is not None})
        files = [str(submission.jobs[place].file) for place in places]
        job = FrozenJob()  # type: ignore[no-untyped-call]
        first, *_ = executor.map_array(job, [submission.worker] * len(files), files)
        has_gpus = any(stated[key] for key in ("gpus_per_node", "gpus_per_task", "gres"))
        text = f"submitted {len(files)} jobs as SLURM job {first.job_id.partition('_')[0]}"
        if not (has_gpus or places.start):
            text += ", without GPUs (launcher.gpus_per_node=1 asks for one)"
        print(text, flush=True)


def _gpus_in(gres: str | None) -> int:
    """Count the GPUs in a request such as gpu, gpu:2 or gpu:a100:2."""
    requests = [x.split(":") for x in (gres or "").split(",")]
    return sum(int(x[-1]) if x[-1].isdecimal() else 1 for x in requests if x[0] == "gpu")


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {key}={shlex.quote(value)}" for key, value in variables.items()]


def _refused(submission: Submission, reason: str) -> UsageError:
    shutil.rmtree(submission.folder)  # or its runs would count as pending
    return UsageError(f"launcher=slurm could not submit: {reason}.")


@launchers.register("slurm")
def slurm(
    *,
    partition: Annotated[str | None, option("null is the cluster's default")] = None,
    account: Annotated[str | None, option("the account to charge")] = None,
    qos: Annotated[str | None, option("the quality of service")] = None,
    constraint: Annotated[str | None, option("node features")] = None,
    exclude: Annotated[str | None, option("nodes to keep off")] = None,
    comment: Annotated[str | None, option("a note on the jobs")] = None,
    gpus_per_node: Annotated[int | None, option("GPUs on each node of a run", ge=0)] = 0,
    gpus_per_task: Annotated[int | None, option("GPUs for each process, instead", gt=0)] = None,
    gres: Annotated[str | None, option("such as gpu:a100:1, where the cluster wants that")] = None,
    cpus_per_task: Annotated[int | None, option("cores for each process", gt=0)] = 1,
    cpus_per_gpu: Annotated[int | None, option("cores for each GPU, instead", gt=0)] = None,
    mem_gb: Annotated[int | None, option("memory on each node", gt=0)] = None,
    mem_per_cpu: Annotated[str | None, option("memory for each core instead, as 4G")] = None,
    mem_per_gpu: Annotated[str | None, option("memory for each GPU instead")] = None,
    nodes: Annotated[int, option("nodes for each run", gt=0)] = 1,
    tasks_per_node: Annotated[int, option("processes on each node, one a GPU", gt=0)] = 1,
    timeout_min: Annotated[
        int, option("the time limit; a run saves and requeues at it", gt=0)
    ] = 60,
    signal_delay_s: Annotated[
        int | None, option("warning before the limit; null is up to 120", gt=0)
    ] = None,
    max_num_timeout: Annotated[int, option("requeues at the time limit", ge=0)] = 20,
    array_parallelism: Annotated[int, option("runs at once", gt=0)] = 32,
    max_queued: Annotated[
        int | None, option("jobs in the queue at once; null is no limit", gt=0)
    ] = None,
    srun_args: Annotated[list[str], option("further srun options")] = [],  # noqa: B006
    setup: Annotated[list[str], option("shell lines to run first, such as module load")] = [],  # noqa: B006
    additional_parameters: Annotated[dict[str, Any], option("further sbatch options")] = {},  # noqa: B006
    wait: Annotated[bool, option("stay until the jobs end, and list the failures")] = True,
) -> SlurmLauncher:
    """Build the launcher that submits jobs to SLURM."""
    parameters = dict(locals())
    for key in ("wait", "max_queued", "max_num_timeout", "timeout_min", "mem_gb", "tasks_per_node"):
        del parameters[key]
    delay = signal_delay_s or min(120, 15 * timeout_min)
    if delay >= 60 * timeout_min:
        raise UsageError(
            "launcher.signal_delay_s leaves no time to train. Raise launcher.timeout_min."
        )
    if gpus_per_task and tasks_per_node > 1:
        # SLURM would show each process its own GPU alone, and NCCL must reach the others'.
        gpus_per_node, gpus_per_task = gpus_per_node or gpus_per_task * tasks_per_node, None
    if 0 < (gpus := gpus_per_node or _gpus_in(gres)) < tasks_per_node:
        raise UsageError(
            f"launcher.tasks_per_node={tasks_per_node} needs a GPU for each process, and the job "
            f"asks for {gpus} a node. Raise launcher.gpus_per_node, or lower the tasks."
        )
    parameters |= {
        "gpus_per_task": gpus_per_task,
        "signal_delay_s": delay,
        "time": timeout_min,
        "mem": mem_gb and f"{mem_gb}GB",
        "ntasks_per_node": tasks_per_node,
        "gpus_per_node": gpus_per_node or None,
        "cpus_per_task": None if cpus_per_gpu else cpus_per_task,
    }
    return SlurmLauncher(parameters, max_num_timeout, max_queued, wait)
