"""Join the other processes of a run that torchrun or srun started."""

import contextlib
import os
import re
import socket
import subprocess
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from more_itertools import map_reduce

from dpkfc.engine.ranks import Ranks
from dpkfc.errors import UsageError


class Launched(NamedTuple):
    """Holds a process's rank, the number of processes, and its rank on its own node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0


class Seat(NamedTuple):
    """Holds a process's machine, the id of its GPU, and the number of GPUs that it sees."""

    host: str
    gpu: str
    visible: int


def launched_as() -> Launched:
    """Read this process's ranks from the environment variables of torchrun or srun."""
    # SLURM_NTASKS is also set in a batch script that starts no task; the step's count is not.
    for names in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        if all(name in os.environ for name in names):
            return Launched(*(int(os.environ[name]) for name in names))
    return Launched()


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the default process group inside this block, unless alone or in one already."""
    rank, size, _ = launched_as()
    if size == 1 or dist.is_initialized():
        yield
        return
    if device.type == "mps":
        raise UsageError("processes cannot share Apple's GPU. Start one, or use device=cpu.")
    if "RANK" not in os.environ:
        os.environ.setdefault("MASTER_ADDR", _first_slurm_node())
        job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ.get("SLURM_STEP_ID", "0"))
        os.environ.setdefault("MASTER_PORT", str(20_000 + (job + 997 * step) % 12_000))
    elif not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(
            "RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT; use torchrun"
        )
    # Flags travel as CPU tensors, so that agreeing on them never stalls a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size)
    try:
        if device.type == "cuda":
            gpu = str(torch.cuda.get_device_properties(device).uuid)
            seat = Seat(socket.gethostname(), gpu, torch.cuda.device_count())
            check_seats(Ranks.current().gather(seat))
        yield
    finally:
        dist.destroy_process_group()


def check_seats(seats: Sequence[Seat]) -> None:
    """Refuse two processes on one GPU, and warn of GPUs that are hidden from each other."""
    for host, here in map_reduce(seats, lambda seat: seat.host).items():
        processes, gpus = len(here), len({seat.gpu for seat in here})
        if gpus < processes:
            raise UsageError(
                f"{processes} processes on {host} share {gpus} GPU{'s' * (gpus > 1)}, and NCCL "
                "needs one for each. Start fewer processes or ask for more GPUs, and leave "
                "device=auto."
            )
        if any(seat.visible < processes for seat in here):
            warnings.warn(
                f"the processes on {host} cannot see each other's GPUs, so NCCL may fail or be "
                "slow. Ask SLURM for --gpus-per-node, or give srun --gpu-bind=none.",
                stacklevel=1,
            )


def _first_slurm_node() -> str:
    from submitit.slurm.slurm import _parse_node_list

    nodes = _parse_node_list(os.environ["SLURM_STEP_NODELIST"])
    if len(nodes) == 1:
        return "127.0.0.1"
    try:  # a node's name in SLURM need not be its name on the network
        about = subprocess.check_output(["scontrol", "show", "node", nodes[0]], text=True)
    except (OSError, subprocess.CalledProcessError):
        return nodes[0]
    return address[1] if (address := re.search(r"NodeAddr=(\S+)", about)) else nodes[0]
