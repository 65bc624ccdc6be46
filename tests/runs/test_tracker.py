"""The real W&B client, offline, with its files read back."""

import socket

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
)
from tests.report import wandb_files

TRACKED = f"{QUICK} wandb.mode=auto"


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
    run(tmp_path, *command)
    resumed, other = (
        [wandb_files.run_info(p).run_id for p in wandb_files.run_files(f)]
        for f in folders(tmp_path)
    )
    assert len(resumed) == 2
    assert resumed[0] == resumed[1] != other[0]
    steps = [
        row["_step"]
        for p in wandb_files.run_files(folders(tmp_path)[0])
        for row in wandb_files.history(p)
    ]
    assert steps == [6, 12]


def test_a_failure_in_wandb_does_not_fail_the_run(tmp_path, capsys):
    folder = train(tmp_path, TRACKED, "wandb.project=not/allowed")
    assert result_of(folder)["status"] == "complete"
    assert "warning: W&B could not start" in capsys.readouterr().err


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
