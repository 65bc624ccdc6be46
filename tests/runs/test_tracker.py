"""The real W&B client: offline, with its files read back, and against a server on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import (
    PLUGINS,
    QUICK,
    finish,
    folders,
    metrics_of,
    result_of,
    run,
    start,
    train,
    wait_until,
)
from tests.report import wandb_files
from tests.runs import wandb_server

TRACKED = f"{QUICK} wandb.mode=auto"
SCRIPTED = ["-cd", PLUGINS], TRACKED, "model=scripted epochs=4"


@pytest.fixture
def service(tmp_path):
    with wandb_server.running() as running:
        running.environment |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
        running.environment |= {"WANDB_MODE": "online"}
        yield running


@pytest.mark.parametrize(("stated", "project"), [("", "theirs"), ("wandb.project=typed", "typed")])
def test_wandbs_variables_beat_our_defaults_and_lose_to_the_command(
    tmp_path, monkeypatch, stated, project
):
    for name, value in {"PROJECT": "theirs", "ENTITY": "team", "TAGS": "a,b"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    info = wandb_files.run_info(*wandb_files.run_files(train(tmp_path, TRACKED, stated)))
    assert (info.project, info.entity) == (project, "team")
    assert {"a", "b", "digits"} <= {*info.tags}


def test_a_run_is_mirrored_without_extras(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ACCOUNT", "secret-account")
    folder = train(tmp_path, TRACKED, "name=study epsilon=2 seed=4 wandb.tags=[mine]")
    (path,) = wandb_files.run_files(folder)
    info, config = wandb_files.run_info(path), wandb_files.config(path)
    assert (info.run_group, info.display_name, info.project) == ("study", folder.name, "dpkfc")
    assert set(info.tags) == {"dp_kfac_pink", "digits", "mine"}
    assert (config["method"], config["epsilon"], config["seed"]) == ("dp_kfac_pink", 2, 4)
    for logged, row in zip(wandb_files.history(path), metrics_of(folder), strict=True):
        assert logged.items() >= row.items()
    assert wandb_files.summary(path)["test_accuracy"] == result_of(folder)["test_accuracy"]
    assert wandb_files.exit_code(path) == 0

    kinds = {record.WhichOneof("record_type") for record in wandb_files.records(path)}
    assert not kinds & {"output", "output_raw", "stats", "environment", "files"}
    assert (info.git.commit, info.git.remote_url) == ("", "")
    assert info.host != socket.gethostname()
    assert b"secret-account" not in path.read_bytes()
    assert str(tmp_path).encode() not in path.read_bytes()
    assert f"wandb sync {folder}" in capsys.readouterr().out


@pytest.mark.parametrize("share", [False, True])
def test_a_release_run_keeps_held_out_metrics_and_the_fingerprint_off(tmp_path, share):
    folder = train(tmp_path, TRACKED, f"release=true validation=0.1 wandb.share_held_out={share}")
    (path,) = wandb_files.run_files(folder)
    content = path.read_bytes()
    assert b"epsilon_spent" in content
    assert result_of(folder)["data_fingerprint"][:8].encode() not in content
    for text in (folder.name[-10:], "test_accuracy", "validation_loss"):
        assert (text.encode() in content) == share


def test_each_run_has_its_own_id_and_keeps_it_across_resumes(tmp_path, monkeypatch):
    command = (["-cd", PLUGINS], TRACKED, "model=scripted")
    run(tmp_path, *command, "seed=1")
    monkeypatch.setenv("SIGNAL_AT", "8")
    with pytest.raises(SystemExit):
        run(tmp_path, *command)
    first = wandb_files.run_info(*wandb_files.run_files(folders(tmp_path)[0])).run_id
    run(tmp_path, *command)
    (resumed,), (other,) = map(wandb_files.run_files, folders(tmp_path))
    assert first == wandb_files.run_info(resumed).run_id != wandb_files.run_info(other).run_id
    assert [row["_step"] for row in wandb_files.history(resumed)] == [6, 12]


def test_a_failure_in_wandb_does_not_fail_the_run(tmp_path, capsys):
    folder = train(tmp_path, TRACKED, "wandb.project=not/allowed")
    assert result_of(folder)["status"] == "complete"
    assert "warning: W&B could not start" in capsys.readouterr().err


@pytest.mark.slow
def test_online_only_with_a_key(tmp_path, monkeypatch):
    """The server is a closed loopback port, so the client can reach nothing else."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc"), "WANDB_INIT_TIMEOUT": "2"}
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env["WANDB_SERVICE"] = "that of a launcher"
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        without = finish(start(tmp_path / "a", TRACKED, env=env))
        with_key = finish(start(tmp_path / "b", TRACKED, env=env | {"WANDB_API_KEY": "0" * 40}))
    assert "wandb sync" in without
    assert "warning" not in without
    assert "W&B could not connect, and will record offline" in with_key
    assert "wandb sync" in with_key


def sync(root, service):
    command = [sys.executable, "-m", "wandb", "sync", *root.glob("*/*/wandb/offline-run-*")]
    subprocess.run(command, env=os.environ | service.environment, cwd=root, check=True, timeout=120)


@pytest.mark.slow
def test_a_resumed_offline_run_syncs_as_one_run_with_each_step_once(tmp_path, monkeypatch, service):
    monkeypatch.setenv("SIGNAL_AT", "14")
    with pytest.raises(SystemExit):
        run(tmp_path, *SCRIPTED)
    sync(tmp_path, service)
    assert service.steps() == [6, 12]
    run(tmp_path, *SCRIPTED)
    sync(tmp_path, service)
    assert service.steps() == [6, 12, 18, 23]


@pytest.mark.slow
def test_steps_that_a_kill_cut_from_a_synced_log_are_sent_again(tmp_path, monkeypatch, service):
    monkeypatch.setenv("SIGNAL_AT", "14")
    with pytest.raises(SystemExit):
        run(tmp_path, *SCRIPTED)
    (log,) = wandb_files.run_files(*folders(tmp_path))
    wandb_files.cut_before_last_row(log)
    assert [row["_step"] for row in wandb_files.history(log)] == [6]
    sync(tmp_path, service)
    assert service.steps() == [6]
    run(tmp_path, *SCRIPTED)
    sync(tmp_path, service)
    assert service.steps() == [6, 12, 18, 23]


@pytest.mark.slow
@pytest.mark.parametrize("absent", ["files/wandb-summary.json", "last-step.json"])
def test_an_online_run_goes_on_offline_with_each_step_once(tmp_path, service, absent):
    """A killed start has no summary, and one of an earlier version has no note."""
    process = start(tmp_path, *SCRIPTED, env=service.environment | {"SIGNAL_AT": "14"})
    process.communicate(timeout=120)
    assert service.steps() == [6, 12]
    (path,) = tmp_path.glob(f"*/*/wandb/run-*/{absent}")
    path.unlink()
    run(tmp_path, *SCRIPTED)
    sync(tmp_path, service)
    assert service.steps() == [6, 12, 18, 23]


@pytest.mark.slow
def test_an_online_run_gets_the_steps_that_a_kill_kept_from_the_service(tmp_path, service):
    kill = {"SIGNAL_AT": "14", "SIGNAL": "SIGKILL"}
    finish(start(tmp_path, *SCRIPTED, "checkpoint_seconds=0", env=service.environment | kill), -9)
    assert service.environment["WANDB_BASE_URL"] in finish(
        start(tmp_path, *SCRIPTED, env=service.environment)
    )
    assert service.steps() == [6, 12, 18, 23]


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["the server", "the client's own process"])
def test_a_service_that_goes_away_neither_stalls_nor_fails_a_run(tmp_path, service, lost):
    (brake := tmp_path / "brake").touch()
    env = service.environment | {"BRAKE": str(brake), "WANDB_FINISH_TIMEOUT": "2"}
    process = start(tmp_path, *SCRIPTED, env=env)
    wait_until(lambda: any(result_of(folder)["steps"] for folder in folders(tmp_path)), 90)
    assert service.histories
    if lost == "the server":
        service.stop()
    else:
        for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
    brake.unlink()
    assert "incomplete; upload with: wandb sync" in finish(process, timeout=90)
    assert result_of(*folders(tmp_path))["status"] == "complete"
