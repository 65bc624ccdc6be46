"""The device that `device=` names, and the cores that a job was given."""

import os
import re
import warnings
from pathlib import Path

import torch

from dpkfc.allocator import keep_freed_memory
from dpkfc.errors import UsageError
from dpkfc.experiment.config.schema import Config

CPU = torch.device("cpu")
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_OLDER_BUILD = (
    "torch for CUDA 13 needs NVIDIA's driver 580 or later, and a card newer than the V100. For "
    "older ones, run `uv pip install --torch-backend=cu126 .` in a new environment"
)


def check_device_name(config: Config) -> None:
    """Refuse a `device` that no machine could have."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", config.device):
        raise UsageError(f"device={config.device} is not valid: use auto, cpu, cuda, cuda:N or mps")


def choose_device(config: Config, local_rank: int = 0) -> torch.device:
    """Find the device that this process trains on."""
    check_device_name(config)
    _use_the_jobs_cores()
    if config.device == "mps":
        if not torch.mps.is_available():
            raise UsageError("device=mps, but torch sees no GPU of Apple's here. Use device=cpu.")
        return torch.device("mps", 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "auto" and not count:
        _question_unused_gpu()
    if config.device == "cpu" or (config.device == "auto" and not count):
        keep_freed_memory()
        if config.precision == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            warnings.warn(
                "this CPU has no bfloat16 arithmetic, so precision=bfloat16 can be tens of times "
                "slower. Use precision=float32.",
                stacklevel=2,
            )
        return CPU
    # A process may be shown its own GPU alone. `process_group` refuses two on one GPU.
    index = int(config.device.partition(":")[2] or local_rank % max(count, 1))
    if index >= count:
        raise UsageError(
            f"device={config.device}, but torch sees {count} CUDA devices here"
            f"{'' if count else f': {_why_no_gpu()}'}. Use device=cpu, or device=auto to take "
            "a GPU where there is one."
        )
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    try:  # torch also lists a card that its build has no code for
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        raise UsageError(f"{_cannot(f'compute on {device}', error)}. Or use device=cpu.") from None
    return device


def _question_unused_gpu() -> None:
    """A job would train on the CPU for its whole allocation, so it stops. Others are warned."""
    variables = os.environ
    is_shown = variables.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1", "NoDevFiles")
    is_given = (
        any(map(variables.get, _SLURM_GPUS)) or variables.get("SLURM_GPUS_ON_NODE", "0") != "0"
    )
    remedy = "Mend that, or set device=cpu to train without it."
    if is_given or (is_shown and any(map(variables.get, _JOB_IDS))):
        raise UsageError(f"this job was given a GPU, but {_why_no_gpu()}. {remedy}")
    if is_shown or ("CUDA_VISIBLE_DEVICES" not in variables and Path("/dev/nvidia0").exists()):
        warnings.warn(
            f"this machine's GPU is not used, since {_why_no_gpu()}. {remedy}", stacklevel=1
        )


def _why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a build without CUDA"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _cannot("start CUDA", error)
    return "torch sees none"


def _cannot(action: str, error: Exception) -> str:
    reason = re.split(r"\. |\n", str(error))[0].strip()
    is_too_old = re.search("too old|insufficient|kernel image|unsupported display driver", reason)
    remedy = f". {_OLDER_BUILD}" if is_too_old and (torch.version.cuda or "")[:2] == "13" else ""
    return f"torch {torch.__version__} cannot {action} ({reason}){remedy}"


def _use_the_jobs_cores() -> None:
    """torch takes a thread for each of the node's cores, however few of them the job has."""
    asked = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if not (asked.isdecimal() and hasattr(os, "sched_getaffinity")):
        return
    if (cores := len(os.sched_getaffinity(0))) < int(asked):
        warnings.warn(
            f"this job asked for {asked} cores a task, and may use {cores}. If you call srun "
            f"yourself, give it --cpus-per-task={asked} too.",
            stacklevel=1,
        )
    most = min(cores, int(asked))
    torch.set_num_threads(
        min(most, torch.get_num_threads()) if "OMP_NUM_THREADS" in os.environ else most
    )
