"""Run the tests marked `gpu` on the simulated device, which needs a process of its own."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.gpu.report import stage

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_report_on_a_simulated_gpu_passes(tmp_path, device):
    if sys.platform != "linux" or not shutil.which("g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs Linux and g++")
    report = tmp_path / "report.md"
    command = [sys.executable, "-m", "tests.gpu.report", report, "--simulated", "--device", device]
    # Or the inner pytest would take itself for a worker of this one.
    environment = {k: x for k, x in os.environ.items() if not k.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=ROOT, env=environment, timeout=1500)
    assert done.returncode == 0, report.read_text()
    assert "checked on sim:0" in report.read_text()


def test_a_stage_that_runs_out_of_time_keeps_what_it_printed():
    outcome, output = stage(["-c", "import time; print('begun'); time.sleep(60)"], 3)
    assert (outcome, output.splitlines()[0]) == ("OUT OF TIME", "begun")
