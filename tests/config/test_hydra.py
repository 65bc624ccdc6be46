"""Hydra's habits: every row of the manual's tables, and what its files train."""

import re
import shlex
import sys

import pytest
import torch
import yaml

from dpkfc.cli import main
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from tests.commands import QUICK, ROOT, config_of, folders, result_of, run, train, weights_of
from tests.tables import ROLES

PAGE = (ROOT / "docs" / "hydra.md").read_text()
LINES = [x for x in PAGE.splitlines() if x.startswith("| ") and "It prints" not in x]
FAST = QUICK.replace("model=logreg", "")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name, text in re.findall(r"`(mine/\S+)`:\n\n```yaml\n(.*?)^```", PAGE, re.M | re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path / "mine"


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split(" | ")[1])
def test_a_row_of_the_manual(line, capsys):
    example, expected = (cell.strip("`") for cell in line.removesuffix(" |").split(" | ")[1:])
    if expected.startswith("error"):
        with pytest.raises(SystemExit, match="2"):
            main(shlex.split(example))
        assert expected in capsys.readouterr().err
    else:
        main(shlex.split(example))
        assert expected in capsys.readouterr().out


@pytest.mark.slow
def test_targets_are_swept_in_other_processes_and_recorded(tmp_path, home):
    run(tmp_path / "out", "-m -cp mine -cn study seed=0 optimizer.alpha=0.9,0.5", FAST)
    first, second = folders(tmp_path / "out")
    assert {result_of(x)["settings"]["optimizer.alpha"] for x in (first, second)} == {0.9, 0.5}
    result = result_of(first)
    assert (result["model"], result["lr"], result["epsilon_target"]) == (
        "torch.nn.Sequential",
        0.01,
        0.5,
    )
    assert not torch.equal(weights_of(first)["1.weight"], weights_of(second)["1.weight"])


def test_a_target_of_ones_own_gets_the_data_and_checks_its_keys(tmp_path, home, capsys):
    (home / "own_target.py").write_text(
        "from torch import nn\n"
        "def net(data, width=4):\n"
        "    head = nn.Linear(width, data.classes)\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), head)\n"
    )
    (home / "model" / "net.yaml").write_text("_target_: own_target.net\n")
    folder = train(tmp_path / "out", "-cd mine model=net model.width=7", FAST)
    assert weights_of(folder)["2.weight"].shape == (10, 7)
    assert "own_target.py" in result_of(folder)["plugin_code"]
    for command, message in [
        ("-cd mine model=net model.widht=7", "Did you mean model.width?"),
        ("model._target_=own_target.lost", "names no class or function"),
        (f"task=export task.model={folder} task.output=x", "cannot be exported"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run(tmp_path / "out", command)
        assert message in capsys.readouterr().err


def test_a_runs_config_has_the_defaults_and_finds_the_run_again(tmp_path, capsys):
    folder = train(
        tmp_path / "out", FAST, "experiment=paper_mnist dataset=digits model=mlp batch_size=200"
    )
    saved = yaml.safe_load((folder / "config.yaml").read_text())
    assert (saved["model"]["hidden"], saved["optimizer"]["beta2"]) == ([512, 256], 0.999)
    main(["--config-path", str(folder)])
    assert "already complete" in capsys.readouterr().out


def test_a_saved_config_does_not_seed_the_noise_on_other_data(tmp_path):
    composer = Composer([train(tmp_path / "out", QUICK)], "config")
    with pytest.warns(UserWarning, match="does not carry over"):
        assert composer.config(
            {"dataset": "csv", "dataset.path": "x", "dataset.label": "y"}
        ).release


def test_the_place_of_self_decides_who_wins(home):
    (home / "base.yaml").write_text("seed: 4\ndelta: 0.09\n")
    for order, lr in (("_self_, method: dp_fedavg", 0.3), ("method: dp_fedavg, _self_", 5)):
        (home / "main.yaml").write_text(f"defaults: [config, base, {order}]\nlr: 5\ndelta: 0.01\n")
        config = Composer([home], "main").config({})
        assert (config.lr, config.seed, config.delta) == (lr, 4, 0.01)


@pytest.mark.parametrize("left_open", ["null", "'???'"])
def test_a_group_that_the_command_chooses_keeps_its_place_after_self(home, left_open):
    (home / "main.yaml").write_text(f"defaults: [_self_, method: {left_open}]\nlr: 5\n")
    assert Composer([home], "main").config({"method": "dp_fedavg"}).lr == 0.3


@pytest.mark.filterwarnings("error")
def test_a_primary_file_has_hydras_defaults_list(home):
    (home / "base.yaml").write_text("defaults: [method: dp_fedavg]\nseed: 4\n")
    (home / "narrow.yaml").write_text("rank: 8\n")
    (home / "config.yaml").write_text(
        "defaults: [config, base, narrow@kfac, override method: dp_sgd, override /model: mlp]\n"
    )
    config = Composer([home], "config").config({})
    assert (config.method.name, config.model.name) == ("dp_sgd", "mlp")
    assert (config.seed, config.kfac.rank) == (4, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [metod: dp_sgd]", "Did you mean method"),
        ("defaults: [lost]", "Could not load 'lost'"),
        ("defaults: [main]", "includes itself"),
        ("defaults: {method: dp_sgd}", "must be a list"),
        ("[1, 2]", "must hold keys"),
    ],
)
def test_a_primary_file_that_cannot_work_is_explained(home, text, message):
    (home / "main.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        Composer([home], "main")


def test_hydras_keys_work_in_an_experiment(home, tmp_path):
    (home / "experiment").mkdir()
    (home / "experiment" / "far.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /hydra/launcher: submitit_slurm\n"
        "hydra: {sweep: {dir: runs/far}, launcher: {partition: gpu}, verbose: true}\n"
    )
    with pytest.warns(UserWarning, match="hydra.verbose is not used"):
        far, here = (config_of("experiment=far", x, folders=[home]) for x in ("", "launcher=local"))
    assert far.launcher.model_dump() == {"name": "slurm", "partition": "gpu"}
    assert far.sweep_folder == tmp_path / "runs" / "far"
    assert here.launcher.model_dump() == {"name": "local"}


def test_a_group_file_without_the_header_holds_that_groups_keys(home):
    (home / "method").mkdir()
    (home / "method" / "white.yaml").write_text("preconditioner: kfac\nprobes: white\n")
    method = config_of("method=white", folders=[home]).method
    assert (method.name, method.probes) == ("white", "white")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("~lr", "every run needs"),
        ("~model.width", "no config file sets"),
        ("~epsilon=2", "does not match its value"),
        ("seed=glob(*)", "is no group"),
        ("method=glob(x*)", "matches nothing"),
        ("hydra.run.dri=x", "Did you mean hydra.run.dir"),
        ("method._target_=a.B", "Register a builder"),
    ],
)
def test_a_habit_that_cannot_work_is_explained(overrides, message):
    with pytest.raises(UsageError, match=message):
        config_of(overrides)


def test_an_option_that_no_point_has_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["-m", "model=mlp,logreg", "model.hiden=[8]", "--cfg", "job"])
    assert "Did you mean model.hidden?" in capsys.readouterr().err


def test_an_infinite_epsilon_has_no_guarantee(tmp_path, capsys):
    result = result_of(train(tmp_path / "out", QUICK, "epsilon=inf"))
    assert (result["epsilon"], result["noise_multiplier"]) == (None, 0)
    assert config_of(ROLES, "dataset.path=x epsilon=inf").release  # which then refuses to run


def test_a_tasks_help_has_its_keys_alone(capsys):
    main(["task=report", "--help"])
    assert len(capsys.readouterr().out.splitlines()) < 25
