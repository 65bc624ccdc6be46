"""Check and time dpkfc on this machine's GPU, and write one report. It needs no network.

    python -m tests.gpu.report gpu-report.md

Each stage has a time limit, so the whole ends within eight minutes. The report is rewritten after
every stage, and the exit status is 1 if any failed or ran out of time.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS, SECONDS_FOR_TESTS, SECONDS_TO_STOP = 440, 200, 5
CONTENDERS = "task.contenders=[dp_sgd,dp_kfac_pink,dp_kfac_pink_release,opacus_ghost]"
BENCHMARKS = [
    "task=benchmark model=cnn",
    "experiment=benchmark_bert model.layers=12 model.width=768 precision=bfloat16 kfac.probes=32",
    "experiment=benchmark_gpt2 trainable=lora precision=bfloat16 batch_size=32",
    "experiment=benchmark_resnet",
    "experiment=benchmark_llama precision=bfloat16",
    "experiment=benchmark_bert kfac.probes=32",
    "experiment=benchmark_vit",
]
MACHINE = (
    "import platform, torch; "
    "print('Python', platform.python_version(), 'torch', torch.__version__, platform.platform())"
)


def stage(arguments, seconds):
    """Run Python with these arguments, and return the outcome and all that it printed."""
    offline = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | offline,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that its workers can be stopped with it
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            process.send_signal(signal.SIGINT)  # on which pytest prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=SECONDS_TO_STOP)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return "OUT OF TIME", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def stages(device, is_simulated, scratch):
    """Yield each one's title and arguments."""
    simulated = ["-m", "tests.gpu.simulated", device]
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count())
    workers = str(min(8, len(cores)))
    pytest = [*simulated, "pytest"] if is_simulated else ["-m", "pytest", "-n", workers]
    dpkfc = [*simulated, "dpkfc", "fast=true"] if is_simulated else ["launch.py"]
    yield "The machine", ["-c", MACHINE]
    yield "Tests", [*pytest, "tests/gpu", "-m", "gpu", "--require-gpu", "-q", "--tb=short"]
    for command in BENCHMARKS[: 1 if is_simulated else None]:  # its times mean nothing
        shared = [CONTENDERS, "task.runs=3", f"device={device}", f"output_root={scratch}"]
        yield f"`{command}`", [*dpkfc, *command.split(), *shared]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--device", choices=["cuda", "mps"], default="cuda")
    parser.add_argument("--simulated", action="store_true", help="rehearse without a GPU")
    options = parser.parse_args()
    title = f"# dpkfc on {'a simulated ' * options.simulated}{options.device} device"
    options.report.write_text(title, "utf-8")  # a bad path shows now
    deadline, rows, details = time.monotonic() + SECONDS, [], []
    with tempfile.TemporaryDirectory() as scratch:
        waiting = [*stages(options.device, options.simulated, scratch)]
        while waiting:
            (name, arguments), start = waiting.pop(0), time.monotonic()
            # A benchmark may take twice its share of what is left, since most need far less.
            share = (deadline - start) * min(1, 2 / (1 + len(waiting)))
            limit = SECONDS_FOR_TESTS if name == "Tests" else max(0, share)
            outcome, output = stage(arguments, None if options.simulated else limit)
            rows.append((name, outcome, f"{time.monotonic() - start:.0f}"))
            details.append(f"## {name}\n\n````\n{output.strip()}\n````")
            table = [("Stage", "Outcome", "Seconds"), ("---",) * 3, *rows]
            summary = "\n".join(f"| {' | '.join(row)} |" for row in table)
            options.report.write_text("\n\n".join([title, summary, *details]) + "\n", "utf-8")
            print(*rows[-1][:2], sep=": ", flush=True)
    print(f"the report is {options.report}")
    return any(outcome != "passed" for _, outcome, _ in rows)


if __name__ == "__main__":
    sys.exit(main())
