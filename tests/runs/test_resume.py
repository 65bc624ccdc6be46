import json
import random
import resource
import signal
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.checkpoint import FROZEN, load_checkpoint, save_checkpoint
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.experiment.runs.scoring import Scorer
from dpkfc.experiment.runs.status import states_of
from tests.commands import (
    PLUGINS,
    QUICK,
    assert_same_run,
    folders,
    metrics_of,
    result_of,
    run,
    train,
    wait_until,
    weights_of,
)
from tests.processes import spawn

RUN = (["-cd", PLUGINS], QUICK, "model=scripted checkpoint_seconds=0")


def interrupted(tmp_path, monkeypatch, *parts, at=4, signal_name="SIGTERM"):
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", str(at))
        patch.setenv("SIGNAL", signal_name)
        with pytest.raises(SystemExit, match="130"):
            run(tmp_path, *RUN, *parts)
    (folder,) = folders(tmp_path)
    return folder


@pytest.mark.parametrize(
    ("overrides", "signal_name"),
    [
        ("method=dp_kfac_pink kfac.rank=4 kfac.side=both", "SIGTERM"),
        ("method=adadps optimizer=adam", "SIGINT"),
        ("method=nonprivate", "SIGUSR2"),
        ("method=dp_kfac_private kfac.repeat=true optimizer=adambc averaging=0.9", "SIGTERM"),
        ("optimizer=disk optimizer.gamma=null augment.views=1 pretrain_steps=2", "SIGTERM"),
        (
            "privacy=plrv optimizer=adamw public_share=0.2 public_phase.steps=2 public_mix=0.3",
            "SIGTERM",
        ),
        ("privacy=tree", "SIGTERM"),
        ("privacy=bisr method=dp_kfac_private", "SIGTERM"),
        (
            "privacy=individual privacy.share=0.3 epochs=12 batch_size=null "
            "physical_batch_size=2000",
            "SIGTERM",
        ),
        ("method=dp_sgd trainable=lora optimizer=adamw", "SIGTERM"),
    ],
)
def test_a_signal_in_mid_epoch_saves_and_the_run_resumes_exactly(
    tmp_path, monkeypatch, overrides, signal_name
):
    reference = train(tmp_path / "whole", *RUN, overrides)
    folder = interrupted(
        tmp_path / "parts",
        monkeypatch,
        overrides,
        "checkpoint_seconds=1000",
        at=8,
        signal_name=signal_name,
    )
    assert result_of(folder)["status"] == "running"
    # The scripted model counts passes, and these options add some. Mixing doubles a step's.
    stops = {"kfac_private": 2, "pretrain": 6, "public_mix": 3}
    assert result_of(folder)["steps"] == next((n for x, n in stops.items() if x in overrides), 8)
    assert [state.state for state in states_of(folder.parent)] == ["dead"]
    assert_same_run(train(tmp_path / "parts", *RUN, overrides), reference)


def kill_at_random(output_root, overrides, times):
    """Each time the run has got going again, wait a random moment and kill it."""
    moments = random.Random(0)

    def logged(words):
        return sum(log.read_text().count(words) for log in output_root.glob("*/*/run.log"))

    for starts in range(1, times + 1):
        process = spawn(run, output_root, *RUN, overrides)
        wait_until(lambda n=starts: logged("steps on cpu") == n)
        # A fast machine must not finish the run before the last kill.
        end, scores = time.monotonic() + moments.uniform(0, 0.25), logged("test accuracy") + 2
        wait_until(lambda end=end, n=scores: time.monotonic() > end or logged("test accuracy") >= n)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL


@pytest.mark.slow
def test_twenty_hard_kills_change_nothing(tmp_path):
    overrides = "epochs=60 checkpoint_seconds=0.01 noise_multiplier=4"
    kill_at_random(tmp_path / "killed", overrides, 20)
    assert 0 < result_of(folders(tmp_path / "killed")[0])["steps"] < 341
    resumed = train(tmp_path / "killed", *RUN, overrides, "checkpoint_seconds=60")
    assert_same_run(resumed, train(tmp_path / "whole", *RUN, overrides, "checkpoint_seconds=60"))


@pytest.mark.slow
def test_a_killed_release_run_stays_charged_and_within_its_budget(tmp_path, capsys):
    overrides = "release=true epsilon=8 epochs=40 eval_epochs=10 checkpoint_seconds=0.1"
    kill_at_random(tmp_path, overrides, 4)
    (folder,) = folders(tmp_path)
    assert result_of(folder)["epsilon"] > 7.9  # never less than what the ledger has charged
    saved = load_checkpoint(folder)["training"]["steps"]
    assert RunFolder(folder).charged().steps >= max(saved, result_of(folder)["steps"])
    train(tmp_path, *RUN, overrides)
    result = result_of(folder)
    assert result["steps"] == result["steps_planned"] == RunFolder(folder).charged().steps
    assert 7.9 < result["epsilon"] <= 8


@pytest.mark.parametrize("privacy", ["tree", "shuffle"])
def test_a_new_key_forfeits_the_rest_of_an_epoch(tmp_path, monkeypatch, privacy):
    overrides = f"release=true optimizer=adam privacy={privacy}"
    folder = interrupted(tmp_path, monkeypatch, overrides, at=4)
    train(tmp_path, *RUN, overrides)
    assert (result_of(folder)["steps"], result_of(folder)["steps_lost"]) == (12, 2)
    assert load_checkpoint(folder)["optimizer"]["state"][0]["step"] == 10
    assert 2.99 < result_of(folder)["epsilon"] <= 3


def test_bisr_refuses_to_resume_with_a_new_key(tmp_path, monkeypatch, capsys):
    folder = interrupted(tmp_path, monkeypatch, "release=true privacy=bisr", at=4)
    with pytest.raises(SystemExit):
        run(tmp_path, *RUN, "release=true privacy=bisr")
    assert "cannot resume" in capsys.readouterr().err
    assert RunFolder(folder).charged().steps == load_checkpoint(folder)["training"]["steps"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(("killed_in", "lost"), [(1, 1), (4, 4), (5, 1), (59, 3), (114, 2)])
def test_a_kill_costs_a_release_few_steps_and_they_are_not_taken_again(
    tmp_path, capsys, killed_in, lost
):
    overrides = "release=true optimizer=adam epochs=20 checkpoint_seconds=60"  # 114 steps
    spawn(run, tmp_path, *RUN, overrides, SIGNAL_AT=str(killed_in), SIGNAL="SIGKILL").join()
    (folder,) = folders(tmp_path)
    assert RunFolder(folder).charged().steps == killed_in
    result = result_of(train(tmp_path, *RUN, overrides))
    assert f"{lost} steps were lost" in capsys.readouterr().err
    assert (result["status"], result["steps_lost"]) == ("complete_with_lost_steps", lost)
    assert load_checkpoint(folder)["optimizer"]["state"][0]["step"] == 114 - lost
    steps = [row["step"] for row in metrics_of(folder)]
    assert steps == sorted({*steps, 6, 54, 114})
    run(tmp_path, "task=status")
    assert f"it lost {lost} of its 114 steps" in capsys.readouterr().out
    for asked in (False, True):
        run(tmp_path, f"task=report dry_run=true task.with_lost_steps={asked}")
        assert (f"{100 * result['test_accuracy']:.2f}" in capsys.readouterr().out) == asked


@pytest.mark.slow
def test_a_full_disk_costs_a_release_no_step(tmp_path):
    for _ in range(2):
        (process := spawn(run_on_a_full_disk, tmp_path, *RUN, "release=true")).join()
        assert process.exitcode == 2
    result = result_of(train(tmp_path, *RUN, "release=true"))
    assert (result["status"], result["steps_lost"], result["ledger"]["runs"]) == ("complete", 0, 1)


def test_a_release_is_saved_before_it_is_evaluated(tmp_path, monkeypatch):
    overrides = "release=true eval_epochs=9"
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "row", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(tmp_path, *RUN, overrides)
    weights = weights_of(folders(tmp_path)[0])
    folder = train(tmp_path, *RUN, overrides)
    assert result_of(folder)["status"] == "complete"
    torch.testing.assert_close(weights_of(folder), weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", ["", "-m"])
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_damaged_weights_are_written_again_at_no_cost(tmp_path, damage, sweep):
    folder = train(tmp_path, *RUN, "release=true")
    result, content = result_of(folder), (path := folder / "model.safetensors").read_bytes()
    path.write_bytes(damage(content))
    train(tmp_path, *RUN, "release=true", sweep)
    assert (result_of(folder), path.read_bytes()) == (result, content)


@pytest.mark.slow
def test_a_release_killed_in_its_first_step_does_not_restart_without_its_ledger(tmp_path, capsys):
    spawn(run, tmp_path, *RUN, "release=true", SIGNAL_AT="1", SIGNAL="SIGKILL").join()
    for name in ("ledger.json", "checkpoint.safetensors"):
        (folders(tmp_path)[0] / name).unlink()
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN, "release=true")
    assert "lost its ledger.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text("{"),
        lambda path: path.write_text('{"format_version": 1}'),
    ],
)
def test_a_release_run_does_not_resume_without_its_ledger(tmp_path, monkeypatch, capsys, damage):
    damage(interrupted(tmp_path, monkeypatch, "release=true") / "ledger.json")
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN, "release=true")
    assert "lost its ledger.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, monkeypatch, capsys, damage):
    path = interrupted(tmp_path / "parts", monkeypatch) / "checkpoint.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    resumed = train(tmp_path / "parts", *RUN)
    output = capsys.readouterr()
    assert "truncated or damaged" in output.err
    assert "resuming at step 3" in output.out
    assert_same_run(resumed, train(tmp_path / "whole", *RUN))


def test_with_no_intact_checkpoint_nothing_is_overwritten(tmp_path, monkeypatch, capsys):
    folder = interrupted(tmp_path, monkeypatch, at=1)
    (folder / "checkpoint.safetensors").write_bytes(b"cut")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN)
    assert "rerun=true" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "lost", [["result.json", "checkpoint.safetensors"], ["result.json", "ledger.json"]]
)
def test_a_release_model_is_never_replaced(tmp_path, capsys, lost):
    folder = train(tmp_path, *RUN, "release=true")
    weights = (folder / "model.safetensors").read_bytes()
    for name in lost:
        (folder / name).unlink()
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN, "release=true")
    assert f"lost its {lost[1]}" in capsys.readouterr().err
    assert (folder / "model.safetensors").read_bytes() == weights


def test_a_release_run_with_only_its_result_left_does_not_start_again(
    tmp_path, monkeypatch, capsys
):
    folder = interrupted(tmp_path, monkeypatch, "release=true")
    for path in (folder / "ledger.json", *folder.glob("*.safetensors")):
        path.unlink()
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN, "release=true")
    assert "lost its ledger.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [{"test_accuracy": "0.9"}, {"settings": None}, {"status": "done"}]
)
def test_a_damaged_result_and_lost_weights_are_written_again(tmp_path, change):
    reference, folder = train(tmp_path / "whole", *RUN), train(tmp_path / "damaged", *RUN)
    (folder / "result.json").write_text(json.dumps(result_of(folder) | change))
    assert [state.state for state in states_of(folder.parent)] == ["damaged"]
    train(tmp_path / "damaged", *RUN)
    (folder / "model.safetensors").unlink()
    assert_same_run(train(tmp_path / "damaged", *RUN), reference)


def test_a_newer_format_is_left_alone(tmp_path, capsys):
    path = train(tmp_path, *RUN) / "result.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN)
    assert "Upgrade dpkfc" in capsys.readouterr().err


def run_on_a_full_disk(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))  # the kernel refuses larger files
    run(*arguments)


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    folder = interrupted(tmp_path / "parts", monkeypatch)
    saved = (folder / "checkpoint.safetensors").read_bytes()
    process = spawn(run_on_a_full_disk, tmp_path / "parts", *RUN)
    process.join()
    assert process.exitcode == 2
    assert "Free some space" in result_of(folder)["error"]
    assert (folder / "checkpoint.safetensors").read_bytes() == saved
    assert not list(folder.glob(".*partial"))
    assert_same_run(train(tmp_path / "parts", *RUN), train(tmp_path / "whole", *RUN))


@pytest.mark.slow
def test_two_processes_never_write_one_run(tmp_path, capsys):
    (brake := tmp_path / "brake").touch()
    first = spawn(run, tmp_path, *RUN, "epochs=10", BRAKE=str(brake))
    (folder,) = wait_until(lambda: folders(tmp_path))
    assert [state.state for state in states_of(folder.parent)] == ["running"]
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *RUN, "epochs=10 rerun=true")
    assert "being written by another process" in capsys.readouterr().err
    brake.unlink()
    first.join()
    assert result_of(folder)["status"] == "complete"


TENSORS = st.sampled_from(
    [
        torch.tensor(3.0),
        torch.zeros(0),
        torch.arange(6).view(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
    ]
)
TREES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=3)
    | TENSORS,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(st.integers() | st.sampled_from(["tensor", "list"]), inner)
    ),
    max_leaves=8,
)


@given(TREES)
def test_a_checkpoint_round_trips(tmp_path, tree):
    save_checkpoint(tmp_path, [tree])
    assert repr(load_checkpoint(tmp_path)) == repr([tree])


def test_a_long_release_claims_blocks_and_a_signal_gives_the_rest_back(tmp_path, monkeypatch):
    overrides = "release=true epochs=200 eval_epochs=1000 checkpoint_seconds=1000"
    claimed, charge = [], RunFolder.charge
    monkeypatch.setattr(
        RunFolder, "charge", lambda *x, **k: (claimed.append(x[1]), charge(*x, **k))
    )
    folder = interrupted(tmp_path, monkeypatch, overrides, at=7)
    assert [steps for steps in claimed if steps] == [5, 10, 7]
    assert RunFolder(folder).charged().steps == 7
    interrupted(tmp_path, monkeypatch, overrides, at=2)
    assert result_of(folder)["steps_lost"] == 0
    assert RunFolder(folder).charged().steps == load_checkpoint(folder)["training"]["steps"] == 9


def test_frozen_weights_are_written_once_and_the_run_resumes_exactly(tmp_path):
    overrides = QUICK, "model=mlp model.hidden=[600,600] trainable=bias checkpoint_seconds=0"
    folder = train(tmp_path, *overrides)
    whole, frozen = (folder / name for name in ("model.safetensors", FROZEN))
    assert (folder / "checkpoint.safetensors").stat().st_size < frozen.stat().st_size / 4
    assert frozen.stat().st_mtime_ns < (folder / "checkpoint.safetensors").stat().st_mtime_ns
    torch.testing.assert_close(load_checkpoint(folder)["model"], weights_of(folder), rtol=0, atol=0)
    content = whole.read_bytes()
    whole.unlink()
    train(tmp_path, *overrides)
    assert whole.read_bytes() == content
    frozen.write_bytes(frozen.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(UsageError, match=f"{FROZEN} is missing or damaged"):
        load_checkpoint(folder)


def test_a_frozen_weight_that_changes_after_all_is_saved(tmp_path):
    state = {"model": {"a": torch.randn(2**18), "b": torch.randn(3)}, "frozen": ["a", "b"]}
    save_checkpoint(tmp_path, state)
    state["model"]["b"] += 1
    save_checkpoint(tmp_path, state)
    torch.testing.assert_close(load_checkpoint(tmp_path)["model"], state["model"], rtol=0, atol=0)
