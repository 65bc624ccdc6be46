import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dpkfc.engine.batches import IGNORED
from dpkfc.experiment.config.identity import settings
from dpkfc.tasks.search import Search, _usual_metric, space_around
from tests.commands import PLUGINS, QUICK, config_of, data_of, folders, metrics_of, result_of, run

TUNE = QUICK, "task=tune"


def trials_of(root):
    return {folder: result_of(folder) for folder in folders(root / "default" / "tuning")}


def tables_of(root):
    paths = sorted(root.glob("default/tuning/*/trials.csv"))
    return {path.parent.name: pd.read_csv(path) for path in paths}


@pytest.mark.slow
def test_each_method_gets_its_trials_and_the_winner_is_an_experiment(tmp_path, capsys):
    run(tmp_path, *TUNE, "-m method=dp_sgd,dp_kfac_pink task.trials=4 optimizer.momentum=0.5")
    assert "not charged to epsilon" in capsys.readouterr().out
    trials, home = trials_of(tmp_path), tmp_path / "default" / "tuning"
    assert sorted(r["method"] for r in trials.values()) == 4 * ["dp_kfac_pink"] + 4 * ["dp_sgd"]
    for folder, result in trials.items():
        assert result["test_accuracy"] is None
        assert not [key for row in metrics_of(folder) for key in row if "test" in key]
    for name, table in tables_of(tmp_path).items():
        assert ("kfac.damping" in table) == ("kfac" in name)
        best = trials[home / "trials" / table.run_id[table.score.idxmax()]]
        assert best["validation_accuracy"] == pytest.approx(table.score.max())
        winner = config_of(f"experiment={name}", folders=[home])
        assert settings(winner) | {"trial": True, "validation": 0.1} == best["settings"]
        assert (winner.validation, winner.trial) == (0, False)
        assert pd.read_csv(home / name / "importance.csv").share.sum() == pytest.approx(1)
        assert (home / name / "figure.png").stat().st_size
        assert config_of(f"experiment={name} method=adadps", folders=[home]).method.name == "adadps"


@pytest.mark.slow
def test_more_trials_go_on_from_those_that_are_done(tmp_path):
    run(tmp_path / "parts", *TUNE, "task.trials=2")
    done = trials_of(tmp_path / "parts")
    for root in ("parts", "whole"):
        run(tmp_path / root, *TUNE, "task.trials=9")
    assert done.items() <= trials_of(tmp_path / "parts").items()  # their seconds too
    (parts,), (whole,) = (tables_of(tmp_path / root).values() for root in ("parts", "whole"))
    pd.testing.assert_frame_equal(parts, whole)
    assert len(whole) == 9


@pytest.mark.slow
def test_trials_in_parallel_and_a_failing_one(tmp_path):
    space = "task.space.model.broken=[false,true] task.space.lr=null task.space.clip=null"
    options = "model=scripted method=dp_sgd task.trials=4 task.parallel=4 launcher.jobs=2"
    run(tmp_path, ["-cd", PLUGINS], *TUNE, options, space)
    (table,) = tables_of(tmp_path).values()
    assert list(table.score.isna()) == list(table["model.broken"])
    assert set(table.error.dropna()) == {"RuntimeError: the <model> broke"}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["", "task.parallel=4"])
def test_a_trial_that_does_not_fit_counts_as_failed(tmp_path, launcher):
    space = "task.space.batch_size=[256,4096,8192] task.space.lr=null task.space.clip=null"
    run(tmp_path, *TUNE, "method=dp_sgd task.trials=4", space, launcher)
    (table,) = tables_of(tmp_path).values()
    assert list(table.error.str.contains("larger than the data", na=False)) == list(
        table.batch_size > 256
    )
    assert table.score.isna().any()


@pytest.mark.slow
def test_a_killed_trial_counts_as_failed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SPARE_PROCESS", str(os.getpid()))
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, ["-cd", PLUGINS], *TUNE, "model=scripted task.trials=1 launcher.jobs=1")
    assert "failed: its process stopped" in capsys.readouterr().out


def test_when_every_trial_fails(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, ["-cd", PLUGINS], *TUNE, "model=scripted model.broken=true task.trials=2")
    assert "every trial" in capsys.readouterr().err


@pytest.mark.slow
def test_the_least_loss_wins_and_one_trial_is_enough(tmp_path):
    for count in (1, 3):
        run(tmp_path, *TUNE, f"task.metric=loss task.trials={count}")
    ((name, table),) = tables_of(tmp_path).items()
    winner = config_of(f"experiment={name}", folders=[tmp_path / "default" / "tuning"])
    assert winner.lr_factor == table.lr_factor[table.score.idxmin()]


@pytest.mark.parametrize(("share", "metric"), [(0.5, "accuracy"), (0.1, "auc")])
def test_unbalanced_classes_are_ranked_by_auc(tmp_path, share, metric):
    draw = np.random.default_rng(0)
    np.savez(path := tmp_path / "a.npz", x=draw.normal(size=(400, 3)), y=draw.random(400) < share)
    config = config_of(QUICK, f"dataset=npz dataset.path={path} release=false")
    assert Search(config, space_around(config, {}), "").metric == metric
    data = data_of(config)
    data = replace(data, train=replace(data.train, targets=data.train.targets.clone()))
    data.train.targets[0] = IGNORED  # as a blank label is
    assert _usual_metric(config, data, ["accuracy", "auc"]) == metric
    assert _usual_metric(config, data, ["accuracy"]) == "accuracy"


def test_the_space():
    stated = {
        "kfac": {"probes": [64, 256], "brightness": [0, 1], "side": ["input", "both"]},
        "clip": None,
    }
    ranges = space_around(config_of("optimizer=adambc lr=0.005"), stated).ranges
    assert {key: type(value).__name__[:3] for key, value in ranges.items()} == {
        **dict.fromkeys(("lr", "kfac.damping", "optimizer.floor", "kfac.brightness"), "Flo"),
        "kfac.probes": "Int",
        "kfac.side": "Cat",
    }
    diagonal = space_around(config_of("method=adadps kfac.diagonal_damping=0.1 lr=2 clip=0.1"), {})
    assert list(diagonal.ranges) == ["lr", "clip", "kfac.diagonal_damping"]
    alone = space_around(config_of("method=nonprivate lr=16"), {"lr": [1, 256]})
    assert [point["lr"] for point in alone.opening()] == pytest.approx([16, 64, 4, 8, 128, 32, 2])
    assert list(space_around(config_of("method=nonprivate"), {}).ranges) == ["lr_factor"]
    assert list(space_around(config_of(), {"lr": [1, 9]}).ranges) == ["kfac.damping", "lr"]
    assert space_around(config_of("lr=2 clip=0.1"), {}).overrides({"lr": 3.0, "clip": 1.0}) == {
        "lr": 0.3,
        "clip": 1,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("task.space.lrr=[1,2]", "Did you mean lr"),
        ("task.space.lr=[-1,2]", "lr=-1 is not valid"),
        ("task.space.lr=3", "needs [LOW,HIGH]"),
        ("task.space.epsilon=[1,8]", "cannot be tuned"),
        ("method=nonprivate task.space.lr=null", "nothing to tune"),
        ("model=tanh_cnn", "needs images of at least"),
        ("task.metric=rmse", "has no validation_rmse"),
    ],
)
def test_a_bad_request_trains_nothing(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *TUNE, options)
    assert message in capsys.readouterr().err
    assert not trials_of(tmp_path)
