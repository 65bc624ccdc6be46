"""The warm process of a local sweep: it imports the libraries once, and forks for each run.

It never runs a job itself, so no run can affect the next. It reads its orders as one line of JSON,
and writes a line for each job that ends: its place in the list, and its exit code.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from dpkfc.allocator import collect_seldom
from dpkfc.experiment.runs.signals import deferring_signals, restore_default_signals
from dpkfc.terminal import reporting_errors

# Elsewhere a fork is unsafe or absent, and each run starts afresh.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def serve(
    worker: str, jobs: list[dict[str, Any]], slots: list[dict[str, str]], libraries: list[str]
) -> None:
    """Run the jobs, one in each slot at a time. A slot is given by its environment variables."""
    os.environ[_CUDA_CHECK] = "1"  # or a look for GPUs spoils CUDA for the forks
    with contextlib.redirect_stdout(sys.stderr):
        for name in (worker, *libraries):
            importlib.import_module(name)
    gc.freeze()  # a collection in a fork would copy every page
    waiting, running = [*enumerate(jobs)], dict[int, tuple[int, Any]]()
    with deferring_signals() as signals:
        try:
            while (waiting or running) and not signals:
                for slot in [x for x in range(len(slots)) if x not in running][: len(waiting)]:
                    place, job = waiting.pop(0)
                    process = _CONTEXT.Process(target=_work, args=(worker, job, slots[slot]))
                    process.start()
                    running[slot] = place, process
                wait([process.sentinel for _, process in running.values()], timeout=0.1)
                for slot, (place, process) in [*running.items()]:
                    if not process.is_alive():
                        del running[slot]
                        print(place, process.exitcode, flush=True)
        finally:
            for _, process in running.values() if signals else ():
                process.terminate()  # it saves, then exits
            for _, process in running.values():
                process.join()
            gc.unfreeze()  # or torch reports its own objects as leaked when the process ends


def _work(worker: str, job: dict[str, Any], environment: dict[str, str]) -> None:
    import numpy as np
    import torch

    restore_default_signals()
    del os.environ[_CUDA_CHECK]
    if not job["names_its_gpu"]:
        os.environ.update(environment)
    with Path(job["log"]).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    # As in a new process, so that no two runs' own code draws the same numbers.
    np.random.seed()
    torch.seed()
    with reporting_errors():
        importlib.import_module(worker).work(Path(job["file"]))


if __name__ == "__main__":
    collect_seldom()
    with reporting_errors():
        serve(**json.loads(sys.stdin.readline()))
