"""Against a real SLURM of two nodes, on loopback."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from submitit.core.utils import FailedJobError

from dpkfc.experiment.runs.status import states_of
from dpkfc.experiment.sweep.queue import Feeder, array_limit, job_name, queued_jobs, wait_for
from tests.commands import (
    LAUNCH,
    PLUGINS,
    QUICK,
    ROOT,
    assert_same_run,
    finish,
    folders,
    result_of,
    run,
    start,
    train,
    wait_until,
    weights_of,
)
from tests.installed import build_wheel, install

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.xdist_group("slurm")]
RUN = (["-cd", PLUGINS], QUICK, "model=scripted epochs=40 eval_epochs=10")
SUBMIT = "-m launcher=slurm"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if not (
        shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin") and os.geteuid() == 0
    ):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("SLURM is absent: as root, apt-get install slurm-wlm munge iproute2")
    script = ["bash", ROOT / "tests" / "slurm-local.sh"]
    with (
        tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        subprocess.run([*script, "start", folder], check=True)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        yield Path(folder)
        subprocess.run([*script, "stop", folder], check=True)


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def training_job(output_root):
    wait_until(
        lambda: any("steps on cpu" in log.read_text() for log in output_root.glob("*/*/run.log"))
    )
    return slurm("squeue", "--noheader", "--format=%i").strip()


def test_an_installed_dpkfc_runs_a_grid_past_the_array_limit_and_its_report_is_right(tmp_path):
    command = install(build_wheel(tmp_path / "dist"), tmp_path / "environment")
    out, grid = tmp_path / "out", "method=dp_sgd,dp_kfac_pink epsilon=1,2,3 seed=0,1"
    habits = "-m hydra/launcher=submitit_slurm hydra.launcher.partition=debug"
    limits = "launcher.mem_gb=2 launcher.array_parallelism=2"
    output = finish(
        start(out, habits, QUICK, grid, ["name=a & b"], limits, command=command, cwd=tmp_path)
    )
    sizes, arrays = zip(
        *re.findall(r"submitted (\d+) jobs as SLURM job (\d+)", output), strict=True
    )
    assert sizes == ("5", "5", "2")
    jobs = "".join(slurm("scontrol", "--oneliner", "show", "job", array) for array in arrays)
    assert jobs.count("JobState=COMPLETED") == jobs.count("ArrayTaskThrottle=2") == 12
    assert "MinMemoryNode=2G" in jobs
    # So that two run at once in all, and not two of each array.
    scripts = "".join(path.read_text() for path in out.glob("*/_submissions/*/logs/*.sh"))
    assert f"--dependency=afterany:{arrays[0]}:{arrays[1]}" in scripts

    finish(start(out, "task=report", ["name=a & b"], command=command, cwd=tmp_path))
    results = [result_of(folder) for folder in folders(out)]
    assert len(pd.read_csv(out / "a & b" / "report" / "runs.csv")) == len(results) == 12
    tables = "".join(path.read_text() for path in (out / "a & b" / "report").glob("*.md"))
    accuracy = {
        (r["method"], r["epsilon_target"], r["seed"]): 100 * r["test_accuracy"] for r in results
    }
    for epsilon in (1, 2, 3):
        sgd, pink = (
            [accuracy[method, epsilon, seed] for seed in (0, 1)]
            for method in ("dp_sgd", "dp_kfac_pink")
        )
        for a, b in (sgd, pink):
            assert f"{(a + b) / 2:.2f} ± {abs(a - b) / 2**0.5:.2f}" in tables
        assert f"{(sum(pink) - sum(sgd)) / 2:+.2f}".replace("-", "\N{MINUS SIGN}") in tables


def interrupted(tmp_path, options, interrupt):
    (brake := tmp_path / "brake").touch()
    options += " wandb.mode=offline checkpoint_seconds=1000"
    launcher = start(tmp_path / "out", SUBMIT, *RUN, options, env={"BRAKE": str(brake)})
    job = training_job(tmp_path / "out")
    interrupt(job)
    (folder,) = folders(tmp_path / "out")
    wait_until((folder / "checkpoint.safetensors").exists)
    brake.unlink()
    finish(launcher)
    assert "resuming at step" in (folder / "run.log").read_text()
    return folder


def test_a_job_requeues_at_its_time_limit_with_the_cores_that_it_asked_for(tmp_path):
    # SLURM looks at limits every 30 s, and warns of one up to a minute ahead of signal_delay_s.
    limit = "launcher.timeout_min=2 launcher.signal_delay_s=45 launcher.cpus_per_task=2"
    folder = interrupted(tmp_path, limit, lambda job: None)
    # The warning can come 15 s after a start, so a slow machine meets the limit more than once.
    first, *later = re.findall(r"steps on (.*)", (folder / "run.log").read_text())
    assert {first} == {*later} == {"cpu (2 threads)"}
    torch.set_num_threads(2)
    try:
        assert_same_run(folder, train(tmp_path / "whole", *RUN))
    finally:
        torch.set_num_threads(1)


def test_a_run_on_two_nodes_is_preempted_and_ends_as_if_it_had_not_been(tmp_path):
    def preempt(job):
        assert slurm("squeue", "--noheader", "--format=%N", f"--job={job}").strip() == "node[1-2]"
        slurm(
            "sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true"
        )

    two_nodes = "launcher.partition=both launcher.nodes=2"
    folder = interrupted(tmp_path, two_nodes, preempt)
    finish(start(tmp_path / "whole", SUBMIT, *RUN, two_nodes))
    assert_same_run(folder, *folders(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("launcher.additional_parameters.no_requeue=true", "SLURM refused"),
        ("launcher.timeout_min=9 launcher.max_num_timeout=0", "it met its time limit"),
    ],
)
def test_a_job_that_is_not_requeued_says_so_and_resumes_by_hand(tmp_path, options, reason):
    (brake := tmp_path / "brake").touch()
    launcher = start(tmp_path, SUBMIT, *RUN, options, env={"BRAKE": str(brake)})
    slurm("scancel", "--signal=USR2", training_job(tmp_path))
    assert f"(failed): the run is saved, but its job was not requeued: {reason}" in finish(
        launcher, code=1
    )
    assert reason in next(tmp_path.glob("*/_submissions/*/logs/*.out")).read_text()
    assert "resuming at step" in (train(tmp_path, *RUN) / "run.log").read_text()


def test_a_step_that_is_bound_to_fewer_cores_than_its_job_says_so(tmp_path):
    """A user's own script, in which srun does not inherit --cpus-per-task."""
    command = shlex.join(
        ["srun", "--cpu-bind=map_cpu:0", *LAUNCH, *QUICK.split(), f"output_root={tmp_path}"]
    )
    log = tmp_path / "log"
    slurm(
        "sbatch",
        "--wait",
        "--cpus-per-task=2",
        f"--output={log}",
        f"--wrap=env -u OMP_NUM_THREADS {command}",
    )
    assert "asked for 2 cores a task, and may use 1" in log.read_text()
    assert "on cpu (1 thread)" in log.read_text()


@pytest.mark.parametrize("stated", [None, 4])
def test_the_queue_is_fed_within_a_limit_on_submitted_jobs(stated):
    """This cluster has no database to enforce one, so the test refuses as sbatch does."""
    parts = []

    def submit(places, after):
        if len(queued_jobs()) + len(places) > 4:
            assert stated is None
            raise FailedJobError("sbatch: error: QOSMaxSubmitJobPerUserLimit")
        name, last = job_name("fed", places.start), len(places) - 1
        slurm(
            "sbatch", f"--job-name={name}", f"--array=0-{last}", "--output=/dev/null", "--wrap=true"
        )
        parts.append(places)

    Feeder("fed", 7, array_limit(), 32, stated).feed(submit)
    assert [place for part in parts for place in part] == [*range(7)]
    assert wait_for("fed", 0) == []


def test_a_failed_and_a_killed_job_are_both_listed(tmp_path):
    env = {"SIGNAL_AT": "3", "SIGNAL": "SIGKILL"}
    output = finish(start(tmp_path, SUBMIT, *RUN, "model.broken=true,false", env=env), code=1)
    assert "(failed): RuntimeError: the <model> broke" in output
    assert "(dead): its process stopped" in output


def test_a_refused_submission_says_why_and_leaves_nothing_pending(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, SUBMIT, QUICK, "launcher.gpus_per_node=1")
    assert "could not submit" in capsys.readouterr().err
    assert not list(tmp_path.glob("*/*/*/manifest.json"))


def test_two_slurm_tasks_train_one_run_after_the_launcher_has_left(tmp_path):
    finish(start(tmp_path / "two", SUBMIT, QUICK, "launcher.tasks_per_node=2 launcher.wait=false"))
    wait_until(
        lambda: [found.state for found in states_of(tmp_path / "two" / "default")] == ["finished"]
    )
    logs = [path.read_text() for path in sorted(tmp_path.glob("two/*/_submissions/*/logs/*.out"))]
    assert ["test accuracy" in log for log in logs] == [True, False]
    torch.testing.assert_close(
        weights_of(folders(tmp_path / "two")[0]), weights_of(train(tmp_path / "one", QUICK))
    )


def test_queued_runs_are_not_submitted_twice(tmp_path, capsys):
    held = "launcher.wait=false launcher.additional_parameters.begin=now+1hour"
    try:
        for seeds, due in ((1, 1), (8, 7), (9, 1)):
            run(tmp_path, SUBMIT, QUICK, held, f"seed=range({seeds})")
            assert f"{due} to run" in capsys.readouterr().out
        assert len(slurm("squeue", "--array", "--noheader", "--states=PD").splitlines()) == 9
    finally:
        slurm("scancel", "--user=root")


def test_tuning_trials_run_as_arrays(tmp_path):
    options = "task=tune task.trials=2 task.parallel=2 launcher=slurm launcher.mem_gb=2"
    run(tmp_path, QUICK, options)
    (table,) = tmp_path.glob("default/tuning/*/trials.csv")
    assert pd.read_csv(table).score.count() == 2
    assert len(list(tmp_path.glob("default/tuning/trials/_submissions/*"))) == 1


def test_an_audits_models_run_as_one_array(tmp_path, capsys):
    options = "task=audit audit=membership audit.models=4 launcher=slurm launcher.mem_gb=2"
    options += " lr=2 clip=0.1"
    run(tmp_path, QUICK, options)
    assert "epsilon claimed: 3; at least 0 " in capsys.readouterr().out
    (submission,) = tmp_path.glob("default/audits/models/_submissions/*")
    assert len(list(submission.glob("jobs/*.json"))) == 4
