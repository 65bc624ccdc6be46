import ast
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.status import states_of
from dpkfc.experiment.sweep.local import orders
from dpkfc.experiment.sweep.submission import Job, Submission
from tests.commands import (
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
)

SWEEP = (["-m", "-cd", PLUGINS], QUICK, "model=scripted")


@pytest.mark.slow
def test_failures_are_all_listed_and_the_same_command_retries_only_them(
    tmp_path, capsys, monkeypatch
):
    grid = "model.broken=true,false method=dp_sgd,nonprivate launcher.jobs=2"
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, *SWEEP, grid)
    message = capsys.readouterr().err
    assert "2 of 4 runs did not finish" in message
    assert message.count("RuntimeError: the <model> broke") == 2
    done = {f: result_of(f) for f in folders(tmp_path) if result_of(f)["status"] == "complete"}
    assert len(done) == 2
    assert all(
        "Traceback" in (f / "run.log").read_text() for f in folders(tmp_path) if f not in done
    )

    run(tmp_path, "task=status")
    status = capsys.readouterr().out
    assert status.count("(failed): RuntimeError: the <model> broke") == 2
    assert "2 finished" in status

    monkeypatch.setenv("MENDED", "1")
    run(tmp_path, *SWEEP, grid)
    assert "4 distinct runs, 2 to run" in capsys.readouterr().out
    assert [state.state for state in states_of(tmp_path / "default")] == ["finished"] * 4
    assert all(result_of(folder) == result for folder, result in done.items())


def test_a_dry_run_prints_the_grid_and_counts_equal_points_once(tmp_path, capsys):
    run(tmp_path, "-m sweeps=digits seed=0,1 dry_run=true", QUICK)
    output = capsys.readouterr().out
    assert "12 points, 10 distinct runs, 10 to run" in output
    lines = [line.split() for line in output.splitlines()]
    assert lines[0] == ["epsilon", "method", "seed", "state", "action"]
    assert lines[1] == ["1", "dp_sgd", "0", "pending", "run"]
    assert lines[9:11] == [["-", "nonprivate", seed, "pending", "run"] for seed in "01"]
    assert list(tmp_path.iterdir()) == []


def test_every_point_is_validated_before_any_starts(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "-m", QUICK, "model=logreg,tanh_cnn batch_size=10,9999")
    message = capsys.readouterr().err
    assert "batch_size=9999" in message
    assert "model=tanh_cnn" in message
    assert list(tmp_path.iterdir()) == []


def test_slots_take_the_gpus_in_turn_unless_a_job_names_its_own(tmp_path):
    jobs = [Job("a", tmp_path, "auto"), Job("b", tmp_path, "cuda:1")]
    found = orders(Submission(tmp_path, jobs, "worker"), 3, gpus=["4", "7"])
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in found["slots"]] == ["4", "7", "4"]
    assert [job["names_its_gpu"] for job in found["jobs"]] == [False, True]


@pytest.mark.slow
def test_no_run_sees_what_an_earlier_one_did_to_its_process(tmp_path):
    (tmp_path / "nosy.py").write_text(
        "import os, pathlib, numpy, torch\n"
        "def work(file):\n"
        "    seen = os.environ['CUDA_VISIBLE_DEVICES'], hasattr(torch, 'touched')\n"
        "    file.write_text(repr([seen, numpy.random.rand(), torch.rand(1).item()]))\n"
        "    torch.touched = True\n"
    )
    (tmp_path / "logs").mkdir()
    jobs = [
        Job(name, tmp_path / name, device)
        for name, device in zip("abc", ("auto", "auto", "cuda:1"), strict=True)
    ]
    subprocess.run(
        [sys.executable, "-m", "dpkfc.experiment.sweep.pool"],
        input=json.dumps(orders(Submission(tmp_path, jobs, "nosy"), 1, ["4", "7"])).encode(),
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "CUDA_VISIBLE_DEVICES": "4,7"},
        check=True,
    )
    seen, *draws = zip(*(ast.literal_eval(job.file.read_text()) for job in jobs), strict=True)
    assert seen == (("4", False), ("4", False), ("4,7", False))
    assert [len({*numbers}) for numbers in draws] == [3, 3]


@pytest.mark.slow
def test_jobs_are_bounded_and_stopping_the_launcher_saves_them(tmp_path):
    (brake := tmp_path / "brake").touch()
    launcher = start(
        tmp_path / "out", *SWEEP, "seed=0,1 epochs=20 launcher.jobs=1", env={"BRAKE": str(brake)}
    )
    (folder,) = wait_until(lambda: folders(tmp_path / "out"))
    wait_until(lambda: result_of(folder)["steps"])
    assert [state.state for state in states_of(folder.parent)] == ["running", "pending"]
    launcher.send_signal(signal.SIGTERM)
    finish(launcher, code=130)
    assert [state.state for state in states_of(folder.parent)] == ["dead", "pending"]
    assert (folder / "checkpoint.safetensors").exists()


@pytest.mark.slow
def test_edits_after_submission_never_reach_a_queued_job(tmp_path):
    """Job 1 waits while the checkout is broken, and job 2 while the user's module changes too."""
    checkout, brake = tmp_path / "checkout", tmp_path / "brake"
    for name in ("dpkfc", "conf", "sweeps"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "launch.py", checkout)
    mine = shutil.copytree(PLUGINS, tmp_path / "mine")
    brake.touch()
    launcher = start(
        tmp_path / "out",
        ["-m", "-cd", mine],
        QUICK,
        "model=scripted seed=0,1,2",
        command=[sys.executable, "launch.py"],
        cwd=checkout,
        env={"BRAKE": str(brake)},
    )
    wait_until(lambda: folders(tmp_path / "out"))
    (checkout / "dpkfc" / "training" / "loop.py").write_text("raise SystemExit('edited')")
    (checkout / "conf" / "dataset" / "digits.yaml").write_text("edited: [")
    # A job has its folder before it checks the user's module, so wait until job 1 trains.
    wait_until(lambda: sum(result_of(x)["steps"] > 0 for x in folders(tmp_path / "out")) == 2)
    with (mine / "my_parts.py").open("a") as file:
        file.write("# edited\n")
    brake.unlink()
    assert "my_parts.py changed after this job was submitted" in finish(launcher, code=1)
    assert [result_of(folder)["status"] for folder in folders(tmp_path / "out")] == [
        "complete",
        "complete",
        "failed",
    ]
    assert_same_run(
        folders(tmp_path / "out")[1],
        train(tmp_path / "alone", ["-cd", PLUGINS], QUICK, "model=scripted seed=1"),
    )


@pytest.mark.slow
def test_a_job_killed_while_it_sets_up_is_dead(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SPARE_PROCESS", str(os.getpid()))
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, *SWEEP)
    output = capsys.readouterr()
    assert "killed by SIGKILL" in output.out
    assert "(dead)" in output.err


def test_a_refused_rerun_puts_the_results_back(tmp_path):
    folder = train(tmp_path, QUICK, "name=a%b")
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, QUICK, "name=a%b -m launcher=slurm rerun=true")
    assert result_of(folder)["status"] == "complete"


def test_a_held_run_is_seen_where_there_is_no_fcntl(tmp_path, monkeypatch):
    monkeypatch.setattr("dpkfc.experiment.runs.folder.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "fcntl", None)
    held = RunFolder(tmp_path / "run")
    assert not held.is_busy()
    with held.locked():
        assert held.is_busy()
    assert not held.is_busy()
